"""int8 depthwise convolutions. A channel's weights and scales stay at hand while it slides along a row."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import I8, I16, I32, Index, Pointer, Value, lesser, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.geometry import Axis
from tosakit.compiler.cpu.kernels.stage import Program, Rows, Stage
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.cpu.kernels.window import Depthwise
from tosakit.compiler.tosa.core.types import Shape

_MOST_UNROLLED_TAPS = 128  # over all the tiles of a row that have code of their own
_ROW_CYCLES = 6
_UNROLLED_COST = 16  # longer fused ops are written for one pixel


class SlidingDepthwise(Stage):
    """Also a convolution of a single channel, which all of its own then read."""

    def __init__(self, stage: Convolution | Depthwise, weights: Weights) -> None:
        super().__init__(stage.ops, stage.output, stage.expression, stage.options)
        self.name, self.domain, self.weights = stage.name, stage.domain, weights
        self._rows = _Rows(self, stage.source, stage.y, stage.x, self.domain)
        self.weight_bytes = math.prod(weights.shape)

    @staticmethod
    def suits(x: Axis) -> bool:
        """A row's taps are unrolled, and each pixel that meets the padding has its own code."""
        return x.taps * (1 + sum(not _is_inside(x, pixel, 1) for pixel in range(x.outputs))) <= _MOST_UNROLLED_TAPS

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self._rows.source, self._rows.y.reach)]

    def program(self) -> Program:
        """A single column, which is how many models hold time, is taken as one row."""
        rows, (images, height, _, channels) = self._rows, self.domain
        turned = images, 1, height, channels
        if rows.x.size == 1 and rows.x.is_pointwise and self.suits(rows.y) and self.fits(turned):
            rows = _Rows(self, rows.source.transpose((0, 2, 1, 3)), rows.x, rows.y, turned)
        return rows.program()

    def row_program(self) -> Program | None:
        return self._rows.program() if self.is_image else None


class _Rows:
    """An item is an output row. Neighbouring pixels share their loads, and padding is never stored."""

    def __init__(self, stage: SlidingDepthwise, source: View, y: Axis, x: Axis, domain: Shape) -> None:
        self._stage, self.source, self.y, self.x, self.domain, self.weights = stage, source, y, x, domain, stage.weights
        self._lanes = min(stage.target.lanes, domain[3])
        self._channel_step = int(source.shape[3] > 1)
        most = 1 if stage.expression.cost > _UNROLLED_COST else 3 if stage.target.lanes > 1 else 4
        self._pixels = ceil_div(x.outputs, ceil_div(x.outputs, most))

    def program(self) -> Program:
        vectors = math.prod(self.domain[:3]) * ceil_div(self.domain[3], self._lanes)
        cycles = vectors * (self.y.taps * (2 * self.x.taps + _ROW_CYCLES / self._pixels) + self._stage.expression.cost)
        return Program(math.prod(self.domain[:2]), cycles, self._emit)

    def _emit(self, frame: Frame, item: Index) -> None:
        code, y, lanes, channels = frame.code, self.y, self._lanes, self.domain[3]
        image, row = unravel(item, self.domain[:2])
        epilogue = Evaluator(frame, self._stage.expression, self.domain, self._stage.destination)
        first, stop = _taps_inside(y, code.index(row)) if y.is_padded else (0, y.taps)
        # Finding a row in a ring takes a division, which is done once.
        origin, offsets = frame.address(self.source, (0, 0, 0, 0)), frame.scratch(y.taps, I32)
        for tap in code.loop(first, stop):
            start = frame.address(self.source, (image, y.source(row, tap), 0, 0))
            (offsets + tap).store((code.address(start) - code.address(origin)).convert(I32))
        stored, biases = self._stored(frame), frame.constant(self.weights.folded_bias())
        for vector in code.loop(0, ceil_div(channels, lanes)):
            channel = lesser(vector * lanes, channels - lanes) if channels % lanes else vector * lanes
            weights = stored + vector * (y.taps * self.x.taps * lanes)
            bias = self._with_padded_rows((biases + channel).load(lanes), weights, first, stop)
            for pixel, count, like in self._pixel_tiles(frame):
                totals = [bias] * count
                for tap in code.loop(first, stop, carrying=totals):
                    inputs = origin + (offsets + tap).load() + channel * self._channel_step
                    inputs += self.x.source(pixel) * self.source.strides[2]
                    self._add_row(totals, inputs, weights + tap * (self.x.taps * lanes), like)
                for p, total in enumerate(totals):
                    epilogue.finish((image, row, pixel + p, channel), total)

    def _stored(self, frame: Frame) -> Pointer:
        """By vector, row, column and lane. The last vector steps back to fit."""
        weights, lanes, channels = self.weights, self._lanes, self.domain[3]
        taps = (weights.ohwi.astype(I16) - weights.weight_zp).reshape(channels, -1)
        starts = np.minimum(np.arange(0, channels, lanes), channels - lanes)
        by_vector = taps[starts[:, None] + np.arange(lanes)].transpose(0, 2, 1)
        return frame.constant(np.ascontiguousarray(by_vector, I8 if weights.fit_int8 else I16))

    def _with_padded_rows(self, bias: Value, weights: Pointer, first: Index, stop: Index) -> Value:
        """The bias expects every tap to have taken in the input's zero point, even in the rows that are skipped."""
        code, totals, taps = bias.code, [bias], self.x.taps
        if self.y.is_padded and self.weights.input_zp:
            for skipped in code.loop(0, (self.y.taps - code.index(stop - first)) * taps, carrying=totals):
                tap = (code.index(first) * taps > skipped).select(code.index(skipped), skipped + (stop - first) * taps)
                totals[0] += (weights + tap * self._lanes).load(self._lanes).convert(I32) * self.weights.input_zp
        return totals[0]

    def _add_row(self, totals: list[Value], inputs: Pointer, weights: Pointer, like: int) -> None:
        """For pixels that meet the padding as those from `like` on do."""
        x, lanes = self.x, self._lanes
        uses = sorted((p * x.stride + tap * x.dilation, tap, p) for p in range(len(totals)) for tap in range(x.taps))
        columns: dict[int, Value] = {}
        factors: dict[int, Value] = {}
        for column, tap, p in uses:
            if column not in columns and 0 <= x.reach(like)[0] + column < x.size:
                columns[column] = (
                    (inputs + column * self.source.strides[2]).load(lanes, self._channel_step).convert(I32)
                )
            if tap not in factors:
                factors[tap] = (weights + tap * lanes).load(lanes).convert(I32)
            totals[p] += factors[tap] * columns.get(column, self.weights.input_zp)

    def _pixel_tiles(self, frame: Frame) -> Iterator[tuple[Index, int, int]]:
        """Each tile's first pixel and size, and a pixel whose tile meets the padding in the same way."""
        x, count = self.x, self._pixels
        starts = range(0, x.outputs, count)
        inner = [start for start in starts if start + count <= x.outputs and _is_inside(x, start, count)]
        for start in starts:
            if start not in inner:
                yield start, min(count, x.outputs - start), start
            elif start == inner[0]:
                yield from ((pixel, count, start) for pixel in frame.code.loop(start, inner[-1] + 1, count))


def _is_inside(x: Axis, start: int, count: int) -> bool:
    return x.reach(start)[0] >= 0 and x.reach(start + count - 1)[1] < x.size


def _taps_inside(y: Axis, row: Value) -> tuple[Index, Index]:
    top = row.code.index(y.source(row))
    first, stop = (((edge - top).at_least(0) + y.dilation - 1) // y.dilation for edge in (0, y.size))
    return first.at_most(y.taps), stop.at_most(y.taps)
