"""Batched float products of two computed matrices. Either may be transposed or sliced: both are read in place."""

from __future__ import annotations

from collections.abc import Sequence

from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import F32, Index, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Columns, ranked_tiles
from tosakit.compiler.cpu.kernels.padded import real_end
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor


class Matmul(Stage):
    """An item gathers one panel of the right matrix into cache, and takes every row of the left through it."""

    name = "matmul"

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options) -> None:
        super().__init__(ops, result, expression, options)
        self.left, self.right = (View.of(operand) for operand in ops[0].operands[:2])
        self.tile = ranked_tiles(self.target, self.target.dot(F32), *self.domain[1:])[0]
        self.panels = ceil_div(self.domain[2], self.tile.panel)

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.left, None), (self.right, None)]

    def program(self) -> Program:
        batch, rows, columns = self.domain
        cycles = batch * self.left.shape[2] * (self.tile.cycles(rows, columns) + columns / 2)
        return Program(batch * self.panels, cycles, self._emit)

    def _emit(self, frame: Frame, item: Index) -> None:
        code, tile, lanes = frame.code, self.tile, frame.target.lanes
        (batches, rows, columns), depth = self.domain, self.left.shape[2]
        left, right = frame.placed(self.left), frame.placed(self.right)
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        is_packed = rows > tile.rows and not self.options.small
        packed, spilled = frame.scratch(depth * tile.panel * is_packed, F32), frame.scratch(tile.rows * tile.panel, F32)
        batch, number = unravel(item, (batches, self.panels))
        for panel in tile.panels(code, number, number + 1, columns):
            first, count, vectors = panel.channel(), panel.count, panel.vectors
            factors = Columns.of(frame, right, (batch, 0, first), count)
            if is_packed:
                for step in code.loop(0, depth):
                    for vector in range(vectors):
                        (packed + (step * vectors + vector) * lanes).store(factors.read(vector, step))
                factors = Columns.at(packed, lanes, vectors * lanes, lanes)
            real = real_end(frame, self.padded, self.domain, (batch,))
            for _, row in tile.starts(code, 0, (real + (tile.rows - 1)) // tile.rows, rows):
                totals = [code.constant(0, F32, lanes)] * (tile.rows * vectors)
                inputs = [frame.address(left, (batch, row + p, 0)) for p in range(tile.rows)]
                tile.accumulate(totals, inputs, factors, depth, left.strides[2], is_long=depth > LONG_SUM)
                for i, total in enumerate(totals):
                    (spilled + i * lanes).store(total)
                # In a deeper loop than the product's, LLVM would give the epilogue's constants the totals' registers.
                for p in code.loop(0, tile.rows):
                    for offset in range(0, count, 2 * lanes):
                        total = (spilled + p * (vectors * lanes) + offset).load(min(2 * lanes, count - offset))
                        epilogue.finish((batch, row + p, first + offset), total)
