"""Copying rows at computed positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import F32, I64, Index, Value, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.nest import Nest
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor

_ITEM_ELEMENTS = 4096


class Gather(Stage):
    """Positions are clamped, so that even a module from elsewhere reads nothing outside its table."""

    name = "gather"
    tied: Nest | None = None  # a dense layer whose packed weights are this table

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
        positions = frame.placed(self.positions)
        read = _packed_reader(frame, self.tied) if self.tied else partial(frame.load, frame.placed(self.table))
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        batch, block = unravel(item, (self.domain[0], self.blocks))
        for row in frame.code.loop(*share(block, self.blocks, self.domain[1])):
            position = frame.load(positions, (batch, row), 1).convert(I64).at_least(0).at_most(self.table.shape[1] - 1)
            for column, lanes in frame.code.overlapping_spans(self.domain[2], frame.machine.lanes):
                epilogue.finish((batch, row, column), read((batch, position, column), lanes).broadcast(lanes))


def _packed_reader(frame: Frame, nest: Nest) -> Callable[[Sequence[Index], int], Value]:
    """A row of the table is one column of a panel. The last panel may be narrower."""
    weights, panel, code = frame.packed(nest.packing), nest.tile.panel, frame.code
    padded = code.index(round_up(nest.channels, frame.machine.lanes))

    def read(position: Sequence[Index], lanes: int) -> Value:
        _, row, column = position
        first = code.index(row - row % panel)
        width = (padded - first).at_most(panel)
        start = weights + first * nest.depth + row % panel
        return code.vector([(start + width * (column + i)).load() for i in range(lanes)])

    return read


def tie_embeddings(stages: Sequence[Stage]) -> None:
    """A language model's last layer often shares its weights with the embedding, and then one copy serves both."""
    for gather in (stage for stage in stages if isinstance(stage, Gather)):
        table = gather.table.constant
        if table is None or table.dtype != F32 or len(table) > 1:
            continue
        for stage in stages:
            if isinstance(stage, Convolution) and np.array_equal(stage.weights.ohwi, table.swapaxes(0, 1)[:, None]):
                gather.tied = min(stage.nests(), key=lambda nest: nest.program().cycles)
