"""A long table of integers that changes slowly, such as an int16 sigmoid, is stored as deltas and run lengths."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.cpu.codegen.constants import Packing
from tosakit.compiler.cpu.codegen.frame import Derived, Frame
from tosakit.compiler.cpu.codegen.value import I8, Pointer
from tosakit.compiler.tosa.core.types import Array

_LEAST_BYTES = 32 << 10
_LONGEST_STEP = 127


def as_deltas(table: Array) -> Derived | None:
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

    def decode(frame: Frame, stored: Pointer, target: Pointer) -> None:
        code = frame.code
        reached = [code.index(0), code.constant(flat[0], flat.dtype)]
        for step in code.loop(0, len(steps), carrying=reached):
            rise, length = (stored + 2 * step).load(), (stored + 2 * step + 1).load()
            stop, height = reached[0] + code.index(length), reached[1] + rise.convert(flat.dtype)
            for position in code.loop(reached[0], stop):
                (target + position).store(height)
            reached[:] = stop, height

    return Derived(Packing.dense(steps.astype(I8), "steps"), ("from", int(flat[0])), flat.size, flat.dtype, decode)
