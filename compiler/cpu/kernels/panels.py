"""How a convolution's weights get from their stored strips to the registers of its tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import F32, Index, Pointer, Value
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Columns, Panel, Prefetch
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weighted import Expansion, WeightedStage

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

    def slice(self, panel: Panel, part: Index) -> Slice:
        piece, vectors = Slice(self, panel, part), panel.vectors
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
    """One `part` of every run, in the strips of a panel."""

    panels: Panels
    panel: Panel
    part: Index

    def _first_step(self, run: Index, part: Index) -> Index:
        return (run * self.panels.slices + part) * self.panels.run_steps

    def stored(self, run: Index) -> Columns:
        panels, reader, first = self.panels, self.panels.reader, self._first_step(run, self.part)

        def read(vector: int, step: Index) -> Value:
            if panels.scaled_block:
                return reader.unscaled(self.panel.strip(vector), first + step, panels.lanes, raised=True)
            return reader.read(self.panel.strip(vector), first + step, panels.lanes)

        def place(vector: int, step: Index) -> Pointer:
            return reader.place(self.panel.strip(vector), first + step)

        return Columns(read, reader.strips.steps_per_load, place=place if reader.strips.is_plain else None)

    def columns(self, run: Index) -> Columns:
        panels, reader, first = self.panels, self.panels.reader, self._first_step(run, self.part)
        size = panels.lanes * reader.strips.dot.group
        row = self.panel.vectors * size
        columns = (
            Columns.at(panels.expanded + run * (panels.run_steps * row), size, row, size)
            if panels.expanded
            else self.stored(run)
        )

        def scale(vector: int, step: Index) -> Value:
            factor = reader.scale(self.panel.strip(vector), first + step, panels.lanes)
            return (factor or reader.start.code.constant(1, F32)) * (1 / reader.strips.raising)

        return replace(columns, scale=scale, block=panels.scaled_block) if panels.scaled_block else columns

    def prefetch(self, turn: Index, run: Index) -> Prefetch | None:
        """Large weights come from memory, so the tiles take turns to fetch the next panel, or its next slice."""
        panels, reader = self.panels, self.panels.reader
        strips, cache, vectors = reader.strips, panels.stage.target.l2_bytes, self.panel.vectors
        if panels.tiles == 1 or (strips.nbytes < cache // 2 and panels.stage.expansion != Expansion.BY_PANELS):
            return None
        panel_bytes = vectors * strips.stride
        if panel_bytes <= cache // 3 or panels.slices == 1:
            upcoming = Prefetch(reader.address(self.panel.strip(vectors)), panel_bytes / strips.steps / panels.tiles)
            return upcoming.after(((self.part * panels.tiles + turn) * panels.runs + run) * panels.run_steps)
        code, shares = reader.start.code, max(panels.tiles // vectors, 1)
        following, turn = code.index(self.part + 1), code.index(turn)
        strip = self.panel.strip(following // panels.slices * vectors + turn % vectors)
        whole = Prefetch(reader.address(strip), strips.stride / strips.steps)
        start = whole.after(self._first_step(run, following % panels.slices)).start
        return Prefetch(start, whole.pace / shares).after(turn // vectors * panels.run_steps)
