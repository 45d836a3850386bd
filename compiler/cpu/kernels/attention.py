"""`softmax(scores(queries @ keys)) @ values` in one kernel, which stops at the last key that a mask leaves visible.

So a decoder reads only the filled part of its cache, and a causal prompt does half the work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen import functions
from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression, Node, in_order, reshaped
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import BOOL, F32, I32, Index, Pointer, Value, lesser, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import Columns, Tile, ranked_tiles, widened
from tosakit.compiler.cpu.kernels.padded import PaddedAxis, unless_padding
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Shape

LEAST_KEYS = 16
_HIDDEN = -1e30  # so far below any real score that its weight is exactly zero
_KEYS_AT_ONCE = 8  # as many sums as keep the multipliers busy
_KEYS_PER_SUM = 512


@dataclass(frozen=True)
class Operands:
    """`scores` takes the first product to the softmax's input. The keys are `[heads, depth, keys]`.

    `row_order` sorts the leading axes of the scores as the heads and the rows of the queries count them.
    """

    queries: View
    keys: View
    values: View
    scores: Expression
    row_order: Shape
    transposes_result: bool


class Attention(Stage):
    """An item is one head, and one or two vectors of its queries."""

    name = "attention"
    padded_keys: PaddedAxis | None = None  # whose padded rows are left out

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options, operands: Operands):
        super().__init__(ops, result, expression, options)
        self.queries, self.keys, self.values = operands.queries, operands.keys, operands.values
        self.scores, self.operands = operands.scores, operands
        self.count, self.channels = self.queries.shape[1], self.values.shape[2]
        self.depth, self.length = self.keys.shape[1:]
        self.vectors = 2 if self.count >= 2 * self.target.lanes else 1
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
        per_key = 0.6 * self.depth * self.vectors + softmax + self.tile.cycles(self.rows, self.channels)
        items = self.grid[0] * self.grid[1]
        return Program(items, items * self.length * per_key, self._emit)

    def _emit(self, frame: Frame, item: Index) -> None:
        head, block = unravel(item, self.grid)
        first = lesser(block * self.rows, self.count - self.rows)
        padded = () if self.operands.transposes_result else self.padded
        with unless_padding(frame, padded, self.domain, (head, first), self.rows * self.channels):
            self._attend(frame, head, first)

    def _attend(self, frame: Frame, head: Index, first: Index) -> None:
        code, rows = frame.code, self.rows
        scores = Evaluator(frame, self.scores, self.scores.shape, None)
        products, weights = frame.scratch(rows * self.row_size, F32), frame.scratch(rows * self.row_size, F32)
        factors = frame.scratch(rows, F32)

        def place(row: Index) -> list[Index]:
            order = self.operands.row_order
            position = unravel(head * self.count + first + row, [self.scores.shape[axis] for axis in order])
            return [position[order.index(axis)] for axis in range(len(order))]

        extent = self._extent(frame, scores, place)
        if self.padded_keys:
            extent = self.padded_keys.real_rows(frame).at_most(extent)
        self._multiply_by_keys(frame, head, first, extent, products)
        for row in code.loop(0, rows):
            start = row * self.row_size
            total = self._exponentials(frame, scores, place(row), extent, products + start, weights + start)
            (factors + row).store(total.like(1) / total)
        self._multiply_by_values(frame, head, first, extent, weights, factors)

    def _extent(self, frame: Frame, scores: Evaluator, place: Callable[[Index], list[Index]]) -> Index:
        """How many keys matter to these rows: whole steps, or all. A row that sees none weighs them all."""
        code, mask = frame.code, _mask_of(self.scores)
        if mask is None:
            return self.length
        node, is_visible = mask
        furthest, width = [code.index(0)], self.step
        for row in code.loop(0, self.rows, carrying=furthest):
            position, found = place(row), [code.index(self.length), code.constant(False, BOOL)]
            for start in code.loop(0, self.length, width, found):
                column = lesser(start, self.length - width) if self.length % width else start
                known = {self.scores.seed: code.constant(0, F32, width)}
                visible = is_visible(scores.evaluate(node, [*position, column], width, known).broadcast(width))
                found[0] = visible.any().select(code.index(start + width), found[0])
                # An earlier mask may hide all that the last one leaves.
                found[1] |= (scores.evaluate(self.scores.root, [*position, column], width, known) > _HIDDEN).any()
            furthest[0] = furthest[0].at_least(found[1].select(found[0], self.length))
        return furthest[0].at_most(self.length)

    def _multiply_by_keys(self, frame: Frame, head: Index, first: Index, extent: Index, products: Pointer) -> None:
        """The lanes run along the queries, so that keys of any layout are read in place."""
        code, lanes = frame.code, frame.target.lanes
        keys, values, panel = frame.placed(self.keys), frame.placed(self.values), self._query_panel(frame, head, first)
        tile = Tile(frame.target, self.dot, self.step // self.vectors, self.vectors)
        columns, by_key = Columns.at(panel, lanes, tile.panel, lanes), frame.scratch(self.step * tile.panel, F32)
        for start in code.loop(0, extent, self.step):
            key = lesser(start, self.length - self.step) if self.length % self.step else start
            if self.grid[1] == 1:  # a cache comes from memory
                self._prefetch(frame, keys.transpose((0, 2, 1)), head, key + 2 * self.step)
                self._prefetch(frame, values, head, key)
            for first_key in code.loop(0, self.step, tile.rows):
                totals = [code.constant(0, F32, lanes)] * (tile.rows * tile.vectors)
                inputs = [frame.address(keys, (head, 0, key + first_key + i)) for i in range(tile.rows)]
                tile.accumulate(totals, inputs, columns, self.depth, keys.strides[1])
                for i, total in enumerate(totals):
                    (by_key + first_key * tile.panel + i * lanes).store(total)
            for row in code.loop(0, self.rows, lanes):
                for offset in range(0, self.step, lanes):
                    square = [(by_key + (offset + i) * tile.panel + row).load(lanes) for i in range(lanes)]
                    for i, vector in enumerate(_transposed(square)[: self.rows]):
                        (products + (row + i) * self.row_size + key + offset).store(vector)

    def _query_panel(self, frame: Frame, head: Index, first: Index) -> Pointer:
        """`[depth, vectors]`. Lanes beyond the last row repeat it."""
        code, lanes, queries = frame.code, frame.target.lanes, frame.placed(self.queries)
        panel, present = frame.scratch(self.depth * self.vectors * lanes, F32), min(self.rows, lanes)
        for row in code.loop(0, self.rows, lanes):
            for step, count in code.overlapping_spans(self.depth, lanes):
                rows = [
                    widened(frame.load(queries, (head, first + row + i, step), count), lanes) for i in range(present)
                ]
                for offset, column in enumerate(_transposed(rows + rows[-1:] * (lanes - present))[:count]):
                    (panel + (step + offset) * (self.vectors * lanes) + row).store(column)
        return panel

    def _prefetch(self, frame: Frame, view: View, head: Index, key: Index) -> None:
        if view.strides[2] == 1:
            for row in frame.code.loop(0, self.step):
                for offset in range(0, view.shape[2], CACHE_LINE // 4):
                    frame.address(view, (head, key + row, offset)).prefetch()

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
            if self.padded_keys:
                score = self._are_real(frame, self.padded_keys, column).select(score, -np.inf)
            (weights + column).store(score)
            greatest[0] = greatest[0].at_least(score)
        peak = greatest[0].fold(Value.at_least)
        for column in code.loop(0, extent, lanes, total):
            weight = functions.exp((weights + column).load(lanes) - peak)
            (weights + column).store(weight)
            total[0] += weight
        return total[0].fold(Value.__add__)

    def _are_real(self, frame: Frame, keys: PaddedAxis, first: Index) -> Value:
        lanes = frame.target.lanes
        return frame.constant(np.arange(lanes, dtype=I32)).load(lanes) < (keys.real_rows(frame) - first).convert(I32)

    def _multiply_by_values(
        self, frame: Frame, head: Index, first: Index, extent: Index, weights: Pointer, factors: Pointer
    ) -> None:
        code, tile, lanes, channels = frame.code, self.tile, frame.target.lanes, self.channels
        values, sums = frame.placed(self.values), frame.scratch(tile.rows * tile.panel, F32)
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        transposes = self.operands.transposes_result
        for panel, count in tile.panels(code, 0, ceil_div(channels, tile.panel), channels):
            channel, vectors = panel * tile.panel, ceil_div(count, lanes)
            for _, row in tile.starts(code, 0, ceil_div(self.rows, tile.rows), self.rows):
                totals = [code.constant(0, F32, lanes)] * (tile.rows * vectors)
                for block in code.loop(0, extent, _KEYS_PER_SUM, totals):
                    parts, stop = [total.like(0) for total in totals], lesser(block + _KEYS_PER_SUM, extent)
                    for key in code.loop(block, stop, carrying=parts):
                        inputs = [weights + (row + p) * self.row_size + key for p in range(tile.rows)]
                        tile.accumulate(parts, inputs, Columns.of(frame, values, (head, key, channel), count), 1)
                    totals[:] = [total + part for total, part in zip(totals, parts, strict=True)]
                for i, total in enumerate(totals):
                    (sums + i * lanes).store(total)
                for p in code.loop(0, tile.rows):
                    factor = (factors + row + p).load()
                    for offset, width in code.spans(count, 1 if transposes else lanes):
                        total = (sums + p * (vectors * lanes) + offset).load(width) * factor
                        place = (first + row + p, channel + offset)
                        epilogue.finish((head, *(place[::-1] if transposes else place)), total)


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


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Of a square matrix. Each round trades one bit of the lane's number for the same bit of the vector's."""
    lanes, rows = len(vectors), list(vectors)
    for bit in (1 << place for place in range(lanes.bit_length() - 1)):
        for i in (i for i in range(lanes) if not i & bit):
            low, high = rows[i], rows[i + bit]
            rows[i] = low.shuffle([lanes + lane - bit if lane & bit else lane for lane in range(lanes)], high)
            rows[i + bit] = low.shuffle([lanes + lane if lane & bit else lane + bit for lane in range(lanes)], high)
    return rows
