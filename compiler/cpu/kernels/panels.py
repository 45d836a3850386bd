"""How a convolution's weights get from their stored strips to the registers of its tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import F32, Index, Value
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Columns, Prefetch
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weighted import Expansion, WeightedStage

_LEAST_STREAMED_BYTES = 16 << 10
_LEAST_BLOCK = 8


class Panels:
    """A panel is the weights of `vectors` strips. It is used in `slices`, and `tiles` tiles pass over each."""

    def __init__(self, frame: Frame, stage: WeightedStage, strips: Strips, vectors: int, slices: int, tiles: int):
        self.stage, self.runs, self.vectors, self.slices, self.tiles = stage, strips.runs, vectors, slices, tiles
        self.lanes = frame.target.lanes
        self.reader = strips.derived(frame) if stage.expansion == Expansion.ON_LOADING else strips.stored(frame)
        self.run_steps = strips.steps // strips.runs // slices
        size = strips.runs * self.run_steps * vectors * self.lanes * strips.dot.group
        self.expanded = frame.scratch(size, strips.dot.dtype) if stage.expansion == Expansion.BY_PANELS else None

    @cached_property
    def scaled_block(self) -> int | None:
        """How many steps are summed before their scale is applied, if it is not applied to each weight."""
        strips, stage = self.reader.strips, self.stage
        block = strips.block if strips.block < strips.steps else self.run_steps
        is_aligned = self.run_steps % block == 0 and block >= _LEAST_BLOCK
        is_worthwhile = strips.weights.scales is not None and stage.expansion == Expansion.IN_REGISTERS
        block = min(block, LONG_SUM // 2) if block == self.run_steps else block
        return block if is_aligned and is_worthwhile else None

    def slice(self, panel: Index, vectors: int, part: Index) -> Slice:
        piece = Slice(self, panel * self.vectors, vectors, part)
        if self.expanded:
            code, size = self.expanded.code, self.lanes * self.stage.dot.group
            for run in code.loop(0, self.runs):
                stored = piece.stored(run)
                for first, count in code.spans(self.run_steps, stored.unroll):
                    for vector in range(vectors):
                        for step in range(count):
                            place = ((run * self.run_steps + first + step) * vectors + vector) * size
                            (self.expanded + place).store(stored.read(vector, first + step))
        return piece


@dataclass(frozen=True)
class Slice:
    """One `part` of every run, in `vectors` strips."""

    panels: Panels
    strip: Index
    vectors: int
    part: Index

    def _first_step(self, run: Index, part: Index) -> Index:
        return (run * self.panels.slices + part) * self.panels.run_steps

    def stored(self, run: Index) -> Columns:
        panels, reader, first = self.panels, self.panels.reader, self._first_step(run, self.part)

        def read(vector: int, step: Index) -> Value:
            if panels.scaled_block:
                return reader.unscaled(self.strip + vector, first + step, panels.lanes, raised=True)
            return reader.read(self.strip + vector, first + step, panels.lanes)

        return Columns(read, reader.strips.steps_per_load)

    def columns(self, run: Index) -> Columns:
        panels, reader, first = self.panels, self.panels.reader, self._first_step(run, self.part)
        size = panels.lanes * reader.strips.dot.group
        row = self.vectors * size
        columns = (
            Columns.at(panels.expanded + run * (panels.run_steps * row), size, row, size)
            if panels.expanded
            else self.stored(run)
        )

        def scale(vector: int, step: Index) -> Value:
            factor = reader.scale(self.strip + vector, first + step, panels.lanes) or reader.start.code.constant(1, F32)
            return factor * (1 / reader.strips.raising)

        return replace(columns, scale=scale, block=panels.scaled_block) if panels.scaled_block else columns

    def prefetch(self, turn: Index, run: Index) -> Prefetch | None:
        """Large weights come from memory, so the tiles take turns to fetch the next panel, or its next slice."""
        panels, reader = self.panels, self.panels.reader
        strips, cache = reader.strips, panels.stage.target.l2_bytes
        if panels.tiles == 1 and panels.stage.has_cached_weights:  # it would only compete with the loads
            return None
        least_bytes = cache // 2 if panels.tiles > 1 else _LEAST_STREAMED_BYTES
        if strips.nbytes < least_bytes and panels.stage.expansion != Expansion.BY_PANELS:
            return None
        panel_bytes = self.vectors * strips.stride
        if panel_bytes > cache // 3 and panels.tiles == 1:  # the CPU follows such long strips by itself
            return None
        if panel_bytes <= cache // 3 or panels.slices == 1:
            upcoming = Prefetch(reader.address(self.strip + self.vectors), panel_bytes / strips.steps / panels.tiles)
            return upcoming.after(((self.part * panels.tiles + turn) * panels.runs + run) * panels.run_steps)
        code, shares = reader.start.code, max(panels.tiles // self.vectors, 1)
        following, turn = code.index(self.part + 1), code.index(turn)
        strip = self.strip + following // panels.slices * self.vectors + turn % self.vectors
        whole = Prefetch(reader.address(strip), strips.stride / strips.steps)
        start = whole.after(self._first_step(run, following % panels.slices)).start
        return Prefetch(start, whole.pace / shares).after(turn // self.vectors * panels.run_steps)
