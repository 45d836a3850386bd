"""Any elementwise formula or copy, with reductions along the last axis: softmax and layer norm are one stage each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from tosakit.compiler.cpu.codegen.elementwise import COSTS, REDUCTIONS, combiner
from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression, Node, in_order
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.sums import SHORT_SUM, long_sum
from tosakit.compiler.cpu.codegen.value import Index, Pointer, Value, lesser, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.padded import real_end, unless_padding
from tosakit.compiler.cpu.kernels.stage import Options, Program, Stage
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Shape

_ITEM_CYCLES = 4000


class Map(Stage):
    @property
    def name(self) -> str:  # type: ignore[override]
        return "rowwise" if self.reductions else "elementwise" if self.expression.cost else "copy"

    @property
    def moves_nothing(self) -> bool:
        """Whether it copies a whole tensor to another, and each element keeps its place."""
        views, size = [*self.expression.views, self.destination], self.output.size
        is_copy = self.expression.root.name == "load"
        return is_copy and all(view.base.size == size and view.is_whole for view in views)

    @property
    def reductions(self) -> list[Node]:
        return [node for node in self.expression.nodes if node.name in REDUCTIONS]

    def fits(self, domain: Sequence[int]) -> bool:
        return self.expression.fits(domain) and self.destination.reshape(self._written(domain)) is not None

    def _written(self, domain: Sequence[int]) -> Shape:
        """A stage that ends in a reduction writes one column."""
        return tuple(domain) if self.destination.size == math.prod(domain) else (*domain[:-1], 1)

    def _cycles(self, domain: Shape) -> float:
        gathers = sum(view.strides[-1] not in (0, 1) for view, _ in self.reads)
        vectors = math.prod(domain[:-1]) * ceil_div(domain[-1], self.target.lanes)
        return vectors * (1 + len(self.reads) + self.expression.cost / 2 + gathers * self.target.lanes)

    def program(self) -> Program:
        domain = [1, 1, *self.domain]
        for axis in reversed(range(2, len(domain) - 1 - bool(self.reductions))):
            merged = [*domain[:axis], domain[axis] * domain[axis + 1], *domain[axis + 2 :]]
            domain = merged if self.fits(merged) else domain
        cycles, outer = self._cycles(tuple(domain)), math.prod(domain[:-2])
        blocks = ceil_div(ceil_div(int(cycles), _ITEM_CYCLES), outer)
        splits_row = domain[-2] == 1 and not self.reductions
        blocks = min(blocks, ceil_div(domain[-1], 256) if splits_row else domain[-2])
        grid = (*domain[:-2], 1, blocks) if splits_row else (*domain[:-2], blocks, 1)
        return Program(outer * blocks, cycles, partial(self._emit, tuple(domain), grid))

    def row_program(self) -> Program | None:
        if not self.is_image or self._written(self.domain) != self.domain:
            return None
        flat = (*self.domain[:2], 1, self.domain[2] * self.domain[3])
        domain = flat if self.fits(flat) and not self.reductions else self.domain
        return Program(domain[1], self._cycles(domain), partial(self._emit, domain, (*domain[:2], 1, 1)))

    def _emit(self, domain: Shape, grid: Shape, frame: Frame, item: Index) -> None:
        *outer, row_block, _ = position = unravel(item, grid)
        first, most = share(row_block, grid[-2], domain[-2])[0], ceil_div(domain[-2], grid[-2])
        with unless_padding(frame, self.padded if most > 1 else (), domain, [*outer, first], most * domain[-1]):
            self._emit_rows(domain, grid, frame, position)

    def _emit_rows(self, domain: Shape, grid: Shape, frame: Frame, position: Sequence[Index]) -> None:
        code = frame.code
        *outer, row_block, column_block = position
        written = self._written(domain)
        evaluator = Evaluator(frame, self.expression, domain, self.destination, written)
        columns = ceil_div(written[-1], grid[-1])
        first = lesser(column_block * columns, written[-1] - columns)
        narrowest = min(node.dtype.itemsize for node in self.expression.nodes)
        is_gather = any(view.strides[-1] not in (0, 1) for view, _ in self.reads)
        vectors = 1 if frame.target.is_microcontroller else 2  # which has too few registers for more
        width = frame.target.lanes * (
            1 if is_gather or narrowest >= 4 else vectors if self.expression.cost else 4 // narrowest
        )
        if columns < width:
            width = 1 << (columns.bit_length() - 1) if columns >= 4 else columns
        first_row, stop = share(row_block, grid[-2], domain[-2])
        if domain[-2] > grid[-2] and isinstance(end := real_end(frame, self.padded, domain, outer), Value):
            stop = lesser(stop, end)
        for row in code.loop(first_row, stop):
            count = domain[-1] if self.reductions else columns
            with unless_padding(frame, self.padded, domain, [*outer, row, first], count):
                row_values = _RowValues(frame, evaluator, [*outer, row], domain[-1])
                for reduction in self.reductions:
                    row_values.reduce(reduction)
                for column, lanes in code.overlapping_spans(columns, width):
                    evaluator.store([*outer, row, first + column], lanes, row_values.known(column, lanes))


def copy_of(source: Tensor, destination: View, options: Options, ops: Sequence[Op] = ()) -> Map:
    stage = Map(ops, destination.base, Expression([], source, source.shape or (1,)), options)
    stage.destination = destination
    return stage


class _RowValues:
    """What is known of one row: its reductions, and the costly values that were computed on the way to them."""

    def __init__(self, frame: Frame, evaluator: Evaluator, row: list[Index], columns: int) -> None:
        self._frame, self._evaluator, self._row, self._columns = frame, evaluator, row, columns
        self._reduced: dict[Node, Value] = {}
        self._kept: dict[Node, Pointer] = {}

    def known(self, column: Index, lanes: int) -> dict[Node, Value]:
        return self._reduced | {node: (kept + column).load(lanes) for node, kept in self._kept.items()}

    def reduce(self, node: Node) -> None:
        code, operand = self._frame.code, node.inputs[0]
        combine = combiner(node.name, node.attrs)
        keeps = operand not in self._kept and self._is_costly(operand)
        kept = self._frame.scratch(self._columns * keeps, operand.dtype)

        def values(column: Index, lanes: int) -> Value:
            known = self.known(column, lanes)
            value = self._evaluator.evaluate(operand, [*self._row, column], lanes, known).broadcast(lanes)
            if keeps:
                (kept + column).store(value)
            return value

        width = min(self._frame.target.lanes * (1 if keeps else 2), self._columns)
        whole = self._columns - self._columns % width
        if node.name == "tosa.reduce_sum" and node.dtype.kind == "f" and whole > SHORT_SUM * width:
            zeros = [code.constant(0, node.dtype, width)]
            totals = long_sum(code, whole // width, zeros, lambda totals, i: [totals[0] + values(i * width, width)])
        else:
            totals = [values(0, width)]
            for column in code.loop(width, whole, width, totals):
                totals[0] = combine(totals[0], values(column, width))
        total = totals[0].fold(combine)
        if whole < self._columns:
            total = combine(total, values(whole, self._columns - whole).fold(combine))
        self._reduced[node] = total
        if keeps:
            self._kept[operand] = kept

    def _is_costly(self, node: Node) -> bool:
        return any(each.name in COSTS for each in in_order(node, {*self._reduced, *self._kept}))
