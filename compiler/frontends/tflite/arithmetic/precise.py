"""Scaling an accumulator by a double, as LiteRT's FULLY_CONNECTED does, in int32 arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Affine, Multiplier, multiply, round_half_away, saturate
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array

_DIGIT_BITS = 14  # so that a few products of two digits add up within an int32
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1
_FRACTION_DIGITS = 5
_MAX_SCALE = 2.0**17  # from here on, any accumulator but zero saturates


def scale_accumulator(accumulator: Tensor, scales: Array, bound: Array, target: Affine) -> Tensor:
    """`round(accumulator * scales)` with ties away from zero. No accumulator exceeds `bound` in magnitude.

    One RESCALE does it if some 31-bit multiplier steps from each output value to the next at the
    same accumulators as the double does.
    """
    multiplier = _equivalent_multiplier(scales, bound) if target.dtype == np.int8 else None
    if multiplier is None:
        return scale_wide(accumulator >> 8, accumulator & 255, scales, target)
    return multiply(accumulator, multiplier, target.dtype, output_zp=target.zero_point, rounding="SINGLE_ROUND")


def _equivalent_multiplier(scales: Array, bound: Array) -> Multiplier | None:
    nearest = Multiplier.of(scales)
    mantissas = nearest.mantissa.copy()
    bounds = np.broadcast_to(bound if scales.size > 1 else bound.max(), scales.shape)
    ties = np.arange(-255, 255) + 0.5
    for channel, (scale, limit, exponent) in enumerate(zip(scales, bounds, nearest.exponent, strict=True)):
        # Rounding can differ only for the accumulator nearest to a tie.
        probes = np.clip(np.rint(ties / max(scale, 2.0**-40)), -limit, limit).astype(np.int64)
        candidates = np.clip(mantissas[channel] + np.array([0, 1, -1]), 0, 2**31 - 1)
        products = (candidates[:, None] * probes + (1 << 30 - exponent)) >> 31 - exponent
        agrees = (products == round_half_away(probes * scale)).all(axis=1)
        if not agrees.any():
            return None
        mantissas[channel] = candidates[agrees.argmax()]
    return Multiplier(mantissas, nearest.exponent)


def scale_wide(high: Tensor, low_byte: Tensor, scales: Array, target: Affine) -> Tensor:
    """`round((256 * high + low_byte) * scales)` by long multiplication."""
    # A shade more than the scale sends a tie away from zero on either side.
    unit = 2 ** (_DIGIT_BITS * _FRACTION_DIGITS)
    fixed = [math.floor(math.nextafter(min(scale, _MAX_SCALE), math.inf) * unit) + 1 for scale in scales.tolist()]
    places = range(0, max(fixed).bit_length(), _DIGIT_BITS)
    factor = [np.array([number >> place & _DIGIT_MASK for number in fixed], np.int32) for place in places]
    digits = [
        low_byte | (high & 63) << 8,
        (high >> 6) & _DIGIT_MASK,
        high >> 6 + _DIGIT_BITS,
    ]
    whole = _rounded_product(digits, factor)
    y = whole.pop()
    for digit in reversed(whole):
        y = (tosa.clamp(y, -(1 << 16), 1 << 16) << _DIGIT_BITS) + digit
    return saturate(y, target.dtype, target.zero_point)


def _rounded_product(digits: Sequence[Tensor], factor: Sequence[Array]) -> list[Tensor]:
    """The digits above the point, lowest first. Only the last is signed."""
    whole, carry = [], tosa.const(0)
    for place in range(max(len(digits) + len(factor) - 1, _FRACTION_DIGITS)):
        for i, digit in enumerate(digits):
            if 0 <= place - i < len(factor):
                carry = carry + digit * factor[place - i]
        if place >= _FRACTION_DIGITS:
            whole.append(carry & _DIGIT_MASK)
        carry = tosa.arithmetic_right_shift(carry, _DIGIT_BITS, round=place == _FRACTION_DIGITS - 1)
    return [*whole, carry]
