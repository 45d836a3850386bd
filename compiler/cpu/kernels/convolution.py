"""Convolutions and dense layers as an implicit matrix product: no im2col buffer and no padded tensor."""

from __future__ import annotations

import math

from tosakit.compiler.cpu.codegen.frame import ceil_div, round_up
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import Tile, ranked_tiles
from tosakit.compiler.cpu.kernels.geometry import Axis
from tosakit.compiler.cpu.kernels.matrix_tile import MatrixTile
from tosakit.compiler.cpu.kernels.narrow import narrow_programs
from tosakit.compiler.cpu.kernels.nest import Nest
from tosakit.compiler.cpu.kernels.packed_rows import program_for
from tosakit.compiler.cpu.kernels.stage import Program
from tosakit.compiler.cpu.kernels.weighted import Expansion, WeightedStage
from tosakit.compiler.cpu.kernels.winograd import winograd_programs

_CANDIDATE_TILES = 4


class Convolution(WeightedStage):
    def row_program(self) -> Program | None:
        return self.candidates(by_rows=True)[0] if self.is_image else None

    def program(self) -> Program:
        return self.candidates(by_rows=False)[0]

    def candidates(self, *, by_rows: bool) -> list[Program]:
        narrow = narrow_programs(self, by_rows=by_rows)
        if by_rows:
            tiles = ranked_tiles(self.target, self.dot, *self.domain[2:])[:_CANDIDATE_TILES]
            direct = [Nest(self, self.source, self.y, self.x, tile).program() for tile in tiles]
            return [each for each in narrow if each.cycles < direct[0].cycles] + direct
        programs = [*map(program_for, self.nests()), *narrow]
        # TOSA's `local_bound` asks for the error of a plain dot product.
        if self.options.winograd and not self.options.small and not self.ops[0].attrs.get("local_bound"):
            programs += winograd_programs(self)
        return sorted(programs, key=lambda program: program.cycles)

    def nests(self) -> list[Nest]:
        """The direct ways to run the stage alone."""
        source, y, x, pixels = self.source, self.y, self.x, math.prod(self.domain[:3])
        flat = source.reshape((1, 1, pixels, source.shape[3])) if y.is_pointwise and x.is_pointwise else None
        if flat and self.fits((1, 1, pixels, self.domain[3])):
            source, y, x = flat, Axis(1, 1), Axis(pixels, pixels)
        tiles = ranked_tiles(self.target, self.dot, x.outputs, self.domain[3])[:_CANDIDATE_TILES]
        nests = [self._blocked(source, y, x, tile) for tile in tiles]
        if not self.options.small and (matrix := MatrixTile.of(self.target, self.dot, x.outputs)):
            nest = self._blocked(source, y, x, matrix)
            nests += [nest] if nest.run >= matrix.unit.depth and matrix.suits(nest.run) else []
        return nests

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
        elif by_tiles and blocks < 16 * threads and source.shape[0] * blocks % threads:
            blocks = min(round_up(blocks, threads), units)
        return Nest(self, source, y, x, tile, (1, blocks) if by_tiles else (blocks, 1), groups)
