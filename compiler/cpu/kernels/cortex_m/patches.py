"""The inputs of one output pixel as one run of bytes: in place where they lie so, or else copied into scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tosakit.compiler.cpu.codegen.frame import Frame, round_up
from tosakit.compiler.cpu.codegen.value import BOOL, I8, Index, Pointer, Value, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.cortex_m.tiles import WORD
from tosakit.compiler.cpu.kernels.geometry import Axis

_UNROLLED_PIECES = 6

# From a pixel's place in a tile, to its image, row and column.
_Positions = Callable[[Index], Sequence[Index]]


@dataclass(frozen=True)
class Patches:
    source: View
    y: Axis
    x: Axis
    fill: int

    def of_row(
        self, frame: Frame, image: Index, row: Index, first: Index, count: int, *, whole_image: bool
    ) -> list[Pointer]:
        """Without `whole_image`, the source may be a ring, whose rows do not follow each other."""
        return self._patches(frame, count, lambda p: (image, row, first + p), whole_image)

    def of_pixels(self, frame: Frame, first: Index, count: int) -> list[Pointer]:
        """Counted through all the rows and images."""
        outputs = self.source.shape[0], self.y.outputs, self.x.outputs
        is_pointwise = self.y.is_pointwise and self.x.is_pointwise
        if is_pointwise and (flat := self.source.reshape((math.prod(outputs), self.source.shape[3]))):
            return [frame.address(flat, (first + p, 0)) for p in range(count)]
        return self._patches(frame, count, lambda p: unravel(first + p, outputs), whole_image=True)

    @property
    def _run(self) -> int:
        """The bytes that one row gives."""
        return self.x.taps * self.source.shape[3]

    @property
    def _has_dense_rows(self) -> bool:
        return self.x.taps == 1 or self.x.dilation * self.source.strides[2] == self.source.shape[3]

    def _patches(self, frame: Frame, count: int, position: _Positions, whole_image: bool) -> list[Pointer]:
        y, x = self.y, self.x
        rows_follow = y.taps == 1 or (whole_image and y.dilation * self.source.strides[1] == self._run)
        if rows_follow and self._has_dense_rows and not (y.is_padded or x.is_padded):
            corners = map(position, range(count))
            return [frame.address(self.source, (n, y.source(row), x.source(column), 0)) for n, row, column in corners]
        size = round_up(y.taps * self._run, WORD)
        patches = frame.scratch(count * size, I8)
        for p in frame.code.loop(0, count):
            image, row, column = position(p)
            for tap in frame.code.loop(0, y.taps):
                self._copy_row(frame, image, y.source(row, tap), x.source(column), patches + p * size + tap * self._run)
        return [patches + p * size for p in range(count)]

    def _copy_row(self, frame: Frame, image: Index, row: Index, left: Index, target: Pointer) -> None:
        code, x, channels = frame.code, self.x, self.source.shape[3]

        def is_inside(index: Index, axis: Axis, extent: int = 1) -> Value:
            return (
                code.index(index).within(max(axis.size - extent + 1, 0)) if axis.is_padded else code.constant(1, BOOL)
            )

        def at(column: Index) -> Pointer:
            return frame.address(self.source, (image, row, column, 0))

        is_whole = is_inside(row, self.y) & is_inside(left, x, (x.taps - 1) * x.dilation + 1) & self._has_dense_rows
        with code.when(is_whole):
            _copy(frame, target, at(left), self._run)
        with code.when(is_whole ^ 1):
            if self.y.is_padded or x.is_padded:
                _copy(frame, target, self.fill, self._run)
            with code.when(is_inside(row, self.y)):
                for tap in code.loop(0, x.taps):
                    with code.when(is_inside(column := left + tap * x.dilation, x)):
                        _copy(frame, target + tap * channels, at(column), channels)


def _copy(frame: Frame, target: Pointer, source: Pointer | int, count: int) -> None:
    """From memory, or of one byte, in the widest pieces that the core has. The last piece steps back to fit."""
    code, size = frame.code, min(WORD * frame.target.lanes, 1 << (count.bit_length() - 1))
    kind = f"i{8 * size}" if size <= WORD else f"<{size} x i8>"

    def move(offset: Index) -> None:
        if isinstance(source, Pointer):
            piece = code.define(f"load {kind}, {source + offset}, align 1", pure=False)
        else:
            piece = code.define(f"bitcast {code.constant(source, I8, size)} to {kind}")
        code.line(f"store {kind} {piece}, {target + offset}, align 1")

    for first, length in code.spans(count - count % size, _UNROLLED_PIECES * size):
        for offset in range(0, length, size):
            move(first + offset)
    if count % size:
        move(count - size)
