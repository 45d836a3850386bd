"""The loop nest of a direct convolution: panels of weights, rows and tiles of pixels, then taps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import I8, Index, Pointer, Value, lesser, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Tile
from tosakit.compiler.cpu.kernels.geometry import Axis
from tosakit.compiler.cpu.kernels.padded import unless_padding
from tosakit.compiler.cpu.kernels.panels import Slice, Supply
from tosakit.compiler.cpu.kernels.stage import Program
from tosakit.compiler.cpu.kernels.strips import Strips

if TYPE_CHECKING:
    from tosakit.compiler.cpu.kernels.convolution import Convolution

# With fewer input channels than this, a tap is too short to pay for checking it against the padding.
_NARROW_INPUT = 8
_SLICES_IN_CACHE = 6
_MOST_INTEGER_LANES = 16  # narrower vectors are packed to bytes in pairs, and AVX-512 needs no pair
_STREAMED_BYTES_PER_CYCLE = 16

_Row = tuple[Index, Index]  # an image, and a row of it


@dataclass
class Nest:
    """An item is one of the `blocks` of rows or tiles, with one of the `groups` of panels. By default it is a row."""

    stage: Convolution
    source: View
    y: Axis
    x: Axis
    tile: Tile
    blocks: tuple[int, int] | None = None
    groups: int = 1

    def __post_init__(self) -> None:
        self.row_blocks, self.tile_blocks = self.blocks or (self.y.outputs, 1)
        self.depth, self.channels = self.source.shape[3], self.stage.domain[3]
        self.domain = (self.source.shape[0], self.y.outputs, self.x.outputs, self.channels)
        self.tiles = ceil_div(self.x.outputs, self.tile.rows)
        self.shape = (self.source.shape[0], self.row_blocks, self.tile_blocks, self.groups)
        is_padded = self.y.is_padded or self.x.is_padded
        # Staging copies the few input rows of an item into cache, widened and with their padding.
        self.is_staged = self.source.dtype == I8 or (is_padded and self.depth < _NARROW_INPUT)
        self.checks_taps = is_padded and not self.is_staged
        is_dense = self.is_staged or (self.source.strides[2] == self.depth and not self.checks_taps)
        # A run is a stretch of inputs that lie side by side: one tap, or a whole row of taps.
        self.runs_per_row = 1 if is_dense and self.x.dilation == 1 else self.x.taps
        self.run = self.depth * self.x.taps // self.runs_per_row
        self.runs = self.y.taps * self.runs_per_row
        self.strips = Strips(self.stage.weights, self.tile.target.lanes, self.tile.dot, self.runs)
        self.slices = self._slice_count()
        self.run //= self.slices
        self.block_pixels = min(ceil_div(self.tiles, self.tile_blocks) * self.tile.rows, self.x.outputs)

    def _slice_count(self) -> int:
        """Every tile reads a whole panel of weights, so one too deep for the cache is used a slice at a time."""
        if self.tiles * self.y.outputs == 1:
            return 1
        panel_bytes = self.stage.weights.depth * self.tile.dot.dtype.itemsize * self.tile.panel
        least = ceil_div(panel_bytes, self.stage.target.l2_bytes // _SLICES_IN_CACHE)
        weights = self.stage.weights
        unit = 4 if weights.block == weights.depth or self.runs > 1 else math.lcm(4, weights.block)
        counts = (count for count in range(least, 4 * least) if self.run % (unit * count) == 0)
        return next(counts, 1) if least > 1 else 1

    def program(self) -> Program:
        steps = self.strips.steps * self.tile.dot.cost
        vectors = self.x.outputs * ceil_div(self.channels, self.stage.target.lanes)
        row_cycles = steps * self.tile.cycles(self.x.outputs, self.channels) + vectors * (
            2 + self.stage.expression.cost / 2
        )
        streaming = self.stage.weight_bytes / _STREAMED_BYTES_PER_CYCLE
        cycles = self.shape[0] * self.y.outputs * (row_cycles + 50)
        label = f"direct {self.tile} in {self.shape} by {self.y} {self.x}"
        return Program(math.prod(self.shape), cycles + max(streaming - cycles / 2, 0), self.emit, label)

    @cached_property
    def _staged_shape(self) -> tuple[int, int]:
        rows = ceil_div(self.y.outputs, self.row_blocks)
        columns = (self.block_pixels - 1) * self.x.stride + (self.x.taps - 1) * self.x.dilation + 1
        return (rows - 1) * self.y.stride + self.y.taps, columns

    def emit(self, frame: Frame, item: Index) -> None:
        code, stage, tile, lanes = frame.code, self.stage, self.tile, frame.target.lanes
        image, row_block, tile_block, group = unravel(item, self.shape)
        rows, tiles = share(row_block, self.row_blocks, self.y.outputs), share(tile_block, self.tile_blocks, self.tiles)
        first_pixel = lesser(tiles[0] * tile.rows, self.x.outputs - self.block_pixels)
        source = self.source
        staged = self._stage_rows(frame, source, image, rows[0], first_pixel) if self.is_staged else None

        bias = frame.constant(np.pad(stage.weights.folded_bias(tile.dot.input_bias), (0, -self.channels % lanes)))
        epilogue = Evaluator(frame, stage.expression, self.domain, stage.destination)
        is_inline = stage.expression.is_short
        epilogue_lanes = lanes if stage.weights.is_float else min(2 * lanes, _MOST_INTEGER_LANES)
        spilled = frame.scratch(0 if is_inline else self.block_pixels * tile.panel, bias.dtype)
        row_tiles, tile_size = ceil_div(self.tiles, self.tile_blocks), tile.rows * tile.panel
        block_tiles = row_tiles * ceil_div(self.y.outputs, self.row_blocks)
        partial_sums = frame.scratch(block_tiles * tile_size * (self.slices > 1), bias.dtype)
        supply, is_long = Supply(frame, self, block_tiles), stage.weights.depth // self.slices > LONG_SUM

        panels = share(group, self.groups, ceil_div(self.channels, tile.panel))
        for panel, count in tile.panels(code, *panels, self.channels):
            channel, vectors = panel * tile.panel, ceil_div(count, lanes)
            for weights, row in self._passes(supply, panel, vectors, rows):
                part = weights.part
                for number, pixel in self._real_tiles(frame, (image, row), tiles):
                    for p in range(tile.rows):
                        epilogue.prefetch((image, row, pixel + tile.rows + p, channel), count)
                    turn = (row - rows[0]) * row_tiles + (number - tiles[0])
                    sums = [partial_sums + turn * tile_size + p * tile.panel for p in range(tile.rows)]
                    starts = [
                        _either(part > 0, each, bias + channel) + v * lanes for each in sums for v in range(vectors)
                    ]
                    # Each slice is summed from zero, which keeps a long sum accurate.
                    zero = code.constant(0, bias.dtype, lanes)
                    totals = [zero if self.slices > 1 else start.load(lanes) for start in starts]
                    if staged:
                        taps = self._staged_taps(staged, row - rows[0], pixel - first_pixel, totals)
                    else:
                        taps = self._direct_taps(frame, source, image, row, pixel, totals)
                    for run, inputs in taps:
                        columns, ahead = weights.columns(run), weights.prefetch(turn, run)
                        inputs = [pointer + part * self.run for pointer in inputs]
                        tile.accumulate(totals, inputs, columns, self.run, prefetch=ahead, is_long=is_long)
                    if self.slices > 1:
                        totals = [total + start.load(lanes) for total, start in zip(totals, starts, strict=True)]
                    placed = [(i // vectors, i % vectors * lanes, total) for i, total in enumerate(totals)]
                    for p, offset, total in placed if self.slices > 1 else ():
                        (sums[p] + offset).store(total)
                    with code.when(part >= self.slices - 1):
                        for p, offset, total in placed:
                            if is_inline:
                                narrowed = total.shuffle(range(min(lanes, count - offset)))
                                epilogue.finish((image, row, pixel + p, channel + offset), narrowed)
                            else:
                                (spilled + (pixel - first_pixel + p) * tile.panel + offset).store(total)
                if not is_inline:
                    with code.when(part >= self.slices - 1):
                        for pixel in self._real_pixels(frame, (image, row), tiles):
                            for offset, width in _pieces(count, epilogue_lanes):
                                total = (spilled + (pixel - first_pixel) * tile.panel + offset).load(width)
                                epilogue.finish((image, row, pixel, channel + offset), total)

    def _real_tiles(self, frame: Frame, row: _Row, tiles: tuple[Index, Index]) -> Iterator[tuple[Index, Index]]:
        for number, pixel in self.tile.starts(frame.code, *tiles, self.x.outputs):
            with self._unless_padding(frame, row, pixel, self.tile.rows):
                yield number, pixel

    def _real_pixels(self, frame: Frame, row: _Row, tiles: tuple[Index, Index]) -> Iterator[Index]:
        rows, outputs = self.tile.rows, self.x.outputs
        for pixel in frame.code.loop(lesser(tiles[0] * rows, outputs - rows), lesser(tiles[1] * rows, outputs)):
            with self._unless_padding(frame, row, pixel, 1):
                yield pixel

    def _unless_padding(self, frame: Frame, row: _Row, pixel: Index, count: int) -> AbstractContextManager[None]:
        return unless_padding(frame, self.stage.padded, self.domain, (*row, pixel), count * self.channels)

    def _passes(
        self, supply: Supply, panel: Index, vectors: int, rows: tuple[Index, Index]
    ) -> Iterator[tuple[Slice, Index]]:
        """Each slice of a panel, with each row that it passes over."""
        code = supply.reader.start.code
        for part in code.loop(0, self.slices):
            weights = supply.slice(panel, vectors, part)
            for row in [rows[0]] if self.row_blocks == self.y.outputs else code.loop(*rows):
                yield weights, row

    def _direct_taps(
        self, frame: Frame, source: View, image: Index, row: Index, pixel: Index, totals: list[Value]
    ) -> Iterator[tuple[Index, list[Pointer]]]:
        """A tap that falls on the padding reads zeros instead."""
        code, y, x = frame.code, self.y, self.x
        for tap_y in code.loop(0, y.taps, carrying=totals):
            for tap_x in code.loop(0, self.runs_per_row, carrying=totals):
                top, left = y.source(row, tap_y), x.source(pixel, tap_x)
                first = frame.address(source, (image, top, left, 0))
                inputs = [first + p * x.stride * source.strides[2] for p in range(self.tile.rows)]
                if self.checks_taps:
                    zeros, inside = frame.constant(np.zeros(self.depth, np.float32)), code.index(top).within(y.size)
                    checks = [inside & code.index(left + p * x.stride).within(x.size) for p in range(len(inputs))]
                    inputs = [pointer.where(check, zeros) for pointer, check in zip(inputs, checks, strict=True)]
                yield tap_y * self.runs_per_row + tap_x, inputs

    def _staged_taps(
        self, staged: Pointer, row: Index, pixel: Index, totals: list[Value]
    ) -> Iterator[tuple[Index, list[Pointer]]]:
        code, x = staged.code, self.x
        for tap_y in code.loop(0, self.y.taps, carrying=totals):
            for tap_x in code.loop(0, self.runs_per_row, carrying=totals):
                column = (row * self.y.stride + tap_y) * self._staged_shape[1] + pixel * x.stride + tap_x * x.dilation
                first = staged + column * self.depth
                yield (
                    tap_y * self.runs_per_row + tap_x,
                    [first + p * x.stride * self.depth for p in range(self.tile.rows)],
                )

    def _stage_rows(self, frame: Frame, source: View, image: Index, first_row: Index, first_pixel: Index) -> Pointer:
        code, dot, depth, lanes = frame.code, self.tile.dot, self.depth, frame.target.lanes
        rows, columns = self._staged_shape
        staged = frame.scratch(rows * columns * depth, dot.dtype)
        width = 4 * lanes // dot.dtype.itemsize
        before = min(self.x.before, columns)
        copied = min(self.x.size, columns - before)
        fill = self.stage.weights.input_zp

        def converted(value: Value) -> Value:
            return value ^ -128 if dot.input_bias else value.convert(dot.dtype)

        def pad(target: Pointer, pixels: int) -> None:
            for start, count in code.overlapping_spans(pixels * depth, width) if pixels else ():
                (target + start).store(converted(code.constant(fill, source.dtype, count)))

        for row in code.loop(0, rows):
            target, top = staged + row * (columns * depth), code.index(self.y.source(first_row, row))
            if self.y.is_padded:
                with code.when(top.within(self.y.size) ^ 1):
                    pad(target, columns)
            with code.when(top.within(self.y.size)):
                pad(target, before)
                pad(target + (before + copied) * depth, columns - before - copied)
                pieces = 1 if source.strides[2] == depth else copied
                for piece in code.loop(0, pieces if copied else 0):
                    inputs = frame.address(source, (image, top, first_pixel + piece, 0))
                    for start, count in code.overlapping_spans(copied * depth // pieces, width):
                        (target + (before + piece) * depth + start).store(converted((inputs + start).load(count)))
        return staged


def _pieces(extent: int, width: int) -> list[tuple[int, int]]:
    return [(start, min(width, extent - start)) for start in range(0, extent, width)]


def _either(condition: Value | bool, chosen: Pointer, otherwise: Pointer) -> Pointer:
    return chosen.where(condition, otherwise) if isinstance(condition, Value) else chosen if condition else otherwise
