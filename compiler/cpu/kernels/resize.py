"""Nearest and bilinear resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import I32, Index, Value, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor

_PREFETCHED_ELEMENTS = 512


class _Samples:
    """For each output along one axis: the two inputs around it, and their weights."""

    def __init__(self, op: Op, axis: int) -> None:
        source, scale, offset, _ = op.operands
        units, step = scale.numpy()[2 * axis : 2 * axis + 2]
        whole, part = np.divmod(np.arange(op.result.shape[axis + 1]) * step + offset.numpy()[axis], units)
        self.inputs = np.clip(np.stack([whole, whole + 1], 1), 0, source.shape[axis + 1] - 1).astype(np.int32)
        if op.attrs["mode"] == "NEAREST_NEIGHBOR":
            self.inputs[:] = np.where(2 * part >= units, self.inputs[:, 1], self.inputs[:, 0])[:, None]
        weights = np.stack([units - part, part], 1)
        self.weights = (weights / units).astype(source.dtype) if source.dtype.kind == "f" else weights.astype(I32)

    def at(self, frame: Frame, output: Index) -> tuple[list[Value], list[Value]]:
        inputs, weights = frame.constant(self.inputs) + output * 2, frame.constant(self.weights) + output * 2
        return [frame.code.index((inputs + i).load()) for i in (0, 1)], [(weights + i).load() for i in (0, 1)]


class Resize(Stage):
    """An item is an output row. Its two input rows are blended first, which leaves two taps for each pixel."""

    name = "resize"

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options) -> None:
        super().__init__(ops, result, expression, options)
        self.source = View.dense(ops[0].operands[0])
        self.is_nearest = ops[0].attrs["mode"] == "NEAREST_NEIGHBOR"
        self.y, self.x = _Samples(ops[0], 0), _Samples(ops[0], 1)

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.source, lambda row: (int(self.y.inputs[row, 0]), int(self.y.inputs[row, 1])))]

    def program(self) -> Program:
        vectors = math.prod(self.domain[:3]) * ceil_div(self.domain[3], self.target.lanes)
        return Program(math.prod(self.domain[:2]), vectors * (3 + self.expression.cost / 2), self._emit)

    def row_program(self) -> Program | None:
        return self.program() if self.is_image else None

    def _emit(self, frame: Frame, item: Index) -> None:
        code, lanes, channels, dtype = frame.code, frame.target.lanes, self.domain[3], self.y.weights.dtype
        image, row = unravel(item, self.domain[:2])
        source = self.source
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        rows, (upper_weight, lower_weight) = self.y.at(frame, row)
        upper, lower = (frame.address(source, (image, r, 0, 0)) for r in rows)
        line = upper
        if not self.is_nearest:
            line = frame.scratch(source.shape[2] * channels, dtype)
            for start, width in code.overlapping_spans(source.shape[2] * channels, lanes):
                above, below = ((side + start).load(width).convert(dtype) for side in (upper, lower))
                (line + start).store(above.multiply_add(upper_weight, below * lower_weight))
        for pixel in code.loop(0, self.domain[2]):
            columns, (left_weight, right_weight) = self.x.at(frame, pixel)
            epilogue.prefetch((image, row, pixel + ceil_div(_PREFETCHED_ELEMENTS, channels), 0), channels)
            for channel, width in code.overlapping_spans(channels, lanes):
                value = (line + columns[0] * channels + channel).load(width)
                if not self.is_nearest:
                    value = value.multiply_add(
                        left_weight, (line + columns[1] * channels + channel).load(width) * right_weight
                    )
                epilogue.finish((image, row, pixel, channel), value)
