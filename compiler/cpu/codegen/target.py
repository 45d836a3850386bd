"""What a CPU can do. A kernel asks this record, and never what the CPU is called."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.matrix_unit import MatrixUnit
from tosakit.compiler.cpu.codegen.rescale import PerChannel, Range, Rescale
from tosakit.compiler.cpu.codegen.value import BOOL, F32, I8, I16, I32, I64, Pointer, Value
from tosakit.compiler.tosa.core.types import Array, DType

_Rule = Callable[[Value, Value, Value], Value]

TABLE_ROW = 16  # the bytes that `Target.look_up` takes


@dataclass(frozen=True)
class Dot:
    """How one 32-bit lane multiplies `group` inputs by as many weights, both of `dtype`, and adds them up.

    `rule` takes the totals, the inputs and the weights to the next totals. Without one, it is plain arithmetic.
    """

    dtype: DType
    group: int = 1
    name: str = ""
    rule: _Rule | None = None
    cost: float = 1  # of a step, against a float one
    latency: float = 4.5  # cycles from one total to the next
    input_bias: int = 0  # added to the inputs, for instructions that take them unsigned
    spare_registers: int = 0
    registers_per_vector: int = 0  # that expanding the weights holds

    @property
    def accumulator(self) -> DType:
        return F32 if self.dtype == F32 else I32

    def step(self, total: Value, inputs: Value, weights: Value) -> Value:
        if self.rule:
            return self.rule(total, inputs, weights)
        if self.dtype == F32:
            return inputs.multiply_add(weights, total)
        products = inputs.convert(I32, unsigned=bool(self.input_bias)) * weights.convert(I32)
        return sum((products.shuffle(range(i, products.lanes, self.group)) for i in range(self.group)), total)


@dataclass(frozen=True, kw_only=True)
class Target:
    """The methods are instruction rules in portable IR. An instruction set overrides those that it does better."""

    name: str
    triple: str
    cpu: str = "generic"  # whose timings LLVM assumes
    features: frozenset[str] = frozenset()  # that a machine is asked for before it runs our code, by LLVM's names
    assumed_features: tuple[str, ...] = ()  # that LLVM is given unasked
    llvm_options: tuple[str, ...] = ()  # as on its command line
    abi: str = ""  # LLVM's name, where the triple leaves it open
    is_position_independent: bool = True
    outputs: tuple[str, ...] = ("vmfb", "c")  # what `--emit` can make for it
    pointer_bytes: int = 8
    lanes: int = 4  # 32-bit elements in a register: 1 without vectors
    registers: int = 16
    dots: tuple[Dot, ...] = ()  # the integer ones, the fastest first
    short_dot: Dot | None = None  # faster still, of unsigned by signed bytes, but each half of a lane is a sum
    seven_bit_dot: Dot | None = None  # faster than the others, and exact for weights from -64 to 64
    matrix_dot: _Rule | None = None  # adds the four products of two rows of eight int8 by two such columns
    matrix_unit: MatrixUnit | None = None
    has_fma: bool = True
    multiplies_by_lane: bool = False  # by one lane of a register, so that one load serves several steps
    converts_halves: bool = False  # between float16 and float32
    alignment: int = 64  # of tensors, weights and scratch; at least a register's bytes
    l2_bytes: int = 512 << 10  # what a kernel's blocks should fit
    last_cache_bytes: int = 512 << 10  # that one core can count on
    most_derived_bytes: int = 1 << 62  # of one layer's Winograd weights, which loading waits for
    prefetches: bool = True
    has_threads: bool = True

    is_microcontroller: ClassVar[bool] = False  # with no system, its weights in flash, and memory dearer than time
    flush_denormals: ClassVar[int] = 0  # the bits of the float mode that do so

    def __str__(self) -> str:
        products = [each.name for each in (self.matrix_unit, *self.dots) if each]
        facts = [
            f"{self.triple} ({self.object_format}, {8 * self.pointer_bytes}-bit)",
            f"{self.registers} registers of {32 * self.lanes} bits",
            f"dot products by {' or '.join(products) or 'plain arithmetic'}",
            f"aligned to {self.alignment} bytes",
            f"blocked for {self.l2_bytes >> 10} KiB",
            "threads" if self.has_threads else "no threads",
        ]
        return f"{self.name}: {', '.join(facts)}"

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def object_format(self) -> str:
        marks = {"wasm": "Wasm", "-apple-": "Mach-O", "-windows-": "COFF"}
        return next((name for mark, name in marks.items() if mark in self.triple), "ELF")

    @property
    def baseline_cpu(self) -> str:
        """Whose instructions LLVM may use without asking."""
        return self.cpu

    @property
    def checked_features(self) -> tuple[str, ...]:
        """Those of `features` that `has_features` can ask for, which are all that our kernels use."""
        return ()

    @property
    def iree_flags(self) -> list[str]:
        flags = {"cpu": self.cpu}
        if self.cpu != "host":
            flags |= {"triple": self.triple, "cpu-features": ",".join(f"+{name}" for name in sorted(self.features))}
        return [f"--iree-llvmcpu-target-{name}={value}" for name, value in flags.items() if value]

    @property
    def index_type(self) -> DType:
        return I64 if self.pointer_bytes == 8 else I32

    def new_code(self) -> Code:
        """For a kernel."""
        return Code(self.index_type, converts_halves=self.converts_halves, prefetches=self.prefetches)

    def dot(self, dtype: DType, weights_fit_int8: bool = True) -> Dot:
        """For inputs of `dtype`. Weights with a zero point need nine bits, which rules out the int8 instructions."""
        if dtype == F32:
            return Dot(F32, spare_registers=not self.has_fma)
        return next((dot for dot in self.dots if weights_fit_int8 or dot.dtype != I8), Dot(I16))

    def rescale(self, rescale: Rescale, x: Value, x_range: Range, per_channel: PerChannel) -> Value:
        """Bit for bit, from int32 to int32."""
        return rescale.emit(x, x_range, per_channel, self.high_product)

    def high_product(self, a: Value, b: Value) -> Value:
        """The upper 32 bits of the product of two int32, which is most of a rescale."""
        return ((a.convert(I64) * b.convert(I64)) >> 32).convert(I32)

    def look_up(self, x: Value, table: Array, constant: Callable[[Array], Pointer]) -> Value | None:
        """`table[x + 128]` for `TABLE_ROW` int8 lanes, or None without byte shuffles. `constant` stores an array."""
        return None

    def pause(self, code: Code) -> None:
        """One turn of a loop that waits for another thread."""

    def clock(self, code: Code) -> Value:
        """An int64 that ticks at a steady rate, for profiles."""
        return code.constant(0, I64)

    def float_mode(self, code: Code) -> Value:
        """The floating-point control register, as an int64."""
        return code.constant(0, I64)

    def set_float_mode(self, mode: Value) -> None:
        """Takes what `float_mode` gives."""

    def has_features(self, code: Code) -> Value:
        """Whether the machine that runs `code` has all the `checked_features`."""
        return code.constant(True, BOOL)

    @contextmanager
    def denormals_flushed(self, code: Code) -> Iterator[Value]:
        """As IREE runs a kernel, so that every way to call one gives the same bits. Yields the mode."""
        outer = self.float_mode(code)
        mode = outer | self.flush_denormals
        self.set_float_mode(mode)
        yield mode
        self.set_float_mode(outer)
