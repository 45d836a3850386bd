"""A long table of integers that climbs in small steps, such as an int16 sigmoid, is stored as those steps."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.pool import Derived, Packing
from tosakit.compiler.cpu.codegen.value import I8, I64, Pointer
from tosakit.compiler.tosa.core.types import Array

_LEAST_BYTES = 32 << 10
_LONGEST_STEP = 127


def as_staircase(table: Array) -> Derived | None:
    """None unless that takes less than half the bytes."""
    if table.dtype.kind != "i" or table.nbytes < _LEAST_BYTES:
        return None
    flat = table.ravel()
    is_start = np.concatenate([[True], flat[1:] != flat[:-1]])
    is_start[::_LONGEST_STEP] = True
    if 4 * np.count_nonzero(is_start) > table.nbytes:
        return None
    starts = np.flatnonzero(is_start)
    steps = np.stack([np.diff(flat[starts], prepend=flat[:1]), np.diff(starts, append=flat.size)], 1)
    if not np.array_equal(steps, steps.astype(I8)):
        return None

    def climb(frame: Frame, stored: Pointer, target: Pointer) -> None:
        code = frame.code
        reached = [code.index(0), code.constant(flat[0], flat.dtype)]
        for step in code.loop(0, len(steps), carrying=reached):
            rise, length = (stored + 2 * step).load(), (stored + 2 * step + 1).load()
            stop, height = reached[0] + length.convert(I64), reached[1] + rise.convert(flat.dtype)
            for position in code.loop(reached[0], stop):
                (target + position).store(height)
            reached[:] = stop, height

    return Derived(Packing.dense(steps.astype(I8), "steps"), ("from", int(flat[0])), flat.size, flat.dtype, climb)
