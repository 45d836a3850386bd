"""A tile of an int8 product whose sums are held by the CPU's matrix unit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.matrix_unit import MatrixUnit
from tosakit.compiler.cpu.codegen.target import Dot, Target
from tosakit.compiler.cpu.codegen.value import I8, I32, Pointer, Value
from tosakit.compiler.cpu.kernels.gemm import Columns, Prefetch, Tile

# With less, moving the sums out of the unit is estimated to cost what its products save.
_LEAST_ROWS, _LEAST_DEPTH = 12, 32
_GAIN = 2  # over vector registers: a low estimate, which only has to rank the two


@dataclass(frozen=True)
class MatrixTile(Tile):
    unit: MatrixUnit
    piece: int = 0  # of the depth, which one instruction takes
    sums: Pointer | None = None

    @classmethod
    def of(cls, target: Target, dot: Dot, pixels: int) -> MatrixTile | None:
        unit = target.matrix_unit
        if unit is None or dot.dtype != I8 or pixels < _LEAST_ROWS:
            return None
        rows = max(ceil_div(pixels, ceil_div(pixels, unit.rows)), _LEAST_ROWS)
        return cls(target, dot, rows, unit.vectors, unit)

    def __str__(self) -> str:
        return f"{super().__str__()} of {self.unit.name}"

    def cycles(self, pixels: int, channels: int) -> float:
        return super().cycles(pixels, channels) / _GAIN

    def suits(self, depth: int) -> bool:
        """Whether so many inputs side by side make long enough pieces."""
        return self._piece_of(depth) >= _LEAST_DEPTH

    def _piece_of(self, depth: int) -> int:
        group = self.dot.group
        return next(size for size in range(self.unit.depth, 0, -group) if round_up(depth, group) % size == 0)

    @contextmanager
    def ready(self, frame: Frame, depth: int) -> Iterator[MatrixTile]:
        piece = self._piece_of(depth)
        with self.unit.using(frame.constant(self.unit.settings(self.rows, piece))):
            yield replace(self, piece=piece, sums=frame.scratch(self.rows * self.panel, I32))

    def accumulate(
        self,
        totals: list[Value],
        inputs: Sequence[Pointer],
        columns: Columns,
        depth: int,
        stride: int = 1,
        prefetch: Prefetch | None = None,
        *,
        is_long: bool = False,
    ) -> None:
        assert self.sums and stride == 1 and inputs[0].base == inputs[1].base
        vectors, lanes = len(totals) // self.rows, self.target.lanes
        self.multiply(self.sums, inputs[0], inputs[1].offset - inputs[0].offset, columns, vectors, depth, prefetch)
        for i, total in enumerate(totals):
            totals[i] = total + (self.sums + i // vectors * self.panel + i % vectors * lanes).load(lanes)

    def multiply(
        self,
        sums: Pointer,
        inputs: Pointer,
        stride: int,
        columns: Columns,
        vectors: int,
        depth: int,
        prefetch: Prefetch | None,
        bank: int = 0,
    ) -> None:
        """Rows of `depth` inputs, `stride` apart, times the columns. `sums` gets a panel for each row."""
        code, place, group = inputs.code, columns.place, self.dot.group
        assert place
        step_bytes = place(0, 1).offset - place(0, 0).offset
        self.unit.clear(code, bank, vectors)
        for step in code.loop(0, ceil_div(depth, group), self.piece // group):
            if prefetch:
                prefetch.emit(step, self.piece // group)
            strips = [place(vector, step) for vector in range(vectors)]
            self.unit.add(bank, inputs + step * group, stride, strips, step_bytes, is_unsigned=self.dot.input_bias > 0)
        self.unit.store(
            bank, [sums + vector * self.target.lanes for vector in range(vectors)], self.panel * I32.itemsize
        )
