"""The loop nest of a direct convolution: panels of weights, rows and tiles of pixels, then taps."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import product

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import I8, Index, Pointer, Value, lesser, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Panel, Tile
from tosakit.compiler.cpu.kernels.geometry import Axis
from tosakit.compiler.cpu.kernels.padded import unless_padding
from tosakit.compiler.cpu.kernels.panels import Panels, Slice
from tosakit.compiler.cpu.kernels.stage import Program
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.taps import StagedTaps, Taps
from tosakit.compiler.cpu.kernels.weighted import WeightedStage

# With fewer input channels than this, a tap is too short to pay for checking it against the padding.
_NARROW_INPUT = 8
_SLICES_IN_CACHE = 6
_MOST_INTEGER_LANES = 16  # narrower vectors are packed to bytes in pairs, and AVX-512 needs no pair
_STREAMED_BYTES_PER_CYCLE = 16


@dataclass
class Nest:
    """An item is one of the `blocks` of rows or tiles, with one of the `groups` of panels. By default it is a row."""

    stage: WeightedStage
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
        self.is_staged = self.source.dtype == I8 or (is_padded and self.depth < _NARROW_INPUT)
        is_dense = self.is_staged or (self.source.strides[2] == self.depth and not is_padded)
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

    def emit(self, frame: Frame, item: Index) -> None:
        image, row_block, tile_block, _ = unravel(item, self.shape)
        row, tile = (
            share(row_block, self.row_blocks, self.y.outputs)[0],
            share(tile_block, self.tile_blocks, self.tiles)[0],
        )
        first = (image, row, lesser(tile * self.tile.rows, self.x.outputs - self.block_pixels))
        pixels = (ceil_div(self.y.outputs, self.row_blocks) - 1) * self.x.outputs + self.block_pixels
        with (
            unless_padding(frame, self.stage.padded, self.domain, first, pixels * self.channels),
            self.tile.ready(frame, self.run) as ready,
        ):
            _Item(self, frame, ready, item).emit()


class _Item:
    """The code for one item of a nest."""

    def __init__(self, nest: Nest, frame: Frame, tile: Tile, item: Index) -> None:
        self.nest, self.frame, self.code, self.tile, self.lanes = nest, frame, frame.code, tile, frame.target.lanes
        stage = nest.stage
        self.image, row_block, tile_block, self.group = unravel(item, nest.shape)
        self.rows = share(row_block, nest.row_blocks, nest.y.outputs)
        self.tiles = share(tile_block, nest.tile_blocks, nest.tiles)
        self.first_pixel = lesser(self.tiles[0] * tile.rows, nest.x.outputs - nest.block_pixels)
        self.tiles_per_row = ceil_div(nest.tiles, nest.tile_blocks)
        most_rows = ceil_div(nest.y.outputs, nest.row_blocks)
        image = frame, nest.source, self.image, nest.y, nest.x
        block = (self.rows[0], self.first_pixel), (most_rows, nest.block_pixels)
        self.taps = StagedTaps(*image, stage, *block) if nest.is_staged else Taps(*image)

        bias = np.pad(stage.weights.folded_bias(tile.dot.input_bias), (0, -nest.channels % self.lanes))
        self.bias = frame.constant(bias)
        self.epilogue = Evaluator(frame, stage.expression, nest.domain, stage.destination)
        # A long epilogue runs in a loop of its own, over the sums of a whole row of tiles.
        self.defers_epilogue = not stage.expression.is_short
        self.row_sums = frame.scratch(nest.block_pixels * tile.panel * self.defers_epilogue, bias.dtype)
        tiles = self.tiles_per_row * most_rows
        self.partial_sums = frame.scratch(tiles * tile.rows * tile.panel * (nest.slices > 1), bias.dtype)
        self.panels = Panels(frame, stage, nest.strips, tile.vectors, nest.slices, tiles)

    def emit(self) -> None:
        nest, code, tile = self.nest, self.code, self.tile
        panels = share(self.group, nest.groups, ceil_div(nest.channels, tile.panel))
        streams = self.panels.tiles == 1 and not nest.stage.has_cached_weights
        for panel in tile.panels(code, *panels, nest.channels, apart=streams):
            for part in code.loop(0, nest.slices):
                weights = self.panels.slice(panel, part)
                for row in self.rows[:1] if nest.row_blocks == nest.y.outputs else code.loop(*self.rows):
                    self._row(weights, row)

    def _row(self, weights: Slice, row: Index) -> None:
        """Take one row of tiles through a slice of a panel."""
        nest, code, tile, panel = self.nest, self.code, self.tile, weights.panel
        is_last_slice = weights.part >= nest.slices - 1
        for number, pixel in tile.starts(code, *self.tiles, nest.x.outputs):
            with self._unless_padding(row, pixel, tile.rows):
                for p in range(tile.rows) if panel.spacing == 1 else ():
                    self.epilogue.prefetch((self.image, row, pixel + tile.rows + p, panel.channel()), panel.count)
                turn = (row - self.rows[0]) * self.tiles_per_row + (number - self.tiles[0])
                totals = self._totals(weights, row, pixel, turn)
                with code.when(is_last_slice):
                    self._finish_tile(totals, row, pixel, panel)
        if self.defers_epilogue:
            with code.when(is_last_slice):
                self._finish_row(row, panel)

    def _totals(self, weights: Slice, row: Index, pixel: Index, turn: Index) -> list[Value]:
        """Of a tile, up to the end of this slice."""
        tile, lanes = self.tile, self.lanes
        places = list(product(range(tile.rows), range(0, weights.panel.count, lanes)))
        biases = [self.bias + weights.panel.channel(offset) for _, offset in places]
        if self.nest.slices == 1:
            return self._add_taps([bias.load(lanes) for bias in biases], weights, row, pixel, turn)
        # Each slice is summed from zero, which keeps a long sum accurate.
        totals = self._add_taps(
            [self.code.constant(0, self.bias.dtype, lanes)] * len(places), weights, row, pixel, turn
        )
        sums, is_first = self.partial_sums + turn * (tile.rows * tile.panel), self.code.index(weights.part).equals(0)
        for i, (p, offset) in enumerate(places):
            totals[i] += biases[i].where(is_first, sums + p * tile.panel + offset).load(lanes)
            (sums + p * tile.panel + offset).store(totals[i])
        return totals

    def _add_taps(self, totals: list[Value], weights: Slice, row: Index, pixel: Index, turn: Index) -> list[Value]:
        nest, is_long = self.nest, self.nest.stage.weights.depth // self.nest.slices > LONG_SUM
        for tap_y in self.code.loop(0, nest.y.taps, carrying=totals):
            for tap_x in self.code.loop(0, nest.runs_per_row, carrying=totals):
                run, starts = (
                    tap_y * nest.runs_per_row + tap_x,
                    self.taps.inputs(row, pixel, tap_y, tap_x, self.tile.rows),
                )
                columns, ahead = weights.columns(run), weights.prefetch(turn, run)
                inputs = [start + weights.part * nest.run for start in starts]
                self.tile.accumulate(totals, inputs, columns, nest.run, prefetch=ahead, is_long=is_long)
        return totals

    def _finish_tile(self, totals: list[Value], row: Index, pixel: Index, panel: Panel) -> None:
        places = product(range(self.tile.rows), range(0, panel.count, self.lanes))
        for (p, offset), total in zip(places, totals, strict=True):
            if self.defers_epilogue:
                (self._row_sums_of(pixel + p) + offset).store(total)
            else:
                narrowed = total.shuffle(range(min(self.lanes, panel.count - offset)))
                self.epilogue.finish((self.image, row, pixel + p, panel.channel(offset)), narrowed)

    def _finish_row(self, row: Index, panel: Panel) -> None:
        (first, stop), size, outputs = self.tiles, self.tile.rows, self.nest.x.outputs
        takes_one = self.nest.stage.weights.is_float or panel.spacing > 1
        width = self.lanes if takes_one else min(2 * self.lanes, _MOST_INTEGER_LANES)
        for pixel in self.code.loop(lesser(first * size, outputs - size), lesser(stop * size, outputs)):
            with self._unless_padding(row, pixel, 1):
                for offset in range(0, panel.count, width):
                    total = (self._row_sums_of(pixel) + offset).load(min(width, panel.count - offset))
                    self.epilogue.finish((self.image, row, pixel, panel.channel(offset)), total)

    def _row_sums_of(self, pixel: Index) -> Pointer:
        return self.row_sums + (pixel - self.first_pixel) * self.tile.panel

    def _unless_padding(self, row: Index, pixel: Index, count: int) -> AbstractContextManager[None]:
        nest, position = self.nest, (self.image, row, pixel)
        return unless_padding(self.frame, nest.stage.padded, nest.domain, position, count * nest.channels)
