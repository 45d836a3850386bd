"""Calling a function that the emitter supplies, which is how an accelerator runs its part of a model."""

from __future__ import annotations

import re

from tosakit.compiler.cpu.codegen.expression import Expression
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import I32, Index
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor
from tosakit.runtime.base.errors import BuildError


class Callback(Stage):
    """The function takes the module's memory, the operands and all results but the last, which is what it returns."""

    name = "callback"

    def __init__(self, op: Op, options: Options, *, symbol: str) -> None:
        if not re.fullmatch(r"\w+\.callback\.\d+", symbol, re.ASCII):  # no function of a system's has such a name
            raise BuildError(f"{op.origin}: {symbol!r} is not the name of a callback")
        *self._results, status = op.results
        super().__init__([op], status, Expression([], status, status.shape, seed=status), options)
        self._symbol, self._operands = symbol, list(map(View.dense, op.operands))

    @property
    def outputs(self) -> list[Tensor]:
        return [self.output, *self._results]

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(view, None) for view in self._operands]

    def program(self) -> Program:
        return Program(1, 1, self._emit)

    def _emit(self, frame: Frame, _: Index) -> None:
        pointers = [
            frame.address(view, [0] * len(view.shape)) if (array := view.constant) is None else frame.copy_of(array)
            for view in (*self._operands, *map(View.whole, self._results))
        ]
        frame.store(self.destination, [0], frame.code.external(self._symbol, frame.header, *pointers, returns=I32))
