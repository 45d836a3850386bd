"""Looking up single numbers in a constant table, which is how integer activations are computed."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator, reshaped
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import I16, I32, Index, Pointer, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gather import Gather
from tosakit.compiler.cpu.kernels.stage import Program, Rows, Stage
from tosakit.compiler.tosa.core.types import Array

_WORTH_COMPRESSING = 2048  # entries
_FORMS = ((6, 2), (5, 2), (4, 2), (6, 4), (5, 4), (4, 4), (6, 8))  # the bits of a segment's length and of a residual


class Lookup(Stage):
    """Positions are clamped, as a `Gather`'s are."""

    name = Gather.name

    def __init__(self, stage: Gather) -> None:
        super().__init__(stage.ops, stage.output, stage.expression, stage.options)
        self.domain = (math.prod(stage.domain),)
        self._table, self._positions = np.asarray(stage.table.constant).reshape(-1), stage.positions
        self.weight_bytes = self._table.nbytes

    @staticmethod
    def suits(stage: Gather) -> bool:
        table, positions = stage.table, stage.positions
        is_a_list = table.constant is not None and table.shape[::2] == (1, 1)
        has_small_integers = table.dtype.kind == "i" and table.dtype.itemsize <= 4 and positions.dtype == I32
        return is_a_list and has_small_integers and stage.fits((positions.size,))

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self._positions, None)]

    def program(self) -> Program:
        return Program(1, self.domain[0] * (8 + self.expression.cost) / self.target.lanes, self._emit)

    def _emit(self, frame: Frame, _: Index) -> None:
        positions, read = frame.placed(reshaped(self._positions, self.domain)), _reader(frame, self._table)
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        width = self.target.lanes if self.domain[0] >= self.target.lanes else 1
        for start, lanes in frame.code.overlapping_spans(self.domain[0], width):
            position = frame.load(positions, (start,), lanes).broadcast(lanes).at_least(0).at_most(len(self._table) - 1)
            epilogue.finish((start,), read(position).convert(self._table.dtype))


def _reader(frame: Frame, table: Array) -> Callable[[Value], Value]:
    """A long, smooth table is kept as straight segments, and for each entry the few bits by which it is off."""
    forms = _FORMS if table.dtype == I16 and len(table) >= _WORTH_COMPRESSING else ()
    for length_bits, residual_bits in forms:
        if compressed := _compressed(table, length_bits, residual_bits):
            segments, residuals = map(frame.copy_of, compressed)
            return lambda position: _expanded(segments, residuals, position, length_bits, residual_bits)
    entries = frame.copy_of(table)
    return lambda position: _gathered(entries, position)


def _compressed(table: Array, length_bits: int, residual_bits: int) -> tuple[Array, Array] | None:
    """A segment's word has its rise above its start. None if some residual does not fit."""
    length = 1 << length_bits
    rows = np.pad(table.astype(np.int64), (0, -len(table) % length), "reflect", reflect_type="odd").reshape(-1, length)
    rises = np.rint((rows[:, -1] - rows[:, 0]) * length / (length - 1)).astype(np.int64)
    residuals = rows - (rises[:, None] * np.arange(length) >> length_bits)
    starts = residuals.min(1)
    residuals -= starts[:, None]
    if residuals.max() >> residual_bits or np.abs(rises).max() >> 15:
        return None
    packed = (residuals.reshape(-1, 8 // residual_bits) << np.arange(0, 8, residual_bits)).sum(1)
    return (rises << 16 | starts & 0xFFFF).astype(I32), packed.astype(np.int8)


def _expanded(segments: Pointer, residuals: Pointer, position: Value, length_bits: int, residual_bits: int) -> Value:
    """Right in its low 16 bits."""
    segment, bit = _gathered(segments, position >> length_bits), position * residual_bits
    line = segment + ((segment >> 16) * (position & (1 << length_bits) - 1) >> length_bits)
    return line + (_gathered(residuals, bit >> 3) >> (bit & 7) & (1 << residual_bits) - 1)


def _gathered(entries: Pointer, positions: Value) -> Value:
    """As int32. Only Helium has vectors."""
    code, size = entries.code, entries.dtype.itemsize
    if positions.lanes == 1:
        return (entries + positions).load().convert(I32)
    function = f"{positions.type} @llvm.arm.mve.vldr.gather.offset.v4i32.p0.v4i32"
    code.declarations.add(f"declare {function}(ptr, {positions.type}, i32, i32, i32)")
    call = f"call {function}({entries}, {positions}, i32 {8 * size}, i32 {size.bit_length() - 1}, i32 {int(size == 4)})"
    return code.value(call, I32, positions.lanes)
