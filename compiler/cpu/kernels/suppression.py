"""Non-max suppression, with one turn for each pick, so that nothing has to be sorted."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tosakit.compiler.cpu.codegen import functions
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.expression import Expression
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import F32, I32, Index, Pointer, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor


class Suppression(Stage):
    """It keeps each class's best score, so a turn looks at the boxes of one class alone."""

    name = "non_max_suppression"

    def __init__(self, op: Op, options: Options, *, per_class: int) -> None:
        self.picks, self.per_class = op.results, per_class
        first = self.picks[0]
        super().__init__([op], first, Expression([], first, first.shape, seed=first), options)
        self.operands = [View.of(operand) for operand in op.operands]
        self.classes, self.boxes = self.operands[1].shape
        self.is_soft = (decay := self.operands[3].constant) is None or bool(decay.any())

    @property
    def outputs(self) -> list[Tensor]:
        return self.picks

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(view, None) for view in self.operands]

    def program(self) -> Program:
        vectors = ceil_div(self.boxes, self.target.lanes)
        return Program(1, vectors * (4 * self.classes + self.output.size * (30 if self.is_soft else 15)), self._emit)

    def _emit(self, frame: Frame, _: Index) -> None:
        code, lanes, size = frame.code, frame.target.lanes, self.boxes
        boxes, given_scores, *numbers = map(frame.placed, self.operands)
        threshold, decay = (frame.load(view, (0,), 1) for view in numbers)
        corners = [frame.scratch(size, F32) for _ in range(4)]
        scores, best = frame.scratch(self.classes * size, F32), frame.scratch(self.classes, F32)
        taken, nothing = frame.scratch(self.classes, I32), code.constant(-math.inf, F32)
        for box in code.loop(0, size):
            for side, corner in enumerate(corners):
                (corner + box).store(frame.load(boxes, (box, side), 1))
        for label in code.loop(0, self.classes):
            for box, width in code.overlapping_spans(size, lanes):
                score = frame.load(given_scores, (label, box), width).broadcast(width)
                (scores + label * size + box).store(nothing.broadcast(width).at_least(score))  # which drops a NaN
            (best + label).store(_largest(code, scores + label * size, size, lanes))
            (taken + label).store(code.constant(0, I32))

        for turn in code.loop(0, self.output.size):
            top = _largest(code, best, self.classes, lanes)
            for result, value in zip(self.picks, (code.constant(0, I32), code.constant(0, I32), top), strict=True):
                frame.store(View.whole(result), (turn,), value)
            with code.when(top > -math.inf):
                label = _first_equal(code, best, self.classes, lanes, top)
                row = scores + label * size
                pick = _first_equal(code, row, size, lanes, top)
                for result, value in zip(self.picks, (pick, label), strict=False):
                    frame.store(View.whole(result), (turn,), value.convert(I32))
                picked = [(corner + pick).load() for corner in corners]
                (row + pick).store(nothing)
                for box, width in code.spans(size, lanes):
                    overlap = _intersection_over_union([(corner + box).load(width) for corner in corners], picked)
                    score = (row + box).load(width)
                    if self.is_soft:
                        score = nothing.broadcast(width).at_least(score * functions.exp(overlap * decay * overlap))
                    (row + box).store((overlap > threshold).select(nothing, score))
                (taken + label).store(count := (taken + label).load() + 1)
                (best + label).store((count < self.per_class).select(_largest(code, row, size, lanes), nothing))


def _largest(code: Code, values: Pointer, size: int, lanes: int) -> Value:
    width = min(2 * lanes, size)
    most = [values.load(width)]
    for start in code.loop(width, size, width, most):
        most[0] = most[0].at_least((values + code.index(start).at_most(size - width)).load(width))
    return most[0].fold(Value.at_least)


def _first_equal(code: Code, values: Pointer, size: int, lanes: int, wanted: Value) -> Value:
    width = min(lanes, size)
    offsets, first = code.vector([code.constant(i, I32) for i in range(width)]), [code.constant(size - 1, I32, width)]
    for start in code.loop(0, size, width, first):
        place = code.index(start).at_most(size - width)
        found = (values + place).load(width).equals(wanted)
        first[0] = first[0].at_most(found.select(offsets + place.convert(I32), size))
    return code.index(first[0].fold(Value.at_most))


def _intersection_over_union(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Both are y_min, x_min, y_max and x_max. An empty box overlaps nothing."""
    area_a, area_b = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    height, width = ((a[i + 2].at_most(b[i + 2]) - a[i].at_least(b[i])).at_least(0) for i in range(2))
    shared = height * width
    return ((area_a > 0) & (area_b > 0)).select(shared / (area_a + area_b - shared), 0)
