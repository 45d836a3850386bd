"""The ways in which a CPU sums blocks of rounded inputs times a panel of weights, and scales those sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.target import Dot
from tosakit.compiler.cpu.codegen.value import F32, I8, I16, I32, Index, Value
from tosakit.compiler.cpu.kernels.gemm import Columns, Panel, Prefetch, SharedPrefetch, Tile
from tosakit.compiler.cpu.kernels.matrix_tile import MatrixTile
from tosakit.compiler.cpu.kernels.rounded_rows import RoundedRows
from tosakit.compiler.cpu.kernels.stage import Options
from tosakit.compiler.cpu.kernels.strips import Reader
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa.patterns import short_sums

_TILE_ROWS = 4
_STEPS_PER_PREFETCH = 16
_BLOCKS_AT_ONCE = 6


@dataclass(frozen=True)
class Method:
    """`offset` makes the weights unsigned. Sums of 16 bits are widened after `run` steps."""

    product: type[Product]
    tile: Tile
    offset: int = 0
    run: int = 0

    @classmethod
    def fastest(cls, options: Options, weights: Weights, block: int, count: int) -> Method:
        """For `count` rows, which are summed `block` inputs at a time."""
        target, (low, high), rows = options.target, weights.bounds, min(count, _TILE_ROWS)
        vectors = max(min(target.registers // 2 // rows, 4, ceil_div(weights.shape[0], target.lanes)), 1)
        dot, short = target.dot(I8, low >= -128 and high <= 127), target.short_dot
        matrix = MatrixTile.of(target, replace(dot, input_bias=0, rule=None), count)
        if matrix and matrix.suits(block) and not options.small:
            return cls(_InMatrixUnit, matrix)
        if short and (run := np.iinfo(I16).max // (2 * 128 * (high - low))) >= 4:
            return cls(_InHalves, Tile(target, _swapped(short), rows, vectors), -low, run)
        if short and block % short_sums.RUN == 0 and weights.have_short_sums:
            return cls(_InBoundedHalves, Tile(target, short, rows, vectors), run=short_sums.RUN // short.group)
        if dot.input_bias:
            return cls(Product, Tile(target, _swapped(dot), rows, vectors), -low)
        by_pairs = target.matrix_dot and count > rows and dot.dtype == I8 and block % 16 == 0 and not options.small
        return cls(_InPairsOfRows if by_pairs else Product, Tile(target, dot, rows, vectors))


def _swapped(dot: Dot) -> Dot:
    """The weights are the unsigned factor, since the inputs' sums, which undo that, are the fewer."""
    return replace(dot, input_bias=0, rule=lambda total, inputs, weights: dot.step(total, weights, inputs))


class Product:
    """Of one panel with an item's `tiles`. A tile's `totals` stay in memory, which leaves the registers to integers."""

    always_expands = False

    def __init__(self, frame: Frame, method: Method, rows: RoundedRows, reader: Reader, panel: Panel, tiles: int):
        self.frame, self.code, self.lanes = frame, frame.code, frame.target.lanes
        self.method, self.tile, self.rows, self.reader, self.panel = method, method.tile, rows, reader, panel
        self.steps, self._tiles = ceil_div(rows.block, self.tile.dot.group), tiles  # the former of a block
        self.totals = frame.scratch(self.tile.rows * self.tile.panel, F32)
        self.weights = self._weights()

    def _weights(self) -> Columns:
        """As the instructions take them. If several tiles need them, they are expanded once."""
        reader, panel, offset, strips = self.reader, self.panel, self.method.offset, self.reader.strips
        stored = Columns(lambda v, step: reader.plus(offset, panel.strip(v), step, self.lanes), strips.steps_per_load)
        if strips.is_plain and not (offset or self.always_expands):
            return replace(stored, place=lambda vector, step: reader.place(panel.strip(vector), step))
        if (self._tiles == 1 or strips.is_unsigned) and not (self.always_expands or isinstance(self.tile, MatrixTile)):
            return stored
        size, vectors = self.lanes * strips.dot.group, panel.vectors
        expanded = self.frame.scratch(strips.steps * vectors * size, strips.dot.dtype)
        for first, count in self.code.spans(strips.steps, max(strips.steps_per_load, 2)):
            for vector in range(vectors):
                for step, weights in enumerate(self._arranged([stored.read(vector, first + i) for i in range(count)])):
                    (expanded + ((first + step) * vectors + vector) * size).store(weights)
        return Columns.at(expanded, size, vectors * size, size)

    def _arranged(self, steps: Sequence[Value]) -> Sequence[Value]:
        return steps

    def multiply(self, slot: Index, slots: Index) -> None:
        """Fill `totals` for the tile that starts at this slot. The tiles of all `slots` take turns to prefetch."""
        strips, vectors = self.reader.strips, self.panel.vectors
        for p, vector in product(range(self.tile.rows), range(vectors)):
            (self.totals + p * self.tile.panel + vector * self.lanes).store(self.code.constant(0, F32, self.lanes))
        pace = vectors * strips.stride / strips.steps if self._tiles > 1 else 0
        next_panel = Prefetch(self.reader.address(self.panel.strip(vectors)), pace)
        if pace:
            tiles = self.code.index((slots + (self.tile.rows - 1)) // self.tile.rows)
            next_panel = SharedPrefetch.among(next_panel, tiles).after(slot // self.tile.rows * strips.steps)
        self._add_blocks(slot, next_panel)

    def _add_blocks(self, slot: Index, ahead: Prefetch) -> None:
        vectors = self.panel.vectors
        for block in self.code.loop(0, self.rows.blocks):
            sums = self._block_sums(slot, block, ahead.after(block * self.steps))
            factors = [self._block_scale(vector, block) for vector in range(vectors)]
            for p in range(self.tile.rows):
                scale = self.rows.scale(slot + p, block)
                for vector, factor in enumerate(factors):
                    total = self.totals + p * self.tile.panel + vector * self.lanes
                    total.store(
                        _scaled(sums[p * vectors + vector], factor).multiply_add(scale, total.reload(self.lanes))
                    )

    def _block_sums(self, slot: Index, block: Index, ahead: Prefetch) -> list[Value]:
        sums = self._corrections(slot, block)
        for first, count in self.code.spans(self.steps, _STEPS_PER_PREFETCH, sums):
            ahead.emit(first, count)
            self._accumulate(sums, slot, block * self.steps + first, count)
        return sums

    def _corrections(self, slot: Index, block: Index) -> list[Value]:
        starts = [self.rows.correction(slot + p, block).broadcast(self.lanes) for p in range(self.tile.rows)]
        return [start for start in starts for _ in range(self.panel.vectors)]

    def _accumulate(self, sums: list[Value], slot: Index, step: Index, count: int) -> None:
        inputs = [self.rows.inputs(slot + p, step) for p in range(self.tile.rows)]
        self.tile.accumulate(sums, inputs, self.weights.after(step), count * self.tile.dot.group)

    def _block_scale(self, vector: int, block: Index) -> Value | None:
        """One for the whole channel waits for the end."""
        weights, strip = self.reader.strips.weights, self.panel.strip(vector)
        return self.reader.scale(strip, block * self.steps, self.lanes) if weights.block < weights.depth else None


class _InHalves(Product):
    """Each half of a lane is a sum of 16 bits, which int4 weights cannot overflow within a run."""

    def _block_sums(self, slot: Index, block: Index, ahead: Prefetch) -> list[Value]:
        sums, ones = self._corrections(slot, block), self.code.constant(1, I16, 2 * self.lanes)
        pairs, run = self.frame.target.dot(I8, weights_fit_int8=False), self.method.run
        parked = self.frame.scratch(len(sums) * self.lanes, I32)  # between runs, or LLVM would spill the halves
        for first, count in self.code.spans(self.steps, round_up(_STEPS_PER_PREFETCH, run), sums):
            ahead.emit(first, count)
            for done in range(0, count, run):
                step = block * self.steps + first + done
                halves = self._starts(step) * self.tile.rows
                self._accumulate(halves, slot, step, min(run, count - done))
                for i, half in enumerate(halves):
                    place = parked + i * self.lanes
                    sums[i] = pairs.step(place.reload(self.lanes) if done else sums[i], half.bitcast(I16), ones)
                    if done + run < count:
                        place.store(sums[i])
        return sums

    def _starts(self, step: Index) -> list[Value]:
        """Of each vector's halves, for the run from this step."""
        return [self.code.constant(0, I32, self.lanes)] * self.panel.vectors


class _InBoundedHalves(_InHalves):
    """For weights with `short_sums`. The inputs' bias may wrap a half around, so each run starts from its opposite."""

    def _weights(self) -> Columns:
        weights, run, dot, vectors = super()._weights(), self.method.run, self.tile.dot, self.panel.vectors
        runs, bias = self.reader.strips.steps // run, self.code.constant(-dot.input_bias, I8, 4 * self.lanes)

        def start(vector: int, step: Index) -> Value:
            total = self.code.constant(0, I32, self.lanes)
            for i in range(run):
                total = dot.step(total, bias, weights.read(vector, step + i))
            return (total.bitcast(I16) * -1).bitcast(I32)

        self._start = start
        if self._tiles > 1:
            kept = self.frame.scratch(runs * vectors * self.lanes, I32)
            for number in self.code.loop(0, runs):
                for vector in range(vectors):
                    (kept + (number * vectors + vector) * self.lanes).store(start(vector, number * run))
            self._start = lambda vector, step: (kept + step * (vectors * self.lanes // run) + vector * self.lanes).load(
                self.lanes
            )
        return weights

    def _starts(self, step: Index) -> list[Value]:
        return [self._start(vector, step) for vector in range(self.panel.vectors)]


class _InPairsOfRows(Product):
    """On the way, a register holds two rows of two channels."""

    always_expands = True

    def _arranged(self, steps: Sequence[Value]) -> Sequence[Value]:
        """Two steps of four channels, as the eight weights of the first two channels and then those of the others."""
        first, second = (step.bitcast(I32) for step in steps)
        return [first.shuffle([lane, lane + 4, lane + 1, lane + 5], second).bitcast(I8) for lane in (0, 2)]

    def _block_sums(self, slot: Index, block: Index, ahead: Prefetch) -> list[Value]:
        multiply, vectors, pairs = self.frame.target.matrix_dot, self.panel.vectors, range(0, self.tile.rows, 2)
        assert multiply
        sums = [self.code.constant(0, I32, 4)] * (self.tile.rows * vectors)
        for first in self.code.loop(0, self.steps, 4, sums):
            ahead.emit(first, 4)
            step = block * self.steps + first
            rows = [self.rows.inputs(slot + p, step).load(16) for p in range(self.tile.rows)]
            for half, vector, side, p in product((0, 1), range(vectors), (0, 1), pairs):
                inputs, i = _halves(rows[p], rows[p + 1], half), (p + side) * vectors + vector
                sums[i] = multiply(sums[i], inputs, self.weights.read(vector, step + 2 * half + side))
        return [
            _halves(sums[p * vectors + vector], sums[(p + 1) * vectors + vector], half)
            for p, half, vector in product(pairs, (0, 1), range(vectors))
        ]


class _InMatrixUnit(Product):
    """Sums are slow to leave the unit, so those of several blocks are stored before any is scaled."""

    def _add_blocks(self, slot: Index, ahead: Prefetch) -> None:
        tile, rows, lanes, vectors = self.tile, self.rows, self.lanes, self.panel.vectors
        assert isinstance(tile, MatrixTile)
        size = tile.rows * tile.panel
        sums = self.frame.scratch(_BLOCKS_AT_ONCE * size, I32)
        for first, count in self.code.spans(rows.blocks, _BLOCKS_AT_ONCE):
            for i, step in enumerate((first + i) * self.steps for i in range(count)):
                operands = rows.inputs(slot, step), rows.stride, self.weights.after(step), vectors, rows.block
                tile.multiply(sums + i * size, *operands, ahead.after(step), bank=i % 2)
            factors = [[self._block_scale(vector, first + i) for i in range(count)] for vector in range(vectors)]
            for p in self.code.loop(0, tile.rows):
                scales = [rows.scale(slot + p, first + i) for i in range(count)]
                for vector in range(vectors):
                    place = p * tile.panel + vector * lanes
                    total = (self.totals + place).load(lanes)
                    for i, (factor, scale) in enumerate(zip(factors[vector], scales, strict=True)):
                        total = _scaled((sums + i * size + place).load(lanes), factor).multiply_add(scale, total)
                    (self.totals + place).store(total)


def _scaled(sums: Value, factor: Value | None) -> Value:
    return sums.convert(F32) * factor if factor else sums.convert(F32)


def _halves(a: Value, b: Value, which: int) -> Value:
    """The first or the second half of each."""
    half = range(which * a.lanes // 2, (which + 1) * a.lanes // 2)
    return a.shuffle([*half, *(a.lanes + lane for lane in half)], b)
