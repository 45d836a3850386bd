"""int8 convolutions and dense layers, a few pixels at a time: their patches, their sums, and then the fused ops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tosakit.compiler.cpu.codegen.constants import Packing
from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import I8, I16, I32, Index, Pointer, Value, lesser, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.convolution import Convolution
from tosakit.compiler.cpu.kernels.cortex_m.patches import Patches
from tosakit.compiler.cpu.kernels.cortex_m.tiles import TILES, VECTOR, Tile
from tosakit.compiler.cpu.kernels.stage import Program, Rows, Stage
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.cpu.targets.cortex_m import CortexM
from tosakit.compiler.tosa.core.types import Array, Shape

_BLOCK = 64  # the channels whose sums wait in scratch for the fused ops
_MOST_SPARSE_SUMS = 1024
_UNROLLED_COST = 16  # longer fused ops are written once, and not for each pixel
_RECOMPUTED = 0.03  # the share of a row that its last tile may do again, to save the code of a smaller one


class PatchConvolution(Stage):
    def __init__(self, stage: Convolution, weights: Weights, target: CortexM) -> None:
        super().__init__(stage.ops, stage.output, stage.expression, stage.options)
        self.name, self.domain, self.weights = stage.name, stage.domain, weights
        self._patches = Patches(stage.source, stage.y, stage.x, weights.input_zp)
        self._channels, self._weight_zp = weights.shape[0], 0 if weights.fit_int8 else weights.weight_zp
        self._matrix = (weights.ohwi.astype(I16) - weights.weight_zp + self._weight_zp).astype(I8)
        self._matrix = self._matrix.reshape(self._channels, -1)
        # Channels whose weights are all zero get no sums, if that saves more than finding the others' places costs.
        live = np.flatnonzero(self._matrix.any(1))
        is_sparse = 0 < len(live) <= 0.8 * self._channels and self._channels <= _MOST_SPARSE_SUMS
        self._live = live if is_sparse else None
        self._matrix = self._matrix[live] if is_sparse else self._matrix
        self._tiles = TILES[target.extension].candidates(self._matrix)
        if is_sparse:
            self._tiles = [tile for tile in self._tiles if tile.pixels * self._channels <= _MOST_SPARSE_SUMS]
        self.weight_bytes = self._matrix.size

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self._patches.source, self._patches.y.reach)]

    def program(self) -> Program:
        flat = (1, 1, math.prod(self.domain[:3]), self._channels)
        return self._program(flat if self.fits(flat) else self.domain, by_rows=False)

    def row_program(self) -> Program | None:
        return self._program(self.domain, by_rows=True) if self.is_image else None

    def _program(self, domain: Shape, *, by_rows: bool) -> Program:
        rows, width, channels = domain[0] * domain[1], domain[2], len(self._matrix)
        fitting = [tile for tile in self._tiles if tile.pixels <= width]
        tile = min(fitting, key=lambda tile: tile.instructions(width, channels))
        finishing = width * self._channels * (2 + self.expression.cost / self.target.lanes)
        cycles = rows * (tile.instructions(width, channels) + finishing)
        return Program(rows, cycles, partial(self._emit, domain, tile, by_rows), f"{tile.pixels}x{tile.channels}")

    def _emit(self, domain: Shape, tile: Tile, by_rows: bool, frame: Frame, item: Index) -> None:
        image, row = unravel(item, domain[:2])
        epilogue = Evaluator(frame, self.expression, domain, self.destination)
        weights, block = self._packed(frame, tile), self._block(tile)
        stride = round_up(block, tile.channels) + (self._live is not None)
        sums = frame.scratch(tile.pixels * stride, I32)
        for at in frame.code.loop(0, 0 if self._live is None else tile.pixels * stride):
            (sums + at).store(frame.code.constant(0, I32))
        start, most = frame.scratch_bytes, 0
        for pixel, count in _pixel_tiles(frame, domain[2], tile.pixels):
            frame.scratch_bytes, part = start, replace(tile, pixels=count)  # each size of tile has the same scratch
            if domain == self.domain:
                patches = self._patches.of_row(frame, image, row, pixel, count, whole_image=not by_rows)
            else:
                patches = self._patches.of_pixels(frame, pixel, count)
            patches = part.prepared(frame, patches)
            corrections = self._corrections(frame, part, patches)
            for first in frame.code.loop(0, self._channels, block):
                size = lesser(self._channels - first, block) if self._channels % block else block
                self._sum(frame, part, patches, weights + first * tile.stored_depth, size, sums, stride)
                self._finish(frame, epilogue, (image, row, pixel, first), count, size, sums, stride, corrections)
            most = max(most, frame.scratch_bytes)
        frame.scratch_bytes = most

    def _packed(self, frame: Frame, tile: Tile) -> Pointer:
        size = round_up(len(self._matrix), tile.channels) * tile.stored_depth + VECTOR
        layout = *tile.layout, self.weights.weight_zp
        return frame.packed(Packing(self.weights.stored, layout, size, I8, partial(tile.packed, self._matrix)))

    def _block(self, tile: Tile) -> int:
        """Whole groups and whole vectors, such that the last block has a vector too."""
        lanes, channels = self.target.lanes, self._channels
        if channels <= _BLOCK or self._live is not None:
            return channels
        unit = math.lcm(tile.channels, lanes)
        sizes = range(round_up(ceil_div(channels, ceil_div(channels, _BLOCK)), unit), channels, unit)
        return next((size for size in sizes if not 0 < channels % size < lanes), channels)

    def _corrections(self, frame: Frame, tile: Tile, patches: Sequence[Pointer]) -> Pointer | None:
        """Weights that need nine bits keep their zero point. Each patch's sum times that is taken off afterwards."""
        if not self._weight_zp:
            return None
        tile, corrections = replace(tile, channels=min(tile.channels, 2)), frame.scratch(tile.pixels, I32)
        totals = tile.sums(patches, frame.constant(tile.packed(np.ones((1, tile.depth), I8))))
        for p, total in enumerate(totals[:: tile.channels]):
            (corrections + p).store(total * self._weight_zp)
        return corrections

    def _sum(
        self,
        frame: Frame,
        tile: Tile,
        patches: Sequence[Pointer],
        weights: Pointer,
        size: Index,
        sums: Pointer,
        stride: int,
    ) -> None:
        places = None if self._live is None else frame.constant(_padded(self._live, tile.channels, stride - 1))
        for first in frame.code.loop(0, size if self._live is None else len(self._live), tile.channels):
            for at, total in enumerate(tile.sums(patches, weights + first * tile.stored_depth)):
                p, c = divmod(at, tile.channels)
                (sums + p * stride + (frame.code.index((places + first + c).load()) if places else first + c)).store(
                    total
                )

    def _finish(
        self,
        frame: Frame,
        epilogue: Evaluator,
        corner: tuple[Index, Index, Index, Index],
        pixels: int,
        size: Index,
        sums: Pointer,
        stride: int,
        corrections: Pointer | None,
    ) -> None:
        code, (image, row, pixel, first), bias = frame.code, corner, self.weights.folded_bias()
        lanes = min(self.target.lanes, self._channels)
        for start in code.loop(0, size, lanes):
            channel = lesser(start, size - lanes) if self._channels % lanes else start
            addend = (frame.constant(bias) + first + channel).load(lanes) if bias.any() else None
            for p in range(pixels) if self.expression.cost <= _UNROLLED_COST else code.loop(0, pixels):
                total: Value = (sums + p * stride + channel).load(lanes)
                total = total - (corrections + p).load() if corrections else total
                epilogue.finish((image, row, pixel + p, first + channel), total if addend is None else total + addend)


def _pixel_tiles(frame: Frame, width: int, pixels: int) -> Iterator[tuple[Index, int]]:
    overlaps = -width % pixels <= _RECOMPUTED * width
    return frame.code.overlapping_spans(width, pixels) if overlaps else frame.code.spans(width, pixels)


def _padded(places: Array, unit: int, spare: int) -> Array:
    return np.pad(places, (0, -len(places) % unit), constant_values=spare).astype(I16)
