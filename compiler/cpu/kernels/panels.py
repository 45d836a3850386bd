"""How a convolution's weights get from their stored strips to the registers of its tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import F32, Index, Value
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Columns, Prefetch

if TYPE_CHECKING:
    from tosakit.compiler.cpu.kernels.nest import Nest

_LEAST_STREAMED_BYTES = 16 << 10
_LEAST_BLOCK = 8
_EXACT_TERMS = 256  # so many products of an int8 and a raised weight fit an int32


class Expansion(Enum):
    """When weights are brought to the type that the instructions take."""

    IN_REGISTERS = "in registers"  # by each tile: for few pixels, where fetching the weights is most of the work
    BY_PANELS = "by panels"  # into scratch, for all of an item's tiles: large weights then leave memory compact
    ON_LOADING = "on loading"


class Supply:
    """`tiles` tiles pass over each slice of a panel."""

    def __init__(self, frame: Frame, nest: Nest, tiles: int) -> None:
        self.nest, self.tiles, self.lanes = nest, tiles, frame.target.lanes
        strips, expansion = nest.strips, nest.stage.expansion
        self.reader = strips.derived(frame) if expansion == Expansion.ON_LOADING else strips.stored(frame)
        self.run_steps = strips.steps // nest.runs // nest.slices
        size = nest.runs * self.run_steps * nest.tile.panel * strips.dot.group
        self.panel = frame.scratch(size, strips.dot.dtype) if expansion == Expansion.BY_PANELS else None

    @cached_property
    def scaled_block(self) -> int | None:
        """How many steps are summed before their scale is applied, if it is not applied to each weight."""
        strips, stage = self.reader.strips, self.nest.stage
        block = strips.block if strips.block < strips.steps else self.run_steps
        if stage.scales_sums:
            exact = _EXACT_TERMS // strips.dot.group
            return block if block <= exact else exact if block == self.run_steps else math.gcd(block, exact)
        is_aligned = self.run_steps % block == 0 and block >= _LEAST_BLOCK
        is_worthwhile = strips.weights.scales is not None and stage.expansion == Expansion.IN_REGISTERS
        block = min(block, LONG_SUM // 2) if block == self.run_steps else block
        return block if is_aligned and is_worthwhile else None

    def slice(self, panel: Index, vectors: int, part: Index) -> Slice:
        piece = Slice(self, panel * self.nest.tile.vectors, vectors, part)
        if self.panel:
            code, size = self.panel.code, self.lanes * self.nest.tile.dot.group
            for run in code.loop(0, self.nest.runs):
                stored = piece.stored(run)
                for first, count in code.spans(self.run_steps, stored.unroll):
                    for vector in range(vectors):
                        for step in range(count):
                            place = ((run * self.run_steps + first + step) * vectors + vector) * size
                            (self.panel + place).store(stored.read(vector, first + step))
        return piece


@dataclass(frozen=True)
class Slice:
    """One `part` of every run, in `vectors` strips."""

    supply: Supply
    strip: Index
    vectors: int
    part: Index

    def _first_step(self, run: Index, part: Index) -> Index:
        return (run * self.supply.nest.slices + part) * self.supply.run_steps

    def stored(self, run: Index) -> Columns:
        supply, reader, first = self.supply, self.supply.reader, self._first_step(run, self.part)

        def read(vector: int, step: Index) -> Value:
            if supply.scaled_block:
                return reader.unscaled(self.strip + vector, first + step, supply.lanes, raised=True)
            return reader.read(self.strip + vector, first + step, supply.lanes)

        return Columns(read, reader.strips.steps_per_load)

    def columns(self, run: Index) -> Columns:
        supply, reader, first = self.supply, self.supply.reader, self._first_step(run, self.part)
        size = supply.lanes * reader.strips.dot.group
        row = self.vectors * size
        columns = (
            Columns.at(supply.panel + run * (supply.run_steps * row), size, row, size)
            if supply.panel
            else self.stored(run)
        )

        def scale(vector: int, step: Index) -> Value:
            factor = reader.scale(self.strip + vector, first + step, supply.lanes) or reader.start.code.constant(1, F32)
            return factor * (1 / reader.strips.raising)

        return replace(columns, scale=scale, block=supply.scaled_block) if supply.scaled_block else columns

    def prefetch(self, turn: Index, run: Index) -> Prefetch | None:
        """Large weights come from memory, so the tiles take turns to fetch the next panel, or its next slice."""
        supply, nest, reader = self.supply, self.supply.nest, self.supply.reader
        strips, cache = reader.strips, nest.stage.target.l2_bytes
        if supply.tiles == 1 and nest.stage.has_cached_weights:  # it would only compete with the loads
            return None
        least_bytes = cache // 2 if supply.tiles > 1 else _LEAST_STREAMED_BYTES
        if strips.nbytes < least_bytes and nest.stage.expansion != Expansion.BY_PANELS:
            return None
        panel_bytes = self.vectors * strips.stride
        if panel_bytes > cache // 3 and supply.tiles == 1:  # the CPU follows such long strips by itself
            return None
        if panel_bytes <= cache // 3 or nest.slices == 1:
            upcoming = Prefetch(reader.address(self.strip + self.vectors), panel_bytes / strips.steps / supply.tiles)
            return upcoming.after(((self.part * supply.tiles + turn) * nest.runs + run) * supply.run_steps)
        code, shares = reader.start.code, max(supply.tiles // self.vectors, 1)
        following, turn = code.index(self.part + 1), code.index(turn)
        strip = self.strip + following // nest.slices * self.vectors + turn % self.vectors
        whole = Prefetch(reader.address(strip), strips.stride / strips.steps)
        start = whole.after(self._first_step(run, following % nest.slices)).start
        return Prefetch(start, whole.pace / shares).after(turn // self.vectors * supply.run_steps)
