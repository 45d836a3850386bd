"""TOSA's TABLE on vectors. Byte shuffles look up 16 int8 values at once, several times faster than loading each."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import I8, I32, I64, Pointer, Value
from tosakit.compiler.tosa.core.types import Array

_ROW = 16


def look_up(frame: Frame, x: Value, table: Array) -> Value:
    if x.dtype != I8:
        wide, entries = x.convert(I32), frame.constant(table)
        position = (wide >> 7) + 256
        base, following = (_load_each(entries, at).convert(I32) for at in (position, position + 1))
        return (base << 7) + (following - base) * (wide & 127)
    is_arm = frame.machine.architecture == "aarch64"
    if x.lanes <= 4 or not (is_arm or "ssse3" in frame.machine.features):
        return _load_each(frame.constant(table) + 128, x)
    result = x
    for start in range(0, x.lanes, _ROW):
        row = x.shuffle([min(start + i, x.lanes - 1) for i in range(_ROW)])
        found = (_on_arm if is_arm else _on_x86)(frame, row, table).shuffle([i % _ROW for i in range(x.lanes)])
        result = result.shuffle([i + x.lanes * (start <= i < start + _ROW) for i in range(x.lanes)], found)
    return result


def _load_each(entries: Pointer, positions: Value) -> Value:
    return entries.code.vector([(entries + positions.lane(i).convert(I64)).load() for i in range(positions.lanes)])


def _on_arm(frame: Frame, x: Value, table: Array) -> Value:
    """TBX reads 64 entries, and leaves alone the lanes whose position is beyond them."""
    entries, result = frame.constant(table), x
    for start in range(0, 256, 64):
        rows = [(entries + start + offset).load(_ROW) for offset in range(0, 64, _ROW)]
        result = frame.code.intrinsic("aarch64.neon.tbx4.v16i8", [result, *rows, x - (start - 128)], I8, _ROW)
    return result


def _on_x86(frame: Frame, x: Value, table: Array) -> Value:
    """PSHUFB reads one row, and gives zero for a negative position. So the rows up to the wanted one all answer.

    Each is stored as its difference from the one before, and the two halves of the table are read side by side.
    """
    rows = table.reshape(2, 8, _ROW).transpose(1, 0, 2)
    differences = frame.constant(np.concatenate([rows[:1], rows[1:] ^ rows[:-1]]))
    position = (x & 127).shuffle([*range(_ROW)] * 2)
    total = position.like(0)
    for number in range(8):
        total ^= _shuffle_bytes(frame, (differences + number * 2 * _ROW).load(2 * _ROW), position - number * _ROW)
    return (x < 0).select(*_halves(total))


def _shuffle_bytes(frame: Frame, rows: Value, position: Value) -> Value:
    if "avx2" in frame.machine.features:
        return frame.code.intrinsic("x86.avx2.pshuf.b", [rows, position], I8, 2 * _ROW)
    pairs = zip(_halves(rows), _halves(position), strict=True)
    low, high = (frame.code.intrinsic("x86.ssse3.pshuf.b.128", pair, I8, _ROW) for pair in pairs)
    return low.shuffle(range(2 * _ROW), high)


def _halves(x: Value) -> tuple[Value, Value]:
    return x.shuffle(range(_ROW)), x.shuffle(range(_ROW, 2 * _ROW))
