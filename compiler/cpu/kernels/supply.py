"""How a convolution's weights get from their stored strips to the registers of its tiles."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div
from tosakit.compiler.cpu.codegen.value import Index, Value
from tosakit.compiler.cpu.kernels.gemm import Columns, Prefetch

if TYPE_CHECKING:
    from tosakit.compiler.cpu.kernels.nest import Nest

_LEAST_STREAMED_BYTES = 16 << 10
_LEAST_BLOCK = 8


class Expansion(Enum):
    """When weights are brought to the type that the instructions take."""

    IN_REGISTERS = "in registers"  # by each tile: for few pixels, where fetching the weights is most of the work
    BY_PANELS = "by panels"  # into scratch, for all of an item's tiles: large weights then leave memory compact
    ON_LOADING = "on loading"


class Supply:
    """`tiles` tiles pass over each slice of a panel."""

    def __init__(self, frame: Frame, nest: Nest, tiles: int) -> None:
        self.nest, self.tiles, self.lanes = nest, tiles, frame.machine.lanes
        strips, expansion = nest.strips, nest.stage.expansion
        self.reader = strips.derived(frame) if expansion == Expansion.ON_LOADING else strips.stored(frame)
        self.run_steps = strips.steps // nest.runs // nest.slices
        size = nest.runs * self.run_steps * nest.tile.panel * strips.dot.group
        self.panel = frame.scratch(size, strips.dot.dtype) if expansion == Expansion.BY_PANELS else None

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
        reader, first, lanes = self.supply.reader, self._first_step(run, self.part), self.supply.lanes
        return Columns(
            lambda vector, step: reader.read(self.strip + vector, first + step, lanes), reader.strips.steps_per_load
        )

    def columns(self, run: Index) -> Columns:
        supply, size = self.supply, self.supply.lanes * self.supply.nest.tile.dot.group
        if supply.panel is None:
            return self._scaled_afterwards(run) or self.stored(run)
        row = self.vectors * size
        return Columns.at(supply.panel + run * (supply.run_steps * row), size, row, size)

    def _scaled_afterwards(self, run: Index) -> Columns | None:
        reader, first, lanes = self.supply.reader, self._first_step(run, self.part), self.supply.lanes
        strips = reader.strips
        block = strips.block if strips.block < strips.steps else None
        if strips.weights.scales is None or (block and (self.supply.run_steps % block or block < _LEAST_BLOCK)):
            return None

        def scale(vector: int, step: Index) -> Value:
            factor = reader.scale(self.strip + vector, first + step, lanes)
            assert factor
            return factor * (1 / strips.raising)

        def read(vector: int, step: Index) -> Value:
            return reader.unscaled(self.strip + vector, first + step, lanes, raised=True)

        return Columns(read, strips.steps_per_load, scale, block)

    def prefetch(self, turn: Index, run: Index) -> Prefetch | None:
        """Large weights come from memory, so the tiles that use one slice take turns to fetch the next."""
        supply, nest, reader = self.supply, self.supply.nest, self.supply.reader
        strips, cache = reader.strips, nest.stage.machine.l2_bytes
        panel_bytes = self.vectors * strips.stride
        if nest.stage.expansion != Expansion.BY_PANELS and strips.nbytes < (
            cache // 2 if supply.tiles > 1 else _LEAST_STREAMED_BYTES
        ):
            return None
        if nest.slices == 1:
            if panel_bytes > cache // 4 and supply.tiles == 1:  # the CPU follows such long strips by itself
                return None
            pace = panel_bytes / strips.steps / supply.tiles
            return Prefetch(reader.address(self.strip + self.vectors), pace).after(
                (turn * nest.runs + run) * supply.run_steps
            )
        code, shares = reader.start.code, ceil_div(supply.tiles, self.vectors)
        following, turn = code.index(self.part + 1), code.index(turn)
        strip = self.strip + following // nest.slices * self.vectors + turn % self.vectors
        whole = Prefetch(reader.address(strip), strips.stride / strips.steps)
        start = whole.after(self._first_step(run, following % nest.slices)).start
        return Prefetch(start, whole.pace / shares).after(turn // self.vectors * supply.run_steps)
