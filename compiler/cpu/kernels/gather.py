"""Copying rows at computed positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tosakit.compiler.cpu.expression import Evaluator, Expression
from tosakit.compiler.cpu.frame import Frame, ceil_div
from tosakit.compiler.cpu.stage import Options, Program, Rows, Stage
from tosakit.compiler.cpu.value import I64, Index, share, unravel
from tosakit.compiler.cpu.views import View
from tosakit.compiler.tosa import Op, Tensor

_ITEM_ELEMENTS = 4096


class Gather(Stage):
    """Positions are clamped, so that even a module from elsewhere reads nothing outside its table."""

    name = "gather"

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options) -> None:
        super().__init__(ops, result, expression, options)
        self.table, self.positions = (View.of(operand) for operand in ops[0].operands)
        self.blocks = min(ceil_div(self.domain[1] * self.domain[2], _ITEM_ELEMENTS), self.domain[1])
        self.weight_bytes = 0 if self.table.constant is None else self.table.size * self.table.dtype.itemsize

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.table, None), (self.positions, None)]

    def program(self) -> Program:
        vectors = math.prod(self.domain[:2]) * ceil_div(self.domain[2], self.machine.lanes)
        return Program(self.domain[0] * self.blocks, vectors * (4 + self.expression.cost / 2), self._emit)

    def _emit(self, frame: Frame, item: Index) -> None:
        table, positions = frame.placed(self.table), frame.placed(self.positions)
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        batch, block = unravel(item, (self.domain[0], self.blocks))
        for row in frame.code.loop(*share(block, self.blocks, self.domain[1])):
            position = frame.load(positions, (batch, row), 1).convert(I64).at_least(0).at_most(table.shape[1] - 1)
            for column, lanes in frame.code.overlapping_spans(self.domain[2], frame.machine.lanes):
                epilogue.finish(
                    (batch, row, column), frame.load(table, (batch, position, column), lanes).broadcast(lanes)
                )
