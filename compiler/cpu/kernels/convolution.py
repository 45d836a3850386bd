"""Convolutions and dense layers as an implicit matrix product: no im2col buffer and no padded tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tosakit.compiler.cpu.codegen.expression import Expression, reshaped
from tosakit.compiler.cpu.codegen.frame import ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import F32, I8
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import Tile, ranked_tiles
from tosakit.compiler.cpu.kernels.geometry import Axis, window_axes
from tosakit.compiler.cpu.kernels.nest import Nest
from tosakit.compiler.cpu.kernels.panels import Expansion
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.cpu.kernels.winograd import winograd_programs
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.graph import made_by

_CANDIDATE_TILES = 4
_FEW_PIXELS = 4  # with so few, fetching the weights takes longer than multiplying by them


class Convolution(Stage):
    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options, weights: Weights):
        super().__init__(ops, result, expression, options)
        op, self.weights = ops[0], weights
        integers = _integers_behind(op, weights)
        self.source = View.channels_last(op.operands[0] if integers is None else integers)
        if op.name == "tosa.matmul":
            self.source, self.domain = reshaped(self.source, (1, *self.source.shape)), (1, *self.domain)
            self.y, self.x = Axis(1, 1), Axis(self.domain[2], self.domain[2])
        else:
            self.y, self.x = window_axes(op, weights.shape[1:3])
        self.scales_sums = integers is not None
        self.dot = self.target.dot(self.source.dtype, weights.fit_int8)
        strips = Strips(weights, self.target.lanes, self.dot)
        self.expansion = self._expansion(strips)
        if self.expansion == Expansion.IN_REGISTERS and not strips.is_plain:
            held = (weights.bits == 4) + (weights.zero_points is not None)
            self.dot = replace(self.dot, registers_per_vector=held, spare_registers=1 + bool(weights.weight_zp))
        self.weight_bytes = (strips.expanded if self.expansion == Expansion.ON_LOADING else strips).nbytes
        # TOSA's `local_bound` asks for the error of a plain dot product.
        self.may_transform = options.winograd and not options.small and not op.attrs.get("local_bound")
        self.name = f"conv{self.y.taps}x{self.x.taps}"

    def _expansion(self, strips: Strips) -> Expansion:
        if strips.is_plain or self.options.small or math.prod(self.domain[:3]) <= _FEW_PIXELS:
            return Expansion.IN_REGISTERS
        is_large = strips.expanded.nbytes > self.target.l2_bytes // 2
        return Expansion.BY_PANELS if is_large or self.scales_sums else Expansion.ON_LOADING

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.source, self.y.reach)]

    def row_program(self) -> Program | None:
        return self.candidates(by_rows=True)[0] if self.is_image else None

    def program(self) -> Program:
        return self.candidates(by_rows=False)[0]

    def candidates(self, *, by_rows: bool) -> list[Program]:
        if by_rows:
            tiles = ranked_tiles(self.target, self.dot, *self.domain[2:])[:_CANDIDATE_TILES]
            return [Nest(self, self.source, self.y, self.x, tile).program() for tile in tiles]
        programs = [nest.program() for nest in self.nests()]
        if self.may_transform:
            programs += winograd_programs(self)
        return sorted(programs, key=lambda program: program.cycles)

    def nests(self) -> list[Nest]:
        """The direct ways to run the stage alone."""
        source, y, x, pixels = self.source, self.y, self.x, math.prod(self.domain[:3])
        flat = source.reshape((1, 1, pixels, source.shape[3])) if y.is_pointwise and x.is_pointwise else None
        if flat and self.fits((1, 1, pixels, self.domain[3])):
            source, y, x = flat, Axis(1, 1), Axis(pixels, pixels)
        tiles = ranked_tiles(self.target, self.dot, x.outputs, self.domain[3])[:_CANDIDATE_TILES]
        return [self._blocked(source, y, x, tile) for tile in tiles]

    def _blocked(self, source: View, y: Axis, x: Axis, tile: Tile) -> Nest:
        """A block of inputs should stay in cache while all the weights pass over it."""
        cache, threads = self.target.l2_bytes, self.options.threads
        pixel_bytes = source.shape[3] * self.dot.dtype.itemsize * y.stride * x.stride
        if self.weight_bytes <= cache // 8 and self.expansion != Expansion.BY_PANELS:
            block = max((16 << 10) // (pixel_bytes + self.domain[3] * self.output.dtype.itemsize), 4 * tile.rows)
        else:
            block = max(cache // 2 // pixel_bytes, 96)
        block = min(block, 4 * tile.rows if self.options.small else 256)
        by_tiles = y.outputs == 1 and x.is_pointwise
        units, unit_pixels = (ceil_div(x.outputs, tile.rows), tile.rows) if by_tiles else (y.outputs, x.outputs)
        blocks = units if y.dilation > 1 and not by_tiles else min(max(round(units * unit_pixels / block), 1), units)
        groups = 1
        if source.shape[0] * blocks < 4 * threads and source.shape[0] * blocks % threads:
            # Threads share whichever is smaller, the inputs or the weights, and split the other.
            panels = ceil_div(self.domain[3], tile.panel)
            if panels >= 2 * threads and (
                self.weight_bytes > source.size * self.dot.dtype.itemsize or units < 4 * threads
            ):
                groups = threads * (min(max(panels // threads // 8, 1), 4) if self.weights.is_float else 1)
            else:
                blocks = min(round_up(blocks, threads), units)
        return Nest(self, source, y, x, tile, (1, blocks) if by_tiles else (blocks, 1), groups)


def _integers_behind(op: Op, weights: Weights) -> Tensor | None:
    """A float matmul's input that was rounded to int8, if its weights are integers too. So is each block's sum then."""
    cast = made_by(op.operands[0], "tosa.cast")
    if op.name != "tosa.matmul" or cast is None or cast.operands[0].dtype != I8 or cast.attrs.get("input_unsigned"):
        return None
    # An input that does not span its range would lose precision to `Dot.input_bias`.
    rounding = made_by(View.dense(cast.operands[0]).base, "tosa.cast")
    suits = weights.is_float and weights.are_whole_numbers and weights.block % 4 == 0
    return cast.operands[0] if suits and rounding and rounding.operands[0].dtype == F32 else None
