"""Reductions over inner axes, with the vectors running along the axes that remain."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.elementwise import combiner
from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression, reshaped
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.sums import long_sum
from tosakit.compiler.cpu.codegen.value import I32, Index, Value, lesser, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.padded import unless_padding
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor

_ROWS_PER_ITEM = 64


class Reduction(Stage):
    """Reduces the middle axis of `operand`, an expression of shape `[outer, count, inner]`."""

    def __init__(
        self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options, operand: Expression
    ):
        super().__init__(ops, result, expression, options)
        self.kind, self.attrs, self.operand = ops[0].name, ops[0].attrs, operand
        self.name = self.kind.removeprefix("tosa.")
        self.outer, self.count, self.inner = operand.shape
        self.domain = (self.outer, 1, self.inner)
        self.width = min(4 * self.target.lanes if operand.cost < 10 else self.target.lanes, self.inner)
        self.rows = min(self.outer, _ROWS_PER_ITEM if self.count * self.inner < 256 else 1)

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(reshaped(view, self.operand.shape), None) for view in self.operand.views]

    def program(self) -> Program:
        items = ceil_div(self.outer, self.rows) * ceil_div(self.inner, self.width)
        vectors = self.outer * self.count * ceil_div(self.inner, self.target.lanes)
        return Program(items, vectors * (1.5 + self.operand.cost / 2), self._emit)

    def _emit(self, frame: Frame, item: Index) -> None:
        block, span = unravel(item, (ceil_div(self.outer, self.rows), ceil_div(self.inner, self.width)))
        first, column = (
            lesser(block * self.rows, self.outer - self.rows),
            lesser(span * self.width, self.inner - self.width),
        )
        operand = Evaluator(frame, self.operand, self.operand.shape, None)
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)

        def element(row: Index, index: Index) -> Value:
            return operand.evaluate(self.operand.root, (row, index, column), self.width, {}).broadcast(self.width)

        stop = self.padded_terms.real_rows(frame) if self.padded_terms else self.count
        for row in frame.code.loop(0, self.rows):
            with unless_padding(frame, self.padded, self.domain, (first + row, 0, column), self.width):
                epilogue.finish((first + row, 0, column), self._reduce(frame.code, partial(element, first + row), stop))

    def _reduce(self, code: Code, element: Callable[[Index], Value], stop: Index) -> Value:
        dtype = self.operand.root.dtype
        if self.kind == "tosa.argmax":
            return self._argmax(code, element)
        if self.kind in ("tosa.reduce_sum", "tosa.avg_pool2d") and dtype.kind == "f":
            zeros = [code.constant(0, dtype, self.width)]
            (total,) = long_sum(code, self.count, zeros, lambda totals, index: [totals[0] + element(index)], stop)
            return total / self.count if self.kind == "tosa.avg_pool2d" else total
        combine, totals = combiner(self.kind, self.attrs), [element(0)]
        for index in code.loop(1, stop, carrying=totals):
            totals[0] = combine(totals[0], element(index))
        return totals[0]

    def _argmax(self, code: Code, element: Callable[[Index], Value]) -> Value:
        state = [element(0), code.constant(0, I32, self.width)]
        for index in code.loop(1, self.count, carrying=state):
            (best, position), value = state, element(index)
            wins = value > best
            if value.dtype.kind == "f":  # the first NaN wins, or with IGNORE the first number
                newcomer, holder = (best, value) if self.attrs.get("nan_mode") == "IGNORE" else (value, best)
                wins |= newcomer.compare("uno", newcomer) & holder.compare("ord", holder)
            state[:] = [wins.select(value, best), wins.select(code.index(index).convert(I32), position)]
        return state[1]


def reduction_shape(shape: Sequence[int], first_axis: int, last_axis: int) -> tuple[int, int, int]:
    return (
        math.prod(shape[:first_axis]),
        math.prod(shape[first_axis : last_axis + 1]),
        math.prod(shape[last_axis + 1 :]),
    )
