"""A float convolution with so few output channels that they would leave most lanes idle.

The lanes run along a row of the window instead, and each output is the sum of its vector's lanes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.squares import lane_sums
from tosakit.compiler.cpu.codegen.value import F32, I32, Index, Pointer, Value, lesser, unravel
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM
from tosakit.compiler.cpu.kernels.padded import unless_padding
from tosakit.compiler.cpu.kernels.stage import Program
from tosakit.compiler.cpu.kernels.weighted import WeightedStage
from tosakit.compiler.tosa.core.types import Array

_MOST_PIXELS = 8  # of a tile
_BLOCK = 256  # the most pixels of an item, unless it is a row


def narrow_programs(stage: WeightedStage, *, by_rows: bool) -> list[Program]:
    """A filter of one signal keeps the frameworks' order of terms: a spectrum's logarithm magnifies the last bits."""
    weights, source, lanes = stage.weights, stage.source, stage.target.lanes
    is_dense = source.shape[3] > 1 and source.strides[2:] == (source.shape[3], 1) and stage.x.dilation == 1
    suits = weights.stored.dtype == F32 and weights.depth <= LONG_SUM * lanes and not stage.options.small
    if not (is_dense and suits and 2 * stage.domain[3] <= lanes <= stage.x.taps * source.shape[3]):
        return []
    return [_Narrow(stage, stage.x.outputs if by_rows else min(stage.x.outputs, _BLOCK)).program()]


@dataclass
class _Narrow:
    """An item is a block of `pixels` in one row. A tile has a vector for each channel of `rows` pixels."""

    stage: WeightedStage
    pixels: int

    def __post_init__(self) -> None:
        stage, (images, height, width, self.channels) = self.stage, self.stage.domain
        self.lanes, self.depth = stage.target.lanes, stage.source.shape[3]
        self.run = stage.x.taps * self.depth
        self.rows = min((stage.target.registers - 1) // (self.channels + 1), _MOST_PIXELS, self.pixels)
        self.grid = images, height, ceil_div(width, self.pixels)
        self.pixels = max(ceil_div(width, self.grid[2]), self.rows)

    def program(self) -> Program:
        stage, vectors = self.stage, self.rows * self.channels
        step = max(vectors / 2, 0.7 * (self.rows + self.channels), stage.dot.latency)  # many loads span two lines
        tile = stage.y.taps * (ceil_div(self.run, self.lanes) * step + 4) + 2 * max(vectors, self.lanes)
        item = ceil_div(self.pixels, self.rows) * tile + self.pixels * (1 + stage.expression.cost / 2) + 50
        return Program(
            math.prod(self.grid), math.prod(self.grid) * item, self.emit, f"narrow {self.rows} in {self.grid}"
        )

    def emit(self, frame: Frame, item: Index) -> None:
        stage, code, lanes, channels = self.stage, frame.code, self.lanes, self.channels
        image, row, block = unravel(item, self.grid)
        first = lesser(block * self.pixels, stage.x.outputs - self.pixels)
        weights, sums = frame.copy_of(self._weights()), frame.scratch(self.pixels * channels, F32)
        patch = frame.scratch((self.rows - 1) * stage.x.stride * self.depth + self.run, F32)
        with unless_padding(frame, stage.padded, stage.domain, (image, row, first), self.pixels * channels):
            for pixel, _ in code.overlapping_spans(self.pixels, self.rows):
                totals = [code.constant(0, F32, lanes)] * (self.rows * channels)
                for tap in code.loop(0, stage.y.taps, carrying=totals):
                    inputs = self._inputs(frame, image, stage.y.source(row, tap), stage.x.source(first + pixel), patch)
                    self._add_run(frame, totals, inputs, weights + tap * (ceil_div(self.run, lanes) * channels * lanes))
                for start in range(0, len(totals), lanes):
                    square = totals[start : start + lanes]
                    (sums + pixel * channels + start).store(lane_sums(square + square[-1:] * (lanes - len(square))))
            self._finish(frame, sums, image, row, first)

    def _weights(self) -> Array:
        """`[taps, steps, channels, lanes]`. The last step of a run steps back to fit."""
        runs = self.stage.weights.ohwi.reshape(self.channels, -1, self.run)
        starts = np.minimum(np.arange(0, self.run, self.lanes), self.run - self.lanes)
        steps = runs[..., starts[:, None] + np.arange(self.lanes)]
        steps[..., -1, : -self.run % self.lanes] = 0
        return np.ascontiguousarray(steps.transpose(1, 2, 0, 3))

    def _inputs(self, frame: Frame, image: Index, top: Index, left: Index, patch: Pointer) -> Pointer:
        """What a tile reads of one row: in place, or where it meets the padding as a copy in `patch`."""
        code, x, y, depth = frame.code, self.stage.x, self.stage.y, self.depth
        inputs, span = frame.address(self.stage.source, (image, top, left, 0)), (self.rows - 1) * x.stride + x.taps
        if not (x.is_padded or y.is_padded):
            return inputs
        zeros, has_row = frame.constant(np.zeros(depth, F32)), code.index(top).within(y.size)
        is_inside = has_row & code.index(left).within(max(x.size - span + 1, 0))
        with code.when(is_inside ^ 1):
            for column in code.loop(0, span):
                source = (inputs + column * depth).where(has_row & code.index(left + column).within(x.size), zeros)
                for start, count in code.overlapping_spans(depth, self.lanes):
                    (patch + column * depth + start).store((source + start).load(count))
        return inputs.where(is_inside, patch)

    def _add_run(self, frame: Frame, totals: list[Value], inputs: Pointer, weights: Pointer) -> None:
        lanes, channels = self.lanes, self.channels
        for start, count in frame.code.spans(self.run, lanes, totals):
            pixels = (inputs + p * self.stage.x.stride * self.depth + start + (count - lanes) for p in range(self.rows))
            xs = [pixel.load(lanes) for pixel in pixels]
            if count < lanes:  # a weight of zero would not hide an infinity
                is_new = frame.constant(np.where(np.arange(lanes) < lanes - count, 0, -1).astype(I32)).load(lanes)
                xs = [(x.bitcast(I32) & is_new).bitcast(F32) for x in xs]
            for channel in range(channels):
                factors = (weights + start * channels + channel * lanes).load(lanes)
                for p, x in enumerate(xs):
                    totals[p * channels + channel] = x.multiply_add(factors, totals[p * channels + channel])

    def _finish(self, frame: Frame, sums: Pointer, image: Index, row: Index, first: Index) -> None:
        """Several pixels at once, unless the expression tells their channels apart."""
        stage, channels = self.stage, self.channels
        flat = (*stage.domain[:2], stage.x.outputs * channels)
        count = min(self.lanes // channels, self.pixels) if stage.fits(flat) else 1
        epilogue = Evaluator(frame, stage.expression, flat if count > 1 else stage.domain, stage.destination)
        bias = frame.constant(np.tile(stage.weights.bias, count))
        for pixel, size in frame.code.spans(self.pixels, count):
            total = (sums + pixel * channels).load(size * channels) + bias.load(size * channels)
            position = [(first + pixel) * channels] if count > 1 else [first + pixel, 0]
            epilogue.finish((image, row, *position), total)
