"""Copying rows at computed positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import F32, I64, Index, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.gemm import Dot
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa import Op, Tensor

_ITEM_ELEMENTS = 4096


class Gather(Stage):
    """Positions are clamped, so that even a module from elsewhere reads nothing outside its table."""

    name = "gather"

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options) -> None:
        super().__init__(ops, result, expression, options)
        self.table, self.positions = (View.of(operand) for operand in ops[0].operands)
        self.blocks = min(ceil_div(self.domain[1] * self.domain[2], _ITEM_ELEMENTS), self.domain[1])
        self.weights = Weights.of_table(ops[0].operands[0])
        # How a constant table is stored, if not as it is.
        self.strips = Strips(self.weights, 1, Dot(F32)) if self.weights and self.table.constant is None else None
        plain_bytes = 0 if self.table.constant is None else self.table.size * self.table.dtype.itemsize
        self.weight_bytes = self.strips.nbytes if self.strips else plain_bytes

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.positions, None)] if self.strips else [(self.table, None), (self.positions, None)]

    def program(self) -> Program:
        vectors = math.prod(self.domain[:2]) * ceil_div(self.domain[2], self.machine.lanes)
        return Program(self.domain[0] * self.blocks, vectors * (4 + self.expression.cost / 2), self._emit)

    def _emit(self, frame: Frame, item: Index) -> None:
        positions = frame.placed(self.positions)
        table = self.strips.stored(frame) if self.strips else frame.placed(self.table)
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        batch, block = unravel(item, (self.domain[0], self.blocks))
        for row in frame.code.loop(*share(block, self.blocks, self.domain[1])):
            position = frame.load(positions, (batch, row), 1).convert(I64).at_least(0).at_most(self.table.shape[1] - 1)
            if isinstance(table, View):
                for column, lanes in frame.code.overlapping_spans(self.domain[2], frame.machine.lanes):
                    value = frame.load(table, (batch, position, column), lanes)
                    epilogue.finish((batch, row, column), value.broadcast(lanes))
            else:
                for column, lanes in frame.code.spans(self.domain[2], table.strips.steps_along(frame.machine.lanes)):
                    epilogue.finish((batch, row, column), table.read_along(position, column, lanes))


def tie_embeddings(stages: Sequence[Stage]) -> None:
    """A language model's last layer often shares its weights with the embedding, and then one copy serves both."""
    for gather in (stage for stage in stages if isinstance(stage, Gather)):
        for stage in stages:
            if gather.weights and isinstance(stage, Convolution) and gather.weights.equals(stage.weights):
                gather.strips, gather.weight_bytes = Strips(stage.weights, stage.machine.lanes, Dot(F32)), 0
