"""Quotients that are rounded to integers, right to the last bit.

TOSA divides by multiplying with a reciprocal, which can be one unit off. Each product that corrects it
here is exact, so the results do not depend on whether the compiler fuses a multiplication with an addition.
"""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor, real
from tosakit.compiler.tosa.types import Array, DType

_MANTISSA_BITS = 24


def _nearest_multiple(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """An integer `n` close to `a / b`, and `a - n * b`."""
    count = tosa.floor(a / b + 0.5)
    rest = real.minus_product(a, count, b)
    return count, tosa.select(tosa.equal(count, 0), a, rest)


def _overshoots(rest: Tensor, b: Tensor) -> Tensor:
    return tosa.select(b < 0, rest > 0, rest < 0)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        count, rest = _nearest_multiple(a, b)
    else:
        count = tosa.intdiv(a, b)
        rest = a - count * b
    return tosa.select(_overshoots(rest, b), count - 1, count)


def floor_modulo(a: Tensor, b: Tensor) -> Tensor:
    """With the sign of `b`."""
    if a.dtype.kind == "f":
        _, rest = _nearest_multiple(a, b)
        _, rest = _nearest_multiple(rest, b)  # a quotient of more than 24 bits needs a second round
    else:
        rest = a - tosa.intdiv(a, b) * b
    return tosa.select(_overshoots(rest, b), rest + b, rest)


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
