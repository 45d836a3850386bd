"""A dense layer of which a call uses only some rows. Its tiles take the real ones, wherever they lie."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import I32, Index, Value, share, unravel
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Tile
from tosakit.compiler.cpu.kernels.nest import Nest
from tosakit.compiler.cpu.kernels.padded import RealRows, whole_rows
from tosakit.compiler.cpu.kernels.panels import Panels, Slice
from tosakit.compiler.cpu.kernels.stage import Program

_PREFETCHING_TILES = 2  # so that even a short call fetches all of the next panel


def program_for(nest: Nest) -> Program:
    """The nest's own, unless it is a product of rows that may be padding."""
    whole, stage = nest.program(), nest.stage
    is_dense = nest.domain[:2] == (1, 1) and nest.x.is_pointwise and not nest.is_staged and not stage.options.small
    if not is_dense or not whole_rows(stage.padded, nest.x.outputs, nest.channels):
        return whole
    # A short call has one block, so the threads share the channels.
    grid = min(stage.options.threads, ceil_div(nest.channels, nest.tile.panel)), nest.tile_blocks
    label = f"real rows {nest.tile} in {grid}"
    return Program(math.prod(grid), whole.cycles, lambda frame, item: _Item(nest, frame, grid, item).emit(), label)


class _Item:
    """One group of panels, and an equal share of the real rows for as few blocks as they need. Each row has a slot."""

    def __init__(self, nest: Nest, frame: Frame, grid: tuple[int, int], item: Index) -> None:
        self.nest, self.frame, self.code, self.lanes = nest, frame, frame.code, frame.target.lanes
        stage, tile = nest.stage, nest.tile
        group, self.block = unravel(item, grid)
        self.panel_range = share(group, grid[0], ceil_div(nest.channels, tile.panel))
        self.most_tiles = ceil_div(nest.tiles, grid[1])
        self.narrow = replace(tile, rows=ceil_div(2 * tile.rows, 3))  # with which a short call wastes few rows
        slots = self.most_tiles * tile.rows
        self.rows = frame.scratch(slots, I32)
        bias = np.pad(stage.weights.folded_bias(tile.dot.input_bias), (0, -nest.channels % self.lanes))
        self.bias, self.sums = frame.constant(bias), frame.scratch(slots * tile.panel, bias.dtype)
        self.epilogue = Evaluator(frame, stage.expression, nest.domain, stage.destination)
        self.panels = Panels(frame, stage, nest.strips, tile.vectors, nest.slices, _PREFETCHING_TILES)

    def emit(self) -> None:
        nest, code, size = self.nest, self.code, self.nest.tile.rows
        real = RealRows(self.frame, nest.stage.padded, nest.x.outputs, nest.channels)
        tiles = (real.count + (size - 1)) // size
        blocks = (tiles + (self.most_tiles - 1)) // self.most_tiles
        with code.when(blocks > self.block):
            first, stop = (tiles * (self.block + end) // blocks * size for end in (0, 1))
            count = stop.at_most(real.count) - first
            for slot in code.loop(0, stop - first):  # the last tile may repeat a row
                (self.rows + slot).store(code.index(real[(first + slot).at_most(real.count - 1)]).convert(I32))
            self._block((stop - first) // size, count)

    def _block(self, tiles: Value, count: Value) -> None:
        nest, code, tile, narrow = self.nest, self.code, self.nest.tile, self.narrow
        saved = tile.rows - narrow.rows
        wide = tiles - ((tiles * tile.rows - count) // saved).at_most(tiles) if saved else tiles
        for panel in tile.panels(code, *self.panel_range, nest.channels):
            for part in code.loop(0, nest.slices):
                weights = self.panels.slice(panel, part)
                for turn in code.loop(0, wide):
                    self._tile(tile, turn * tile.rows, weights, turn)
                for turn in code.loop(wide, tiles) if saved else ():
                    self._tile(narrow, wide * saved + turn * narrow.rows, weights, turn)
            for slot in code.loop(0, count):
                row = self._row(slot)
                for offset in range(0, panel.count, self.lanes):
                    total = (self.sums + slot * tile.panel + offset).load(min(self.lanes, panel.count - offset))
                    self.epilogue.finish((0, 0, row, panel.channel(offset)), total)

    def _row(self, slot: Index) -> Value:
        return self.code.index((self.rows + slot).load())

    def _tile(self, tile: Tile, slot: Index, weights: Slice, turn: Index) -> None:
        nest, code, lanes, channel = self.nest, self.code, self.lanes, weights.panel.channel()
        rows = [self._row(slot + p) for p in range(tile.rows)]
        inputs = [self.frame.address(nest.source, (0, 0, row, weights.part * nest.run)) for row in rows]
        for row in rows:
            self.epilogue.prefetch((0, 0, row, channel), weights.panel.vectors * lanes)
        places = list(product(range(tile.rows), range(0, weights.panel.vectors * lanes, lanes)))
        totals = [code.constant(0, self.bias.dtype, lanes)] * len(places)
        is_long = nest.stage.weights.depth // nest.slices > LONG_SUM
        ahead = weights.prefetch(turn % _PREFETCHING_TILES, 0)
        tile.accumulate(totals, inputs, weights.columns(0), nest.run, prefetch=ahead, is_long=is_long)
        sums, is_first = self.sums + slot * tile.panel, code.index(weights.part).equals(0)
        for (p, offset), total in zip(places, totals, strict=True):
            so_far = (self.bias + channel).where(is_first, sums + p * tile.panel)
            (sums + p * tile.panel + offset).store(total + (so_far + offset).load(lanes))
