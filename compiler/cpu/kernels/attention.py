"""`softmax(scores(queries @ keys)) @ values` in one kernel, which stops at the last key that a mask leaves visible.

So a decoder reads only the filled part of its cache, and a causal prompt does half the work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tosakit.compiler.cpu.codegen import functions
from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression, Node, in_order, reshaped
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.squares import lane_sums, transposed
from tosakit.compiler.cpu.codegen.value import F32, Index, Pointer, Value, lesser, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import Columns, Tile, ranked_tiles, widened
from tosakit.compiler.cpu.kernels.padded import unless_padding
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Shape

LEAST_KEYS = 16
_HIDDEN = -1e30  # so far below any real score that its weight is exactly zero
_KEYS_AT_ONCE = 8  # as many sums as keep the multipliers busy
_KEYS_PER_SUM = 128  # whose values stay in cache for all the tiles
_SCANNED_BYTES = 32  # of a mask, at once


@dataclass(frozen=True)
class Operands:
    """`scores` takes the first product to the softmax's input. The keys are `[heads, depth, keys]`.

    They and the values may be float16. `row_order` sorts the leading axes of the scores as the heads and the rows of
    the queries count them.
    """

    queries: View
    keys: View
    values: View
    scores: Expression
    row_order: Shape
    transposes_result: bool


class _Keys(NamedTuple):
    start: Pointer
    stride: int
    depth_stride: int


class Attention(Stage):
    """An item is one head, and up to three vectors of its queries."""

    name = "attention"

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options, operands: Operands):
        super().__init__(ops, result, expression, options)
        self.queries, self.values = _uncopied(operands.queries), _uncopied(operands.values)
        self.keys = _swapped(_uncopied(_swapped(operands.keys)))
        self.scores, self.operands = operands.scores, operands
        self.count, self.channels = self.queries.shape[-2], self.values.shape[-1]
        self.depth, self.length = self.keys.shape[-2:]
        lanes, sizes = self.target.lanes, range(1, 4 if self.target.registers >= 16 else 3)
        fitting = [size for size in sizes if size == 1 or size * lanes <= self.count]
        self.vectors = min(fitting, key=lambda size: ceil_div(self.count, size * lanes) * (size + 0.3))
        # A few queries, such as a decoder's, would leave most lanes idle.
        self.runs_along_depth = 2 * self.count <= lanes and self.keys.strides[-2] == 1 and self.depth % lanes == 0
        self.rows = min(self.count, self.vectors * self.target.lanes)
        self.grid = self.domain[0], ceil_div(self.count, self.rows)
        self.step = max(self.target.lanes, _KEYS_AT_ONCE)
        self.row_size = round_up(self.length, 2 * CACHE_LINE // 4) + CACHE_LINE // 4
        self.dot = self.target.dot(F32)
        self.tile = ranked_tiles(self.target, self.dot, self.rows, self.channels)[0]

    def sources(self) -> list[tuple[View, Rows | None]]:
        masks = [reshaped(view, self.scores.shape) for view in self.scores.views]
        return [(view, None) for view in (self.queries, self.keys, self.values, *masks)]

    def program(self) -> Program:
        softmax = self.rows * (15 + self.scores.cost / 2) / self.target.lanes
        vectors = self.rows / self.target.lanes if self.runs_along_depth else self.vectors
        per_key = 0.6 * self.depth * vectors + softmax + self.tile.cycles(self.rows, self.channels)
        items = self.grid[0] * self.grid[1]
        return Program(items, items * self.length * per_key, self._emit)

    def _emit(self, frame: Frame, item: Index) -> None:
        head, block = unravel(item, self.grid)
        first = lesser(block * self.rows, self.count - self.rows)
        with self._unless_padding(frame, head, first, self.rows):
            self._attend(frame, head, first)

    def _unless_padding(self, frame: Frame, head: Index, first: Index, rows: int) -> AbstractContextManager[None]:
        padded = () if self.operands.transposes_result else self.padded
        return unless_padding(frame, padded, self.domain, (head, first), rows * self.channels)

    def _attend(self, frame: Frame, head: Index, first: Index) -> None:
        code, rows = frame.code, self.rows
        scores = Evaluator(frame, self.scores, self.scores.shape, None)
        products, weights = frame.scratch(rows * self.row_size, F32), frame.scratch(rows * self.row_size, F32)
        factors = frame.scratch(rows, F32)

        def real_rows() -> Iterator[tuple[Index, list[Index]]]:
            """Each with its place among the scores."""
            order = self.operands.row_order
            for row in code.loop(0, rows):
                with self._unless_padding(frame, head, first + row, 1):
                    position = unravel(head * self.count + first + row, [self.scores.shape[axis] for axis in order])
                    yield row, [position[order.index(axis)] for axis in range(len(order))]

        extent = self.padded_terms.real_rows(frame) if self.padded_terms else self._extent(frame, scores, real_rows())
        self._multiply_by_keys(frame, head, first, extent, products)
        for row, place in real_rows():
            start = row * self.row_size
            total = self._exponentials(frame, scores, place, extent, products + start, weights + start)
            (factors + row).store(total.like(1) / total)
        self._multiply_by_values(frame, head, first, extent, weights, factors)

    def _extent(self, frame: Frame, scores: Evaluator, rows: Iterator[tuple[Index, list[Index]]]) -> Index:
        """How many keys matter to these rows: whole steps, or all. A row that sees none weighs them all."""
        code, mask = frame.code, _mask_of(self.scores)
        if mask is None:
            return self.length
        node, is_visible = mask
        widest = max(_SCANNED_BYTES // max(each.dtype.itemsize for each in in_order(node)), self.step)

        def at(which: Node, position: list[Index], column: Index, width: int) -> Value:
            known = {self.scores.seed: code.constant(0, F32, width)}
            return scores.evaluate(which, [*position, column], width, known).broadcast(width)

        furthest = code.variable(code.index(0))
        for _, position in rows:
            end = code.variable(code.index(self.length))
            for width in dict.fromkeys([min(widest, self.length), self.step]):
                for column, stop_if in _backwards(end, width):
                    stop_if(is_visible(at(node, position, column, width)))
            last = end.load()
            # An earlier mask may hide all that the last one leaves.
            for column, stop_if in _backwards(end, self.step):
                stop_if(at(self.scores.root, position, column, self.step) > _HIDDEN)
            furthest.store(furthest.load().at_least((end.load() > 0).select(last, self.length)))
        return ((furthest.load() + (self.step - 1)) // self.step * self.step).at_most(self.length)

    def _multiply_by_keys(self, frame: Frame, head: Index, first: Index, extent: Index, products: Pointer) -> None:
        code, keys, values = frame.code, frame.placed(self.keys), frame.placed(self.values)
        queries = (self._query_rows if self.runs_along_depth else self._query_panel)(frame, head, first)
        for start in code.loop(0, extent, self.step):
            key = lesser(start, self.length - self.step) if self.length % self.step else start
            if self.grid[1] == 1 or frame.is_far(keys):  # a cache comes from memory
                self._prefetch(frame, _swapped(keys), head, key + 2 * self.step)
                self._prefetch(frame, values, head, key)
            multiply = self._along_depth if self.runs_along_depth else self._along_queries
            multiply(frame, queries, self._float_keys(frame, keys, head, key), products + key)

    def _float_keys(self, frame: Frame, keys: View, head: Index, key: Index) -> _Keys:
        """A step of them, in place unless they are float16."""
        if keys.dtype == F32 or (self.runs_along_depth and self.rows == 1):
            return _Keys(frame.address(keys, _of_head(keys, head, 0, key)), keys.strides[-1], keys.strides[-2])
        copy, by_key = frame.scratch(self.step * self.depth, F32), _swapped(keys)
        for i in frame.code.loop(0, self.step):
            for column, count in frame.code.overlapping_spans(self.depth, 4 * frame.target.lanes):
                halves = frame.load(by_key, _of_head(by_key, head, key + i, column), count).broadcast(count)
                (copy + i * self.depth + column).store(halves.convert(F32))
        return _Keys(copy, self.depth, 1)

    def _along_queries(self, frame: Frame, panel: Pointer, keys: _Keys, products: Pointer) -> None:
        """With the lanes along the queries, keys of any layout are read in place."""
        code, lanes = frame.code, frame.target.lanes
        tile = Tile(frame.target, self.dot, self.step // min(self.vectors, 2), self.vectors)
        columns, by_key = Columns.at(panel, lanes, tile.panel, lanes), frame.scratch(self.step * tile.panel, F32)
        for first_key in code.loop(0, self.step, tile.rows):
            totals = [code.constant(0, F32, lanes)] * (tile.rows * tile.vectors)
            inputs = [keys.start + (first_key + i) * keys.stride for i in range(tile.rows)]
            tile.accumulate(totals, inputs, columns, self.depth, keys.depth_stride)
            for i, total in enumerate(totals):
                (by_key + first_key * tile.panel + i * lanes).store(total)
        for row in code.loop(0, self.rows, lanes):
            for offset in range(0, self.step, lanes):
                square = [(by_key + (offset + i) * tile.panel + row).load(lanes) for i in range(lanes)]
                for i, vector in enumerate(transposed(square)[: self.rows]):
                    (products + (row + i) * self.row_size + offset).store(vector)

    def _along_depth(self, frame: Frame, queries: Pointer, keys: _Keys, products: Pointer) -> None:
        code, lanes = frame.code, frame.target.lanes
        for row in code.loop(0, self.rows):
            totals = [code.constant(0, F32, lanes)] * self.step
            for column in code.loop(0, self.depth, lanes, totals):
                query = (queries + row * self.depth + column).load(lanes)
                for i, total in enumerate(totals):
                    totals[i] = (
                        (keys.start + i * keys.stride + column).load(lanes).convert(F32).multiply_add(query, total)
                    )
            for offset in range(0, self.step, lanes):
                (products + row * self.row_size + offset).store(lane_sums(totals[offset : offset + lanes]))

    def _query_rows(self, frame: Frame, head: Index, first: Index) -> Pointer:
        """`[rows, depth]`."""
        lanes, queries, rows = (
            frame.target.lanes,
            frame.placed(self.queries),
            frame.scratch(self.rows * self.depth, F32),
        )
        for row in frame.code.loop(0, self.rows):
            for column in frame.code.loop(0, self.depth, lanes):
                query = frame.load(queries, _of_head(queries, head, first + row, column), lanes)
                (rows + row * self.depth + column).store(query.broadcast(lanes))
        return rows

    def _query_panel(self, frame: Frame, head: Index, first: Index) -> Pointer:
        """`[depth, vectors]`. Lanes beyond the last row repeat it."""
        code, lanes, queries = frame.code, frame.target.lanes, frame.placed(self.queries)
        panel, present = frame.scratch(self.depth * self.vectors * lanes, F32), min(self.rows, lanes)
        for row in code.loop(0, self.rows, lanes):
            for step, count in code.overlapping_spans(self.depth, lanes):
                rows = [
                    widened(frame.load(queries, _of_head(queries, head, first + row + i, step), count), lanes)
                    for i in range(present)
                ]
                for offset, column in enumerate(transposed(rows + rows[-1:] * (lanes - present))[:count]):
                    (panel + (step + offset) * (self.vectors * lanes) + row).store(column)
        return panel

    def _prefetch(self, frame: Frame, view: View, head: Index, key: Index) -> None:
        if view.strides[-1] == 1:
            for row in frame.code.loop(0, self.step):
                for offset in range(0, view.shape[-1], CACHE_LINE // view.dtype.itemsize):
                    frame.address(view, _of_head(view, head, key + row, offset)).prefetch()

    def _exponentials(
        self, frame: Frame, scores: Evaluator, place: list[Index], extent: Index, products: Pointer, weights: Pointer
    ) -> Value:
        """Of one row's scores, less their greatest. Returns their sum."""
        code, lanes = frame.code, frame.target.lanes
        greatest, total = [code.constant(-np.inf, F32, lanes)], [code.constant(0, F32, lanes)]
        if self.length % lanes:
            (weights + self.length).store(greatest[0])
        for start in code.loop(0, extent, lanes, greatest):
            column = lesser(start, self.length - lanes) if self.length % lanes else start
            known = {self.scores.seed: (products + column).load(lanes)}
            score = scores.evaluate(self.scores.root, [*place, column], lanes, known)
            (weights + column).store(score)
            greatest[0] = greatest[0].at_least(score)
        peak = greatest[0].fold(Value.at_least)
        for column in code.loop(0, extent, lanes, total):
            weight = functions.exp_of_negative((weights + column).load(lanes) - peak)
            (weights + column).store(weight)
            total[0] += weight
        return total[0].fold(Value.__add__)

    def _multiply_by_values(
        self, frame: Frame, head: Index, first: Index, extent: Index, weights: Pointer, factors: Pointer
    ) -> None:
        code, tile, lanes, channels = frame.code, self.tile, frame.target.lanes, self.channels
        values, size = frame.placed(self.values), round_up(channels, lanes)
        tiles, panels = ceil_div(self.rows, tile.rows), ceil_div(channels, tile.panel)
        sums = frame.scratch(tiles * tile.rows * size, F32)
        for place in code.loop(0, tiles * tile.rows * size, lanes):
            (sums + place).store(code.constant(0, F32, lanes))

        def real_tiles() -> Iterator[tuple[Index, Index]]:
            for number, row in tile.starts(code, 0, tiles, self.rows):
                with self._unless_padding(frame, head, first + row, tile.rows):
                    yield number, row

        for block in code.loop(0, extent, _KEYS_PER_SUM):
            for panel in tile.panels(code, 0, panels, channels):
                channel, count, vectors = panel.channel(), panel.count, panel.vectors
                for number, row in real_tiles():
                    totals = [code.constant(0, F32, lanes)] * (tile.rows * vectors)
                    for key in code.loop(block, lesser(block + _KEYS_PER_SUM, extent), carrying=totals):
                        inputs = [weights + (row + p) * self.row_size + key for p in range(tile.rows)]
                        tile.accumulate(
                            totals, inputs, Columns.of(frame, values, _of_head(values, head, key, channel), count), 1
                        )
                    for i, total in enumerate(totals):
                        so_far = sums + (number * tile.rows + i // vectors) * size + channel + i % vectors * lanes
                        so_far.store(so_far.load(lanes) + total)
        epilogue, transposes = (
            Evaluator(frame, self.expression, self.domain, self.destination),
            self.operands.transposes_result,
        )
        for number, row in real_tiles():
            for p in code.loop(0, tile.rows):
                factor = (factors + row + p).load()
                for channel, width in code.spans(channels, 1 if transposes else lanes):
                    total = (sums + (number * tile.rows + p) * size + channel).load(width) * factor
                    position = (first + row + p, channel)
                    epilogue.finish((head, *(position[::-1] if transposes else position)), total)


def _swapped(view: View) -> View:
    return view.transpose((*range(len(view.shape) - 2), -1, -2))


def _uncopied(view: View) -> View:
    """A batch's heads seldom make one strided axis, which would take a copy. Several axes of heads will do."""
    for orient in (replace, _swapped):
        source = orient(View.of(view.base)) if view.base.rank > 3 and orient(view).is_whole else view
        if len(source.shape) > 3 and source.shape[-2:] == view.shape[1:] and source.strides[-1] == 1:
            return source
    return view


def _of_head(view: View, head: Index, *position: Index) -> list[Index]:
    return [*unravel(head, view.shape[:-2]), *position]


def _backwards(end: Pointer, width: int) -> Iterator[tuple[Index, Callable[[Value], None]]]:
    """A loop that moves `end` down to 0 by spans. Its body gets a span's start, and what stops it if a lane is true."""
    with end.code.repeat() as leave_unless:
        leave_unless(end.load() > 0)
        start = (end.load() - width).at_least(0)
        yield start, lambda found: leave_unless(found.any() ^ 1)
        end.store(start)


def _mask_of(scores: Expression) -> tuple[Node, Callable[[Value], Value]] | None:
    """The operand that hides keys in the last step of `scores`, and what tells from it where it does not."""

    def is_known(node: Node) -> bool:
        return scores.seed not in in_order(node)

    def hides(node: Node) -> bool:
        return node.name == "number" and bool(node.attrs["number"] <= _HIDDEN)

    root = scores.root
    if root.name == "tosa.select" and is_known(root.inputs[0]):
        condition, if_true, if_false = root.inputs
        if hides(if_false):
            return condition, lambda is_visible: is_visible
        if hides(if_true):
            return condition, lambda is_hidden: is_hidden ^ 1
    if root.name == "tosa.add" and (mask := next(filter(is_known, root.inputs), None)):
        return mask, lambda addend: addend.compare("ugt", _HIDDEN)
    return None
