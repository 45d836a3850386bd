"""TOSA's TABLE on vectors. Byte shuffles look up 16 int8 values at once, several times faster than loading each."""

from __future__ import annotations

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.target import TABLE_ROW
from tosakit.compiler.cpu.codegen.value import I8, I32, Pointer, Value
from tosakit.compiler.tosa.core.types import Array


def look_up(frame: Frame, x: Value, table: Array) -> Value:
    if x.dtype != I8:
        wide, entries = x.convert(I32), frame.constant(table)
        position = (wide >> 7) + 256
        base, following = (_load_each(entries, at).convert(I32) for at in (position, position + 1))
        return (base << 7) + (following - base) * (wide & 127)
    result = x
    for start in range(0, x.lanes, TABLE_ROW):
        row = x.lanes > 4 and x.shuffle([min(start + i, x.lanes - 1) for i in range(TABLE_ROW)])
        found = row and frame.target.look_up(row, table, frame.constant)
        if not found:
            return _load_each(frame.constant(table) + 128, x)
        found = found.shuffle([i % TABLE_ROW for i in range(x.lanes)])
        result = result.shuffle([i + x.lanes * (start <= i < start + TABLE_ROW) for i in range(x.lanes)], found)
    return result


def _load_each(entries: Pointer, positions: Value) -> Value:
    code = entries.code
    return code.vector([(entries + code.index(positions.lane(i))).load() for i in range(positions.lanes)])
