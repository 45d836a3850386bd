"""Copying rows at computed positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.target import Dot
from tosakit.compiler.cpu.codegen.value import F32, Index, Value, clamped, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.delta_table import as_deltas
from tosakit.compiler.cpu.kernels.dynamic import DynamicDense
from tosakit.compiler.cpu.kernels.padded import real_among
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weighted import WeightedStage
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
        weights = Weights.of_table(ops[0].operands[0])
        self.weights = weights = weights and weights.halved(self.target)
        # How a constant table is stored, if not as it is.
        self.strips = (
            Strips(weights, 1, Dot(F32)) if weights and (self.table.constant is None or weights.bits < 32) else None
        )
        plain_bytes = 0 if self.table.constant is None else self.table.size * self.table.dtype.itemsize
        self.weight_bytes = self.strips.nbytes if self.strips else plain_bytes

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.positions, None)] if self.strips else [(self.table, None), (self.positions, None)]

    def program(self) -> Program:
        vectors = math.prod(self.domain[:2]) * ceil_div(self.domain[2], self.target.lanes)
        return Program(self.domain[0] * self.blocks, vectors * (4 + self.expression.cost / 2), self._emit)

    def _reader(self, frame: Frame) -> Callable[[Index, Index, Index, int], Value]:
        """What takes a batch, a row, a column and a count to those elements of the table."""
        if self.strips:
            stored = self.strips.stored(frame)
            scales = self.weights.scales if self.weights and self.strips.weights.scales is None else None
            if scales is None:
                return lambda _, row, column, count: stored.read_along(row, column, count)
            by_row = frame.copy_of(scales)
            return lambda _, row, *span: stored.read_along(row, *span) * (by_row + row).load().convert(F32)
        array = None if self.options.small else self.table.constant
        if array is not None and (deltas := as_deltas(array)):
            start, (_, rows, columns) = frame.packed(deltas), array.shape
            return lambda batch, row, column, count: (start + (batch * rows + row) * columns + column).load(count)
        table = frame.placed(self.table)
        return lambda batch, row, column, count: frame.load(table, (batch, row, column), count).broadcast(count)

    def _emit(self, frame: Frame, item: Index) -> None:
        code, positions, read = frame.code, frame.placed(self.positions), self._reader(frame)
        columns, lanes = self.domain[2], frame.target.lanes
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        batch, block = unravel(item, (self.domain[0], self.blocks))
        for row in real_among(frame, self.padded, self.domain, (batch,), share(block, self.blocks, self.domain[1])):
            position = clamped(frame.load(positions, (batch, row), 1), self.table.shape[1])
            spans = (
                code.spans(columns, self.strips.count_along(lanes))
                if self.strips
                else code.overlapping_spans(columns, lanes)
            )
            for column, count in spans:
                epilogue.finish((batch, row, column), read(batch, position, column, count))


def tie_embeddings(stages: Sequence[Stage]) -> None:
    """A language model's last layer often shares its weights with the embedding, and then one copy serves both."""
    for gather in (stage for stage in stages if isinstance(stage, Gather)):
        for stage in stages:
            if (
                gather.weights
                and isinstance(stage, WeightedStage | DynamicDense)
                and stage.weights.can_serve(gather.weights)
            ):
                gather.strips, gather.weight_bytes = stage.strips, 0
