"""Overwriting rows at computed positions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace

from tosakit.compiler.cpu.codegen.elementwise import maximum, minimum
from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import I64, Index, Value, clamped
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.ops.control import custom_options

_COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "replace": lambda _, update: update,
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
}


class Scatter(Stage):
    """It follows a copy of the old rows. Positions are clamped, and of equal ones the last wins."""

    name = "scatter"

    def __init__(self, op: Op, options: Options) -> None:
        _, positions, updates = op.operands
        super().__init__([op], op.result, Expression([], updates, updates.shape), options)
        self.positions = View.of(positions)

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.positions, None)]

    def program(self) -> Program:
        return Program(self.domain[0], math.prod(self.domain) / self.target.lanes * 2, self._emit)

    def _emit(self, frame: Frame, batch: Index) -> None:
        updates, positions = Evaluator(frame, self.expression, self.domain, None), frame.placed(self.positions)
        for row in frame.code.loop(0, self.domain[1]):
            position = clamped(frame.load(positions, (batch, row), 1), self.output.shape[1])
            for column, lanes in frame.code.overlapping_spans(self.domain[2], frame.target.lanes):
                value = updates.evaluate(self.expression.root, (batch, row, column), lanes, {})
                frame.store(self.destination, (batch, position, column), value.broadcast(lanes))


class ScatterReduce(Scatter):
    """Each update is combined with its row, in order, and one whose position is out of range is dropped."""

    name = "scatter_reduce"

    def __init__(self, op: Op, options: Options) -> None:
        super().__init__(op, options)
        self._combine = _COMBINERS[custom_options(op)["combiner"]]

    def program(self) -> Program:
        return replace(super().program(), items=1)

    def _emit(self, frame: Frame, _: Index) -> None:
        updates, positions = Evaluator(frame, self.expression, self.domain, None), frame.placed(self.positions)
        for row in frame.code.loop(0, self.domain[0]):
            position = frame.load(positions, (row,), 1).convert(I64)
            with frame.code.when(position.within(self.output.shape[0])):
                for column, lanes in frame.code.spans(self.domain[1], frame.target.lanes):
                    update = updates.evaluate(self.expression.root, (row, column), lanes, {}).broadcast(lanes)
                    old = frame.load(self.destination, (position, column), lanes).broadcast(lanes)
                    frame.store(self.destination, (position, column), self._combine(old, update))
