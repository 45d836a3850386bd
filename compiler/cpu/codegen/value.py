"""Scalars, vectors and addresses in a kernel, with operators that write their instructions.

An index that is known at compile time is a Python int, and the same arithmetic works on both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tosakit.compiler.tosa.core.types import DType, element_name

if TYPE_CHECKING:
    from tosakit.compiler.cpu.codegen.code import Code

BOOL, I8, I16, I32, I64 = (np.dtype(name) for name in ("bool", "int8", "int16", "int32", "int64"))
F16, F32, F64 = (np.dtype(name) for name in ("float16", "float32", "float64"))

Index: TypeAlias = "Value | int"
Operand: TypeAlias = "Value | float"

# A float16 is only moved and converted. It is kept as its bits, since LLVM calls a library for `half` on older CPUs.
_ELEMENTS = {BOOL: "i1", I8: "i8", I16: "i16", I32: "i32", I64: "i64", F16: "i16", F32: "float", F64: "double"}


def type_name(dtype: DType, lanes: int) -> str:
    return _ELEMENTS[dtype] if lanes == 1 else f"<{lanes} x {_ELEMENTS[dtype]}>"


class Value:
    """A scalar (one lane) or a vector. An index keeps its constant term apart, where addresses can absorb it."""

    def __init__(self, code: Code, name: str, dtype: DType, lanes: int = 1, term: int = 0) -> None:
        self.code, self.dtype, self.lanes, self.term = code, dtype, lanes, term
        self._name = name

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def variable_part(self) -> Value:
        return Value(self.code, self._name, self.dtype, self.lanes)

    @property
    def name(self) -> str:
        return self.variable_part.apply("add", self.term).name if self.term else self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return other.broadcast(self.lanes) if other.lanes == 1 else other
        return self.code.constant(other, self.dtype, self.lanes)

    def _together(self, *others: Operand) -> list[Value]:
        first = self.broadcast(max([self.lanes, *(other.lanes for other in others if isinstance(other, Value))]))
        return [first, *map(first.like, others)]

    def apply(self, instruction: str, *others: Operand) -> Value:
        """An instruction whose operands and result share one type."""
        first, *rest = self._together(*others)
        return self.code.value(", ".join([f"{instruction} {first}", *(x.name for x in rest)]), self.dtype, first.lanes)

    def call(self, intrinsic: str, *others: Operand, flags: Sequence[Value] = ()) -> Value:
        """The same for one of LLVM's overloaded intrinsics."""
        operands = self._together(*others)
        lanes = operands[0].lanes
        suffix = ("" if lanes == 1 else f"v{lanes}") + element_name(self.dtype)
        return self.code.intrinsic(f"{intrinsic}.{suffix}", [*operands, *flags], self.dtype, lanes)

    def _arithmetic(self, stem: str, other: Operand) -> Value:
        return self.apply(f"f{stem}" if self.dtype.kind == "f" else stem, other)

    def _with_term(self, term: int) -> Value:
        return Value(self.code, self._name, self.dtype, self.lanes, term)

    def _is_index(self, other: Operand) -> bool:
        kind = _ELEMENTS[self.code.index_type]
        return self.type == kind and (other.type == kind if isinstance(other, Value) else isinstance(other, int))

    def __add__(self, other: Operand) -> Value:
        if not self._is_index(other):
            return self._arithmetic("add", other)
        if isinstance(other, Value):
            return self.variable_part._arithmetic("add", other.variable_part)._with_term(self.term + other.term)
        return self._with_term(self.term + int(other))

    def __mul__(self, other: Operand) -> Value:
        if isinstance(other, int) and self._is_index(other):
            name = self._name if other == 1 else self.code.define(f"mul {self.type} {self._name}, {other:d}")
            return Value(self.code, name, self.dtype, 1, self.term * other)
        return self._arithmetic("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Operand) -> Value:
        return self + -other if isinstance(other, int) and self._is_index(other) else self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("fdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        """For values that are not negative, as is `%`."""
        return self.apply("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self.apply("urem", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.apply("ashr", other)

    def __and__(self, other: Operand) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.apply("xor", other)

    def compare(self, predicate: str, other: Operand) -> Value:
        a, b = self._together(other)
        return self.code.value(
            f"{'fcmp' if self.dtype.kind == 'f' else 'icmp'} {predicate} {a}, {b.name}", BOOL, a.lanes
        )

    def __lt__(self, other: Operand) -> Value:
        return self.compare("olt" if self.dtype.kind == "f" else "slt", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("ogt" if self.dtype.kind == "f" else "sgt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("oge" if self.dtype.kind == "f" else "sge", other)

    def equals(self, other: Operand) -> Value:
        return self.compare("oeq" if self.dtype.kind == "f" else "eq", other)

    def within(self, extent: int) -> Value:
        """Whether `0 <= self < extent`."""
        return self.compare("ult", extent)

    def select(self, on_true: Value, on_false: Operand) -> Value:
        a, b = on_true.broadcast(max(self.lanes, on_true.lanes))._together(on_false)
        return self.code.value(f"select {self}, {a}, {b}", a.dtype, a.lanes)

    def at_least(self, bound: Operand) -> Value:
        """One instruction. A NaN in `self` stays, and one in `bound` is ignored."""
        if self.dtype.kind != "f":
            return self.call("smax", bound)
        return self.code.at_least(*self._together(bound))

    def at_most(self, bound: Operand) -> Value:
        if self.dtype.kind != "f":
            return self.call("smin", bound)
        return self.code.at_most(*self._together(bound))

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """Fused where the CPU can."""
        return self.call("fmuladd", factor, addend) if self.dtype.kind == "f" else self * factor + addend

    def convert(self, dtype: DType, *, unsigned: bool = False) -> Value:
        """As C converts: integers wrap, and floats are truncated and must be in range."""
        if dtype == self.dtype:
            return self
        if self.dtype == F16:
            return _from_half(self).convert(dtype)
        if dtype == F16:
            return _to_half(self.convert(F32, unsigned=unsigned))
        if dtype.kind == "b":
            return self.compare("une" if self.dtype.kind == "f" else "ne", 0)
        unsigned, narrows = unsigned or self.dtype.kind == "b", dtype.itemsize < self.dtype.itemsize
        if dtype.kind == self.dtype.kind == "f":
            op = "fptrunc" if narrows else "fpext"
        elif dtype.kind == "f":
            op = "uitofp" if unsigned else "sitofp"
        elif self.dtype.kind == "f":
            return self.code.truncated(self, dtype)
        else:
            op = "trunc" if narrows else "zext" if unsigned else "sext"
        return self.code.value(f"{op} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.value(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.code, f"splat ({self})", self.dtype, lanes)
        kind = type_name(self.dtype, lanes)
        first = self.code.value(f"insertelement {kind} poison, {self}, i32 0", self.dtype, lanes)
        return self.code.value(
            f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer", self.dtype, lanes
        )

    def lane(self, position: int) -> Value:
        return self if self.lanes == 1 else self.code.value(f"extractelement {self}, i32 {position}", self.dtype)

    def shuffle(self, positions: Sequence[int], other: Value | None = None) -> Value:
        """The chosen lanes of `self` followed by `other`."""
        if len(positions) == 1 or list(positions) == list(range(self.lanes)):
            return self.lane(positions[0]) if len(positions) == 1 else self
        mask = f"<{len(positions)} x i32> <{', '.join(f'i32 {position}' for position in positions)}>"
        return self.code.value(f"shufflevector {self}, {other or self}, {mask}", self.dtype, len(positions))

    def any(self) -> Value:
        """Whether some lane is true."""
        return self if self.lanes == 1 else self.code.intrinsic(f"vector.reduce.or.v{self.lanes}i1", [self], BOOL, 1)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes as one scalar."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        folded = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)
        return combine(folded, self.lane(2 * half)) if self.lanes % 2 else folded


def _from_half(x: Value) -> Value:
    if x.code.converts_halves:
        halves = x.type.replace("i16", "half")
        name = x.code.define(f"bitcast {x} to {halves}")
        return x.code.value(f"fpext {halves} {name} to {type_name(F32, x.lanes)}", F32, x.lanes)
    bits = x.bitcast(I16).convert(I32)
    size = bits & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(size.like(224 << 23), 112 << 23)
    magnitude = (size < 0x400).select((size.convert(F32) * 2.0**-24).bitcast(I32), normal)
    return (magnitude | (bits & -(1 << 31))).bitcast(F32)


def _to_half(x: Value) -> Value:
    """Rounded to the nearest, and a tie to the even."""
    if x.code.converts_halves:
        kind = type_name(F16, x.lanes)
        name = x.code.define(f"fptrunc {x} to {(halves := kind.replace('i16', 'half'))}")
        return x.code.value(f"bitcast {halves} {name} to {kind}", F16, x.lanes)
    bits = x.bitcast(I32)
    size = bits & 0x7FFFFFFF
    normal = ((size + (0xFFF - (112 << 23)) + (size >> 13 & 1)) >> 13).at_most(0x7C00)
    subnormal = (size.bitcast(F32) + 0.5).bitcast(I32) - (126 << 23)  # the last place of 0.5 is float16's least step
    magnitude = (size < 113 << 23).select(subnormal, (size > 255 << 23).select(size.like(0x7E00), normal))
    return (magnitude | (bits >> 16 & 0x8000)).convert(I16).bitcast(F16)


def lesser(a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return a.at_most(b)
    return b.at_most(a) if isinstance(b, Value) else min(a, b)


def clamped(position: Value, size: int) -> Value:
    """An index that is safe for an axis of this size."""
    return position.code.index(position.convert(I64).at_least(0).at_most(size - 1))


def share(part: Index, parts: int, total: int) -> tuple[Index, Index]:
    """The range of one of `parts` nearly equal parts."""
    if total % parts == 0:
        return part * (total // parts), (part + 1) * (total // parts)
    return part * total // parts, (part + 1) * total // parts


def unravel(index: Index, shape: Sequence[int]) -> list[Index]:
    positions: list[Index] = []
    for axis in reversed(range(len(shape))):
        size, is_outermost = shape[axis], max(shape[:axis], default=1) == 1
        positions.append(0 if size == 1 else index if is_outermost else index % size)
        index = index if size == 1 or is_outermost else index // size
    return positions[::-1]


@dataclass(frozen=True)
class Pointer:
    """An address of `dtype` elements, and aligned for one. Adding to it counts in elements; `offset` is in bytes."""

    code: Code
    base: str
    dtype: DType
    offset: int = 0

    def __add__(self, count: Index) -> Pointer:
        if not isinstance(count, Value):
            return Pointer(self.code, self.base, self.dtype, self.offset + count * self.dtype.itemsize)
        text = f"getelementptr i{8 * self.dtype.itemsize}, ptr {self.base}, {count.type} {count._name}"
        return Pointer(self.code, self.code.define(text), self.dtype, self.offset + count.term * self.dtype.itemsize)

    def __str__(self) -> str:
        return f"ptr {self.code.moved(self.base, self.offset) if self.offset else self.base}"

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.base, dtype, self.offset)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        return Pointer(self.code, self.code.define(f"select {condition}, {self}, {otherwise}"), self.dtype)

    def load(self, lanes: int = 1, stride: int = 1) -> Value:
        """With a stride of 0 the result is a scalar, which operators broadcast."""
        if self.dtype.kind == "b":
            return self.cast(I8).load(lanes, stride).convert(BOOL)
        if stride != 1 and lanes > 1:
            return self.load() if stride == 0 else self.code.vector([(self + i * stride).load() for i in range(lanes)])
        text = f"load {type_name(self.dtype, lanes)}, {self}, align {self.dtype.itemsize}"
        return Value(self.code, self.code.define(text, pure=False), self.dtype, lanes)

    def reload(self, lanes: int) -> Value:
        """From memory, where LLVM would rather keep the last value stored, in a register that it then has to spill."""
        text = f"load volatile {type_name(self.dtype, lanes)}, {self}, align {self.dtype.itemsize}"
        return Value(self.code, self.code.define(text, pure=False), self.dtype, lanes)

    def store(self, value: Value, stride: int = 1) -> None:
        if stride != 1 and value.lanes > 1:
            for lane in range(value.lanes):
                (self + lane * stride).store(value.lane(lane))
            return
        value = value.convert(I8) if value.dtype.kind == "b" else value
        self.code.line(f"store {value}, {self}, align {self.dtype.itemsize}")

    def prefetch(self) -> None:
        """Into the second-level cache. The address need not be valid."""
        if not self.code.prefetches:
            return
        self.code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.line(f"call void @llvm.prefetch.p0({self}, i32 0, i32 2, i32 1)")
