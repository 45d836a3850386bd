"""A small typed layer for writing kernels, so that one reads like the loop nest it is.

    for x in code.loop(0, 64, 8):
        (target + x).store((source + x).load(8) * 2)

It prints LLVM IR: IREE's passes take several times longer over the same code in MLIR than LLVM
takes to compile it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tosakit.compiler.cpu.codegen.value import BOOL, I64, Index, Pointer, Value, lesser, type_name
from tosakit.compiler.tosa.core.types import DType


class Code:
    """The body of one function."""

    def __init__(self, index_type: DType = I64, *, converts_halves: bool = False, prefetches: bool = True) -> None:
        self.index_type = index_type
        self.converts_halves = converts_halves  # whether the CPU has instructions between float16 and float32
        self.prefetches = prefetches
        self.declarations: set[str] = set()
        self._lines = ["entry:"]
        self._block = "%entry"
        self._scopes: list[dict[str, str]] = [{}]
        self._count = 0
        self._result = "void"

    def __str__(self) -> str:
        return "\n".join(["{", *self._lines, f"ret {self._result}", "}"])

    def returns(self, value: Value) -> None:
        self._result = str(value)

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def begin(self, block: str) -> None:
        self.line(f"{block[1:]}:")
        self._block = block

    def define(self, text: str, *, pure: bool = True) -> str:
        """The name of the op's result. A pure op that is already in scope is not repeated."""
        if pure:
            for scope in self._scopes:
                if text in scope:
                    return scope[text]
        name = self.fresh()
        self.line(f"{name} = {text}")
        if pure:
            self._scopes[-1][text] = name
        return name

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.define(text), dtype, lanes)

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Value:
        if dtype.kind == "f":  # LLVM spells a float with the bits of the equal double
            literal = f"0x{np.array(number, dtype).astype(np.float64).view(np.uint64):016X}"
        else:
            literal = str(int(number))
        return Value(self, literal, dtype).broadcast(lanes)

    def index(self, index: Index) -> Value:
        """Any integer, in the type that loops and addresses count in."""
        return index.convert(self.index_type) if isinstance(index, Value) else self.constant(index, self.index_type)

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = Value(self, "poison", scalars[0].dtype, len(scalars))
        for position, scalar in enumerate(scalars):
            vector = self.value(f"insertelement {vector}, {scalar}, i32 {position}", vector.dtype, vector.lanes)
        return vector

    def intrinsic(self, name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
        function = f"{type_name(dtype, lanes)} @llvm.{name}"
        self.declarations.add(f"declare {function}({', '.join(x.type for x in operands)})")
        return self.value(f"call {function}({', '.join(map(str, operands))})", dtype, lanes)

    def at_least(self, x: Value, bound: Value) -> Value:
        """For floats. This and the next three are for an instruction set to override, where LLVM's choice is poor."""
        return (bound > x).select(bound, x)

    def at_most(self, x: Value, bound: Value) -> Value:
        return (bound < x).select(bound, x)

    def truncated(self, x: Value, dtype: DType) -> Value:
        """Floats that are in range, as integers."""
        return self.value(f"fptosi {x} to {type_name(dtype, x.lanes)}", dtype, x.lanes)

    def moved(self, address: str, offset: int) -> str:
        return self.define(f"getelementptr i8, ptr {address}, i64 {offset}")

    def call(self, symbol: str, *arguments: Value | Pointer, returns: DType | None = None) -> Value:
        """A function of this module, or with "%" one at an address. The result counts only with `returns`."""
        callee = symbol if symbol.startswith("%") else f"@{symbol}"
        text = f"call {'void' if returns is None else type_name(returns, 1)} {callee}({', '.join(map(str, arguments))})"
        if returns is None:
            self.line(text)
            return self.index(0)
        return Value(self, self.define(text, pure=False), returns)

    def external(self, symbol: str, *arguments: Value | Pointer, returns: DType | None = None) -> Value:
        """As `call`, for a function of the system's or an intrinsic with effects."""
        kinds = ", ".join(x.type if isinstance(x, Value) else "ptr" for x in arguments)
        self.declarations.add(f"declare {'void' if returns is None else type_name(returns, 1)} @{symbol}({kinds})")
        return self.call(symbol, *arguments, returns=returns)

    def stack(self, dtype: DType, count: int = 1) -> Pointer:
        """Memory that lasts as long as the function."""
        name = self.fresh()
        self._lines[0] += f"\n{name} = alloca {type_name(dtype, 1)}, i64 {count}, align 16"
        return Pointer(self, name, dtype)

    def variable(self, initial: Value) -> Pointer:
        pointer = self.stack(initial.dtype)
        pointer.store(initial)
        return pointer

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.define(f"inttoptr {address} to ptr"), dtype)

    def address(self, pointer: Pointer) -> Value:
        return self.value(f"ptrtoint {pointer} to i64", I64)

    def switch(self, number: Value, count: int) -> Iterator[int]:
        """One branch for each number below `count`."""
        cases, after = [self.fresh() for _ in range(count)], self.fresh()
        targets = " ".join(f"{number.type} {i}, label {case}" for i, case in enumerate(cases))
        self.line(f"switch {number}, label {after} [{targets}]")
        for position, case in enumerate(cases):
            self.begin(case)
            with self.scope():
                yield position
            self.line(f"br label {after}")
        self.begin(after)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is defined inside may not have run afterwards."""
        self._scopes.append({})
        yield
        self._scopes.pop()

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if not isinstance(condition, Value):
            condition = self.constant(condition, BOOL)
        inside, after = self.fresh(), self.fresh()
        self.line(f"br {condition}, label {inside}, label {after}")
        self.begin(inside)
        with self.scope():
            yield
        self.line(f"br label {after}")
        self.begin(after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop, and the function that leaves it when a condition fails."""
        top, after = self.fresh(), self.fresh()

        def leave_unless(condition: Value) -> None:
            rest = self.fresh()
            self.line(f"br {condition}, label {rest}, label {after}")
            self.begin(rest)

        self.line(f"br label {top}")
        self.begin(top)
        with self.scope():
            yield leave_unless
        self.line(f"br label {top}")
        self.begin(after)

    def loop(self, start: Index, stop: Index, step: int = 1, carrying: list[Value] | None = None) -> Iterator[Index]:
        """A loop at run time, whose body is traced once. The body assigns to the items of `carrying`."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        carried = [] if carrying is None else carrying
        initial = [self.index(start), *carried]
        initial_names, limit = [value.name for value in initial], Value(self, self.index(stop).name, self.index_type)
        index, *current = (Value(self, self.fresh(), value.dtype, value.lanes) for value in initial)
        before, header, body, after = self._block, self.fresh(), self.fresh(), self.fresh()
        self.line(f"br label {header}")
        self.begin(header)
        phis = len(self._lines)
        self.line(f"br {index < limit}, label {body}, label {after}")
        self.begin(body)
        carried[:] = current
        with self.scope():
            yield index
            following = [index.apply("add nsw", step).name, *(value.name for value in carried)]
        self.line(f"br label {header}")
        self._lines[phis - 1] += "".join(
            f"\n{value.name} = phi {value.type} [{first}, {before}], [{later}, {self._block}]"
            for value, first, later in zip([index, *current], initial_names, following, strict=True)
        )
        self.begin(after)
        carried[:] = current

    def spans(self, extent: int, width: int, carrying: list[Value] | None = None) -> Iterator[tuple[Index, int]]:
        """Cover `extent` with (start, length): a loop over whole spans, then the rest."""
        whole = extent - extent % width
        for start in self.loop(0, whole, width, carrying):
            yield start, width
        if whole < extent:
            yield whole, extent - whole

    def overlapping_spans(self, extent: int, width: int) -> Iterator[tuple[Index, int]]:
        """As `spans` with half the code, for work that may be done twice: the last one steps back to fit."""
        width = min(width, extent)
        for start in self.loop(0, extent, width):
            yield (lesser(start, extent - width) if extent % width else start), width
