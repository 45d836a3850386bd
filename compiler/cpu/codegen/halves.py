"""Float32 numbers that 16 bits hold without loss."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.cpu.codegen.value import F16, F32, I16, I32, Value
from tosakit.compiler.tosa.core.types import Array, DType

BFLOAT16 = I16  # NumPy has no such type, so it is kept as its bits, the upper half of a float32
_BEYOND_BFLOAT16, _BEYOND_FLOAT16 = (1 << 16) - 1, (1 << 13) - 1  # the bits of a float32 that each lacks
_AT_ONCE = 1 << 20


def exact_type(array: Array) -> DType | None:
    """The half that gives back the very bits of every element."""
    bits = array.view(I32)
    if np.bitwise_or.reduce(bits[0], None) & _BEYOND_FLOAT16:
        return None  # a true float32 array is not read to its end
    used = np.bitwise_or.reduce(bits, None)
    if not used & _BEYOND_BFLOAT16:
        return BFLOAT16
    pieces = np.array_split(array, array.size // _AT_ONCE + 1)
    with np.errstate(all="ignore"):
        is_exact = all(np.array_equal(x.astype(F16).astype(F32).view(I32), x.view(I32)) for x in pieces)
    return F16 if is_exact else None


def narrowed(array: Array, half: DType) -> Array:
    return array.astype(F16) if half == F16 else (array.view(I32) >> 16).astype(BFLOAT16)


def widened(x: Value) -> Value:
    return x.convert(F32) if x.dtype == F16 else (x.convert(I32, unsigned=True) << 16).bitcast(F32)
