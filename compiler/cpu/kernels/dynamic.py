"""Dense layers whose inputs are rounded to int8 as the model runs: each block is summed in integers, then scaled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression, reshaped
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import I32, Index, Pointer, lesser, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.block_products import Method
from tosakit.compiler.cpu.kernels.gemm import Panel
from tosakit.compiler.cpu.kernels.padded import RealRows
from tosakit.compiler.cpu.kernels.rounded_rows import RoundedRows, Source
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.patterns import dynamic_range

_LONGEST_BLOCK = 1 << 15  # whose sum fits an int32
_MOST_ROWS = 256  # of an item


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
        rows = _as_rows(rounded.values if floats is None else floats, self.count)
        scales = _as_rows(rounded.scale, self.count) if floats is None else None
        self.source = Source(rows, scales, rounded.values.shape[-1])
        self.block = math.gcd(self.source.block, weights.block)
        self.method = Method.fastest(options, weights, self.block, self.count)
        self.tile, self.dot = self.method.tile, self.method.tile.dot
        # Where a matrix unit serves other sizes of this layer, they all share its signed weights.
        is_unsigned = self.method.offset == 128 and weights.zero_points is None and not self.target.matrix_unit
        self.strips = Strips(weights, self.target.lanes, self.dot, is_unsigned=is_unsigned)
        self.weight_bytes = self.strips.nbytes

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(view, None) for view in (self.source.rows, self.source.scales) if view]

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
        return Program(
            groups * blocks, cycles, partial(self._emit, (groups, blocks)), f"{self.tile} by {self.dot.name}"
        )

    def _emit(self, grid: tuple[int, int], frame: Frame, item: Index) -> None:
        with self.tile.ready(frame, self.block) as tile:
            _Item(self, frame, replace(self.method, tile=tile), grid, item).emit()


def _as_rows(x: Tensor, count: int) -> View:
    shape = count, x.size // count
    view = View.of(x).reshape(shape)
    return view if view and view.strides[1] == 1 else reshaped(View.dense(x), shape)


class _Item:
    """Its share of the real rows lie side by side in scratch, each in a slot."""

    def __init__(self, stage: DynamicDense, frame: Frame, method: Method, grid: tuple[int, int], item: Index) -> None:
        self.stage, self.frame, self.code, self.method = stage, frame, frame.code, method
        self.lanes, tile = frame.target.lanes, method.tile
        group, block = unravel(item, grid)
        self.panels = share(group, grid[0], ceil_div(stage.channels, tile.panel))
        self.tiles = ceil_div(ceil_div(stage.count, tile.rows), grid[1])
        self.real = RealRows(frame, stage.padded, stage.count, stage.channels)
        tiles = (self.real.count + (tile.rows - 1)) // tile.rows
        blocks = (tiles + (self.tiles - 1)) // self.tiles if stage.padded else grid[1]  # a short call needs fewer
        self.first, self.stop = (
            (tiles * (block + end) // blocks * tile.rows).at_most(self.real.count) for end in (0, 1)
        )
        self.rows = RoundedRows(frame, stage.source, self.tiles * tile.rows, stage.block, tile.dot, method.offset)
        self.row_numbers = frame.scratch(self.tiles * tile.rows, I32)
        self.reader = stage.strips.stored(frame)
        self.bias = frame.constant(np.pad(stage.weights.bias, (0, -stage.channels % self.lanes)))
        self.epilogue = Evaluator(frame, stage.expression, stage.domain, stage.destination)

    def emit(self) -> None:
        stage, code, tile = self.stage, self.code, self.method.tile
        slots = self.stop - self.first
        for slot in code.loop(0, slots):
            row = code.index(self.real[self.first + slot])
            self.rows.fill(slot, row)
            (self.row_numbers + slot).store(row.convert(I32))
        with code.when(slots > 0):
            streams = self.tiles == 1 and not stage.has_cached_weights
            for panel in tile.panels(code, *self.panels, stage.channels, apart=streams):
                product = self.method.product(self.frame, self.method, self.rows, self.reader, panel, self.tiles)
                for slot in code.loop(0, slots, tile.rows) if self.tiles > 1 else [0]:
                    product.multiply(slot, slots)
                    for p in code.loop(0, lesser(slots - slot, tile.rows)):
                        self._finish(
                            code.index((self.row_numbers + slot + p).load()), product.totals + p * tile.panel, panel
                        )

    def _finish(self, row: Index, totals: Pointer, panel: Panel) -> None:
        weights, lanes = self.stage.weights, self.lanes
        for offset in range(0, panel.count, lanes):
            width, channel = min(lanes, panel.count - offset), panel.channel(offset)
            total, bias = (totals + offset).load(width), (self.bias + channel).load(width)
            scale = (
                self.reader.scale(panel.strip(offset // lanes), 0, width) if weights.block == weights.depth else None
            )
            total = total.multiply_add(scale, bias) if scale else total + bias
            self.epilogue.finish((*unravel(row, self.stage.domain[:-1]), channel), total)
