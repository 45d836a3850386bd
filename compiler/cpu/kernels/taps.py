"""Where a direct convolution finds the inputs of a tile: in their tensor, or in a staged copy of a few rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import Index, Pointer, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.geometry import Axis
from tosakit.compiler.cpu.kernels.weighted import WeightedStage


@dataclass
class Taps:
    """Of one image."""

    frame: Frame
    source: View
    image: Index
    y: Axis
    x: Axis

    def inputs(self, row: Index, pixel: Index, tap_y: Index, tap_x: Index, count: int) -> list[Pointer]:
        """Of `count` outputs side by side. A tap that falls on the padding reads zeros instead."""
        frame, y, x = self.frame, self.y, self.x
        top, left = y.source(row, tap_y), x.source(pixel, tap_x)
        first = frame.address(self.source, (self.image, top, left, 0))
        inputs = [first + p * x.stride * self.source.strides[2] for p in range(count)]
        if not (y.is_padded or x.is_padded):
            return inputs
        zeros, inside = frame.constant(np.zeros(self.source.shape[3], np.float32)), frame.code.index(top).within(y.size)
        checks = [inside & frame.code.index(left + p * x.stride).within(x.size) for p in range(count)]
        return [pointer.where(check, zeros) for pointer, check in zip(inputs, checks, strict=True)]


@dataclass
class StagedTaps(Taps):
    """It copies the inputs of `size` outputs from `corner` on into cache, widened and with their padding."""

    stage: WeightedStage
    corner: tuple[Index, Index]
    size: tuple[int, int]

    def __post_init__(self) -> None:
        code, y, x, self._depth = self.frame.code, self.y, self.x, self.source.shape[3]
        rows = (self.size[0] - 1) * y.stride + y.taps
        self._columns = (self.size[1] - 1) * x.stride + (x.taps - 1) * x.dilation + 1
        self._copy = self.frame.scratch(rows * self._columns * self._depth, self.stage.dot.dtype)
        self._width = 4 * self.frame.target.lanes // self._copy.dtype.itemsize
        for row in code.loop(0, rows):
            line, top = self._copy + row * (self._columns * self._depth), code.index(y.source(self.corner[0], row))
            if y.is_padded:
                with code.when(top.within(y.size) ^ 1):
                    self._pad(line, self._columns)
            with code.when(top.within(y.size)):
                self._copy_row(line, top)

    def inputs(self, row: Index, pixel: Index, tap_y: Index, tap_x: Index, count: int) -> list[Pointer]:
        x, top, left = self.x, (row - self.corner[0]) * self.y.stride + tap_y, pixel - self.corner[1]
        first = self._copy + (top * self._columns + left * x.stride + tap_x * x.dilation) * self._depth
        return [first + p * x.stride * self._depth for p in range(count)]

    def _copy_row(self, line: Pointer, top: Index) -> None:
        code, depth = self.frame.code, self._depth
        before = min(self.x.before, self._columns)
        copied = min(self.x.size, self._columns - before)
        self._pad(line, before)
        self._pad(line + (before + copied) * depth, self._columns - before - copied)
        pieces = 1 if self.source.strides[2] == depth else copied
        for piece in code.loop(0, pieces if copied else 0):
            inputs = self.frame.address(self.source, (self.image, top, self.corner[1] + piece, 0))
            for start, count in code.overlapping_spans(copied * depth // pieces, self._width):
                (line + (before + piece) * depth + start).store(self._converted((inputs + start).load(count)))

    def _pad(self, line: Pointer, pixels: int) -> None:
        code, fill = self.frame.code, self.stage.weights.input_zp
        for start, count in code.overlapping_spans(pixels * self._depth, self._width) if pixels else ():
            (line + start).store(self._converted(code.constant(fill, self.source.dtype, count)))

    def _converted(self, value: Value) -> Value:
        return value ^ -128 if self.stage.dot.input_bias else value.convert(self._copy.dtype)
