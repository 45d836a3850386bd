"""Quotients that are rounded to integers, right to the last bit.

TOSA divides by multiplying with a reciprocal, which can be one unit off. Each product that corrects it
here is exact, so the results do not depend on whether the compiler fuses a multiplication with an addition.
"""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array, DType
from tosakit.compiler.tosa.ops import checks, real

_MANTISSA_BITS = 24


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Of floats, the back ends make a true division of any but a product with a constant reciprocal."""
    if a.dtype.kind != "f":
        return tosa.intdiv(a, checks.divisor(b))
    if b.constant is None or b.dtype != np.float32 or not np.all(np.abs(np.frexp(b.constant)[1]) < 100):
        return a / b
    return real.exact_quotient(a, b)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return tosa.select(tosa.maximum(abs(a), abs(b)) < np.inf, real.floor_quotient(a, b), a / b)
    count = divide(a, b)
    return tosa.select(real.opposes(a - count * b, b), count - 1, count)


def floor_modulo(a: Tensor, b: Tensor) -> Tensor:
    """With the sign of `b`."""
    if a.dtype.kind == "f":
        return real.floor_remainder(a, b)
    rest = a - divide(a, b) * b
    return tosa.select(real.opposes(rest, b), rest + b, rest)


def quantize(x: Tensor, scale: Array, zero_point: Array, dtype: DType) -> Tensor:
    """`round(x / scale) + zero_point` with a true division and ties away from zero, saturated to `dtype`."""
    magnitude, inverse = abs(x), 1 / scale
    below = tosa.floor(magnitude * inverse)
    tie = below + 0.5
    excess = magnitude
    for piece in _pieces(scale, _MANTISSA_BITS - (8 * dtype.itemsize + 1)):
        excess = excess - tie * piece
    steps = tosa.select(tie + excess * inverse >= tie, below + 1, below)
    return tosa.cast(tosa.select(x < 0, zero_point - steps, steps + zero_point), dtype)


def _pieces(scale: Array, bits: int) -> list[Array]:
    """Numbers of at most `bits` bits that add up to `scale`."""
    pieces, rest = [], np.nan_to_num(scale, posinf=0)
    while rest.any():
        fraction, exponent = np.frexp(rest)
        pieces.append(np.ldexp(np.rint(fraction * 2**bits), exponent - bits))
        rest = rest - pieces[-1]
    return pieces
