"""Dense layers whose inputs are rounded to int8 as the model runs: each block is summed in integers, then scaled."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression, reshaped
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.target import Dot, Target
from tosakit.compiler.cpu.codegen.value import F32, I8, I16, I32, Index, Pointer, Value, lesser, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import Columns, Panel, Prefetch, Tile
from tosakit.compiler.cpu.kernels.matrix_tile import MatrixTile
from tosakit.compiler.cpu.kernels.padded import RealRows
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.patterns import dynamic_range

_LONGEST_BLOCK = 1 << 15  # whose sum fits an int32
_TILE_ROWS = 4
_MOST_ROWS = 256  # of an item
_STEPS_PER_PREFETCH = 16
_PREFETCHING_TILES = 4
_BLOCKS_AT_ONCE = 6
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def rounded_input(op: Op, weights: Weights) -> dynamic_range.Rows | None:
    """That of a dense layer in either spelling, if its blocks and the weights' can be summed in integers."""
    x, depth = op.operands[0], weights.depth
    is_dense = x.shape[-1] == depth and x.shape[:-1] == op.result.shape[:-1] and not any(op.attrs.get("pad", ()))
    rows = dynamic_range.match(x) if is_dense and weights.is_float and weights.are_whole_numbers else None
    if rows is None or depth % rows.values.shape[-1] or op.attrs.get("local_bound"):
        return None
    block = math.gcd(rows.values.shape[-1], weights.block)
    return rows if block <= _LONGEST_BLOCK and (block == depth or block % 4 == 0) else None


class DynamicDense(Stage):
    """An item rounds a block of rows into cache, and takes them through one of the groups of panels.

    Each of its sources has a row for each row of the result.
    """

    name = "dynamic_dense"

    def __init__(
        self,
        ops: Sequence[Op],
        result: Tensor,
        expression: Expression,
        options: Options,
        weights: Weights,
        rounded: dynamic_range.Rows,
    ) -> None:
        super().__init__(ops, result, expression, options)
        self.weights, self.count, self.channels = weights, math.prod(self.domain[:-1]), self.domain[-1]
        floats = dynamic_range.source_of(rounded)
        self.source = _as_rows(rounded.values if floats is None else floats, self.count)
        self.scales = _as_rows(rounded.scale, self.count) if floats is None else None
        self.input_block = rounded.values.shape[-1]
        self.block = math.gcd(self.input_block, weights.block)
        self.dot, self.short_steps = _dot_for(self.target, weights)
        signed = replace(self.dot, input_bias=0, rule=None)
        matrix = MatrixTile.of(self.target, signed, self.count)
        matrix = matrix if matrix and matrix.suits(self.block) and not options.small else None
        self.dot = signed if matrix else self.dot
        self.offset = -weights.bounds[0] if self.dot.input_bias else 0  # which makes the weights unsigned
        self.strips = Strips(weights, self.target.lanes, self.dot)
        self.weight_bytes = self.strips.nbytes
        rows = min(self.count, _TILE_ROWS)
        vectors = min(self.target.registers // 2 // rows, 4, self.strips.count)
        dot = _swapped(self.dot) if self.dot.input_bias else self.dot
        self.tile = matrix or Tile(self.target, dot, rows, max(vectors, 1))

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(view, None) for view in (self.source, self.scales) if view]

    def program(self) -> Program:
        threads, tiles = self.options.threads, ceil_div(self.count, self.tile.rows)
        fitting = self.target.l2_bytes // 2 // (self.weights.depth * self.dot.dtype.itemsize)
        most = 1 if self.options.small else max(min(fitting, _MOST_ROWS) // self.tile.rows, 1)
        blocks, groups = ceil_div(tiles, most), 1
        if self.padded or tiles < 8 * threads:  # there may be too few real rows to share
            groups = min(threads, ceil_div(self.channels, self.tile.panel))
        else:
            blocks = round_up(blocks, threads)
        cycles = self.strips.steps * self.dot.cost * self.tile.cycles(self.count, self.channels)
        cycles += self.count * self.strips.count * (2 + self.expression.cost / 2) + self.weight_bytes / 16
        return Program(groups * blocks, cycles, partial(self._emit, (groups, blocks)), str(self.tile))

    def _emit(self, grid: tuple[int, int], frame: Frame, item: Index) -> None:
        with self.tile.ready(frame, self.block) as tile:
            _Item(self, frame, tile, grid, item).emit()


def _as_rows(x: Tensor, count: int) -> View:
    shape = count, x.size // count
    view = View.of(x).reshape(shape)
    return view if view and view.strides[1] == 1 else reshaped(View.dense(x), shape)


def _dot_for(target: Target, weights: Weights) -> tuple[Dot, int]:
    """With the steps that it can take before its sums must be widened, or 0."""
    low, high = weights.bounds
    steps = np.iinfo(I16).max // (2 * 128 * (high - low))
    if target.short_dot and steps >= 4:
        return target.short_dot, steps
    return target.dot(I8, low >= -128 and high <= 127), 0


def _swapped(dot: Dot) -> Dot:
    """The weights are the unsigned factor, since the inputs' sums, which undo that, are the fewer."""
    return replace(dot, rule=lambda total, inputs, weights: dot.step(total, weights, inputs))


def _scaled(sums: Value, factor: Value | None) -> Value:
    return sums.convert(F32) * factor if factor else sums.convert(F32)


def _by_columns(steps: Sequence[Value]) -> list[Value]:
    """Two steps of four channels, as the eight weights of the first two channels and then those of the others."""
    first, second = (step.bitcast(I32) for step in steps)
    return [first.shuffle([lane, lane + 4, lane + 1, lane + 5], second).bitcast(I8) for lane in (0, 2)]


def _halves(a: Value, b: Value, which: int) -> Value:
    """The first or the second half of each."""
    half = range(which * a.lanes // 2, (which + 1) * a.lanes // 2)
    return a.shuffle([*half, *(a.lanes + lane for lane in half)], b)


class _Item:
    """Its share of the real rows lie side by side in scratch, each in a slot."""

    def __init__(self, stage: DynamicDense, frame: Frame, tile: Tile, grid: tuple[int, int], item: Index) -> None:
        self.stage, self.frame, self.code, self.tile = stage, frame, frame.code, tile
        self.lanes, depth = frame.target.lanes, stage.weights.depth
        group, block = unravel(item, grid)
        self.panels = share(group, grid[0], ceil_div(stage.channels, tile.panel))
        self.tiles = ceil_div(ceil_div(stage.count, tile.rows), grid[1])
        self.real = RealRows(frame, stage.padded, stage.count, stage.channels)
        tiles = (self.real.count + (tile.rows - 1)) // tile.rows
        blocks = (tiles + (self.tiles - 1)) // self.tiles if stage.padded else grid[1]  # a short call needs fewer
        self.first, self.stop = (
            (tiles * (block + end) // blocks * tile.rows).at_most(self.real.count) for end in (0, 1)
        )

        slots, self.blocks = self.tiles * tile.rows, depth // stage.block
        line = CACHE_LINE // stage.dot.dtype.itemsize
        self.stride = round_up(depth, 2 * line) + line  # an odd number of lines keeps rows in different cache sets
        self.inputs = frame.scratch(slots * self.stride, stage.dot.dtype)
        self.scale_count = depth // stage.input_block
        self.scales = frame.scratch(slots * self.scale_count, F32)
        self.corrections = frame.scratch(slots * self.blocks * bool(stage.offset), I32)
        self.row_numbers = frame.scratch(slots, I32)
        self.totals = frame.scratch(tile.rows * tile.panel, F32)
        self.reader = stage.strips.stored(frame)
        suits_matrices = self.tiles > 1 and stage.dot.dtype == I8 and stage.block % 16 == 0
        self.matrix_dot = frame.target.matrix_dot if suits_matrices else None
        is_changed = stage.offset or self.matrix_dot or not stage.strips.is_plain
        expands = is_changed and (self.tiles > 1 or isinstance(tile, MatrixTile))
        size = stage.strips.steps * tile.panel * stage.dot.group
        self.expanded = frame.scratch(size, stage.dot.dtype) if expands else None
        self.bias = frame.constant(np.pad(stage.weights.bias, (0, -stage.channels % self.lanes)))
        self.epilogue = Evaluator(frame, stage.expression, stage.domain, stage.destination)

    def emit(self) -> None:
        stage, code, tile = self.stage, self.code, self.tile
        slots = self.stop - self.first
        for slot in code.loop(0, slots):
            row = code.index(self.real[self.first + slot])
            self._stage_row(row, slot)
            (self.row_numbers + slot).store(row.convert(I32))
        with code.when(slots > 0):
            streams = self.tiles == 1 and not stage.has_cached_weights
            for panel in tile.panels(code, *self.panels, stage.channels, apart=streams):
                weights = self._weights(panel)
                for slot in code.loop(0, slots, tile.rows) if self.tiles > 1 else [0]:
                    self._multiply(slot, weights, panel)
                    for p in code.loop(0, lesser(slots - slot, tile.rows)):
                        self._finish(code.index((self.row_numbers + slot + p).load()), p, panel)

    def _stage_row(self, row: Index, slot: Index) -> None:
        stage, code, inputs = self.stage, self.code, self.inputs + slot * self.stride
        integers = (self._given if stage.scales else self._rounded)(row, self.scales + slot * self.scale_count)
        width = min(4 * self.lanes // inputs.dtype.itemsize, stage.block)
        for block in code.loop(0, self.blocks):
            sums = [code.constant(0, I32, width), code.constant(0, I32)]
            for start, count in code.spans(stage.block, width, sums):
                x = integers(block, block * stage.block + start, count)
                (inputs + block * stage.block + start).store(x.convert(inputs.dtype))
                sums[count < width] += x if count == width else x.fold(Value.__add__)
            if stage.offset:
                total = sums[0].fold(Value.__add__) + sums[1]
                (self.corrections + slot * self.blocks + block).store(total * -stage.offset)
        if rest := -stage.weights.depth % stage.dot.group:
            (inputs + stage.weights.depth).store(code.constant(0, inputs.dtype, rest))

    def _given(self, row: Index, scales: Pointer) -> Callable[[Index, Index, int], Value]:
        """Store the row's scales. The result takes a block, a column and a count to those inputs, in int32."""
        frame = self.frame
        source, given = (frame.placed(view) for view, _ in self.stage.sources())
        for start, count in self.code.overlapping_spans(self.scale_count, self.lanes):
            (scales + start).store(frame.load(given, (row, start), count))
        return lambda _, column, count: frame.load(source, (row, column), count).convert(I32)

    def _rounded(self, row: Index, scales: Pointer) -> Callable[[Index, Index, int], Value]:
        """The same from floats, as `dynamic_range.quantize_rows` defines it."""
        code, size = self.code, self.stage.input_block
        floats = self.frame.address(self.frame.placed(self.stage.source), (row, 0))
        inverses, width = self.frame.scratch(self.scale_count, F32), min(self.lanes, size)
        for block in code.loop(0, self.scale_count):
            # Magnitudes are ordered as their bits are, and a NaN is above all.
            largest = [code.constant(0, I32, width)]
            for start, count in code.spans(size, 4 * width, largest):
                for offset in range(0, count, width):
                    place = floats + block * size + start + min(offset, count - width)
                    largest[0] = largest[0].at_least(place.load(width).bitcast(I32) & 0x7FFFFFFF)
            (scales + block).store(largest[0].fold(Value.at_least).bitcast(F32))
        for start, count in code.spans(self.scale_count, self.lanes):
            scale = ((scales + start).load(count) * dynamic_range.STEP).at_least(dynamic_range.LEAST_SCALE)
            (scales + start).store(scale)
            (inverses + start).store(scale.like(1) / scale)

        def integers(block: Index, column: Index, count: int) -> Value:
            steps = (floats + column).load(count) * (inverses + self._scale_of(block)).load()
            return (steps + _ROUNDER).bitcast(I32) - int(F32.type(_ROUNDER).view(I32))

        return integers

    def _scale_of(self, block: Index) -> Index:
        return 0 if self.scale_count == 1 else block // (self.blocks // self.scale_count)

    def _weights(self, panel: Panel) -> Columns:
        """The weights as the instructions take them. If several tiles need them, they are expanded once."""
        stage, lanes, per_load = self.stage, self.lanes, self.stage.strips.steps_per_load
        stored = Columns(lambda v, step: self.reader.plus(stage.offset, panel.strip(v), step, lanes), per_load)
        if self.expanded is None:
            return replace(stored, place=lambda vector, step: self.reader.place(panel.strip(vector), step))
        size, vectors = lanes * stage.dot.group, panel.vectors
        for first, count in self.code.spans(stage.strips.steps, max(per_load, 2)):
            for vector in range(vectors):
                steps = [stored.read(vector, first + step) for step in range(count)]
                for step, weights in enumerate(_by_columns(steps) if self.matrix_dot else steps):
                    (self.expanded + ((first + step) * vectors + vector) * size).store(weights)
        return Columns.at(self.expanded, size, vectors * size, size)

    def _multiply(self, slot: Index, weights: Columns, panel: Panel) -> None:
        """One tile's `totals`. They stay in memory, which leaves the registers to the integers."""
        stage, code, lanes, rows, vectors = self.stage, self.code, self.lanes, self.tile.rows, panel.vectors
        steps = ceil_div(stage.block, stage.dot.group)
        totals = [self.totals + p * self.tile.panel + vector * lanes for p in range(rows) for vector in range(vectors)]
        for total in totals:
            total.store(code.constant(0, F32, lanes))
        turns = min(self.tiles, _PREFETCHING_TILES)
        pace = vectors * stage.strips.stride / stage.strips.steps / turns if self.tiles > 1 else 0
        turn = slot // rows % turns
        next_panel = Prefetch(self.reader.address(panel.strip(vectors)), pace).after(turn * stage.strips.steps)
        if isinstance(self.tile, MatrixTile):
            self._multiply_in_unit(self.tile, slot, weights, panel, next_panel)
            return
        for block in code.loop(0, self.blocks):
            multiply = self._block_sums_by_matrices if self.matrix_dot else self._block_sums
            sums = multiply(slot, block, weights, vectors, next_panel.after(block * steps))
            factors = [self._block_scale(panel.strip(vector), block * steps) for vector in range(vectors)]
            for p in range(rows):
                scale = self._row_scale(slot + p, block)
                for i, factor in enumerate(factors, p * vectors):
                    totals[i].store(_scaled(sums[i], factor).multiply_add(scale, totals[i].reload(lanes)))

    def _multiply_in_unit(self, tile: MatrixTile, slot: Index, weights: Columns, panel: Panel, ahead: Prefetch) -> None:
        """Sums are slow to leave the unit, so those of several blocks are stored before any is scaled."""
        stage, code, lanes, size = self.stage, self.code, self.lanes, tile.rows * tile.panel
        steps, sums = ceil_div(stage.block, stage.dot.group), self.frame.scratch(_BLOCKS_AT_ONCE * size, I32)
        for first, count in code.spans(self.blocks, _BLOCKS_AT_ONCE):
            for i, step in enumerate((first + i) * steps for i in range(count)):
                inputs = self.inputs + slot * self.stride + step * stage.dot.group
                operands = inputs, self.stride, weights.after(step), panel.vectors, stage.block, ahead.after(step)
                tile.multiply(sums + i * size, *operands, bank=i % 2)
            pairs = list(product(range(count), range(panel.vectors)))
            factors = [self._block_scale(panel.strip(vector), (first + i) * steps) for i, vector in pairs]
            for p in code.loop(0, tile.rows):
                places = [self.totals + p * tile.panel + vector * lanes for vector in range(panel.vectors)]
                totals, scales = (
                    [x.load(lanes) for x in places],
                    [self._row_scale(slot + p, first + i) for i in range(count)],
                )
                for (i, vector), factor in zip(pairs, factors, strict=True):
                    term = _scaled((sums + i * size + p * tile.panel + vector * lanes).load(lanes), factor)
                    totals[vector] = term.multiply_add(scales[i], totals[vector])
                for place, total in zip(places, totals, strict=True):
                    place.store(total)

    def _row_scale(self, slot: Index, block: Index) -> Value:
        return (self.scales + slot * self.scale_count + self._scale_of(block)).load()

    def _block_sums(self, slot: Index, block: Index, weights: Columns, vectors: int, ahead: Prefetch) -> list[Value]:
        stage, code, tile, group = self.stage, self.code, self.tile, self.stage.dot.group
        steps, zero = ceil_div(stage.block, group), code.constant(0, I32, self.lanes)
        corrections = (self.corrections + (slot + p) * self.blocks + block for p in range(tile.rows))
        starts = [each.load().broadcast(self.lanes) if stage.offset else zero for each in corrections]
        sums = [start for start in starts for _ in range(vectors)]
        for first, count in code.spans(steps, stage.short_steps or _STEPS_PER_PREFETCH, sums):
            ahead.emit(first, count)
            step = block * steps + first
            inputs = [self.inputs + (slot + p) * self.stride + step * group for p in range(tile.rows)]
            parts = [zero] * len(sums) if stage.short_steps else sums
            tile.accumulate(parts, inputs, weights.after(step), count * group)
            if stage.short_steps:
                pairs, ones = stage.target.dot(I8, weights_fit_int8=False), code.constant(1, I16, 2 * self.lanes)
                sums[:] = [pairs.step(total, part.bitcast(I16), ones) for total, part in zip(sums, parts, strict=True)]
        return sums

    def _block_sums_by_matrices(
        self, slot: Index, block: Index, weights: Columns, vectors: int, ahead: Prefetch
    ) -> list[Value]:
        """On the way, a register holds two rows of two channels."""
        assert self.matrix_dot
        steps, pairs = self.stage.block // 4, range(0, self.tile.rows, 2)
        sums = [self.code.constant(0, I32, 4)] * (self.tile.rows * vectors)
        for first in self.code.loop(0, steps, 4, sums):
            ahead.emit(first, 4)
            step = block * steps + first
            rows = [(self.inputs + (slot + p) * self.stride + step * 4).load(16) for p in range(self.tile.rows)]
            for half, vector, side, p in product((0, 1), range(vectors), (0, 1), pairs):
                inputs, i = _halves(rows[p], rows[p + 1], half), (p + side) * vectors + vector
                sums[i] = self.matrix_dot(sums[i], inputs, weights.read(vector, step + 2 * half + side))
        return [
            _halves(sums[p * vectors + vector], sums[(p + 1) * vectors + vector], half)
            for p, half, vector in product(pairs, (0, 1), range(vectors))
        ]

    def _block_scale(self, strip: Index, step: Index) -> Value | None:
        """One for the whole channel waits for the end."""
        weights = self.stage.weights
        return self.reader.scale(strip, step, self.lanes) if weights.block < weights.depth else None

    def _finish(self, row: Index, p: Index, panel: Panel) -> None:
        weights, lanes = self.stage.weights, self.lanes
        for offset in range(0, panel.count, lanes):
            width, channel = min(lanes, panel.count - offset), panel.channel(offset)
            total, bias = (self.totals + p * self.tile.panel + offset).load(width), (self.bias + channel).load(width)
            scale = (
                self.reader.scale(panel.strip(offset // lanes), 0, width) if weights.block == weights.depth else None
            )
            total = total.multiply_add(scale, bias) if scale else total + bias
            self.epilogue.finish((*unravel(row, self.stage.domain[:-1]), channel), total)
