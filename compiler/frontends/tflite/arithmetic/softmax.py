"""Softmax and its logarithm over the last axis, in LiteRT's integer arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import fixed_point, tables
from tosakit.compiler.frontends.tflite.arithmetic.fixed_point import Q32, high_product, rounding_shift
from tosakit.compiler.frontends.tflite.arithmetic.scaling import (
    Multiplier,
    centred,
    multiply,
    round_half_away,
    saturate,
)
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.types import Array, DType

_LOGIT_BITS, _SUM_BITS = 5, 12  # integer bits


@dataclass(frozen=True)
class _Gaps:
    """What follows from the 256 distances that an int8 value can have from its row's maximum."""

    logits: Array  # Q5
    exponentials: Array  # Q0
    radius: int  # beyond it, a value counts for nothing
    steps_per_logit: float

    @classmethod
    def of(cls, scale: float) -> _Gaps:
        fraction, exponent = np.frexp(min(scale * 2 ** (31 - _LOGIT_BITS), 2**31 - 1))
        mantissa = int(round_half_away(fraction * 2**31))
        mantissa, exponent = mantissa >> (mantissa >> 31), max(int(exponent) + (mantissa >> 31), 0)
        radius = (2**_LOGIT_BITS - 1) << (31 - _LOGIT_BITS) >> exponent
        gaps = np.arange(256)
        logits = high_product(tosa.const(-np.minimum(gaps, radius) << exponent, np.int32), mantissa)
        exponentials = Q32.exp_of_negative(logits, _LOGIT_BITS).numpy() * (gaps <= radius)
        return cls(logits.numpy(), exponentials, radius, 2 ** (31 - exponent) / max(mantissa, 1))


def _below_maximum(x: Tensor) -> Tensor:
    return centred(tosa.reduce_max(x, -1, keepdims=True), 0) - centred(x, 0)


def _total(exponentials: Tensor) -> Tensor:
    return tosa.reduce_sum(tosa.arithmetic_right_shift(exponentials, _SUM_BITS, round=True), -1, keepdims=True)


def _saturated_total(exponentials: Tensor) -> Tensor:
    """A long, flat row would wrap around. Each of its shares rounds to zero in 8 bits, whatever the exact sum."""
    bits = sizes.high(exponentials.shape[-1]).bit_length()
    if bits <= _SUM_BITS:
        return _total(exponentials)
    coarse = tosa.reduce_sum(exponentials >> bits, -1, keepdims=True)
    return tosa.select(coarse >> 31 - bits >= 2 ** (_SUM_BITS - 1), fixed_point.INT32_MAX, _total(exponentials))


def softmax_int8(x: Tensor, scale: float, dtype: DType) -> Tensor:
    """`scale` includes beta. The result spans all of `dtype`."""
    exponentials = tosa.take(_Gaps.of(scale).exponentials, _below_maximum(x))
    total = _saturated_total(exponentials) if dtype == np.int8 else _total(exponentials)
    inverse, magnitude = fixed_point.reciprocal(total, _SUM_BITS)
    shift = magnitude + (31 - 8 * dtype.itemsize)
    halves = high_product(exponentials, inverse) >> tosa.minimum(shift - 1, 31)
    return saturate((halves + 1) >> 1, dtype, np.iinfo(dtype).min)


def softmax_int16(x: Tensor, scale: float) -> Tensor:
    """Two interpolated tables: `exp` on [-10, 0] and `1 / (1 + x)` on [0, 1]."""
    exp_knots = tables.interpolation_table(np.exp, -10.0, 0.0, 32768)
    inverse_knots = tables.interpolation_table(lambda v: 1 / (1 + v), 0.0, 1.0, 32768)
    logits = multiply(-_below_maximum(x), Multiplier.of(scale / (10 / 65535)))
    exponentials = tables.interpolate(saturate(logits, np.int16, 32767), exp_knots)
    total = tosa.reduce_sum(exponentials, -1, keepdims=True)
    zeros = tosa.clz(total)
    normal = tosa.arithmetic_right_shift(total << zeros - 1, 14, round=True)
    inverse = tables.interpolate(saturate(normal, np.int16, -(3 << 15)), inverse_knots)
    return saturate((((exponentials * inverse) >> 30 - zeros) + 1) >> 1, np.int16)


def log_softmax_int8(x: Tensor, scale: float) -> Tensor:
    """The result has a scale of 1/16 and a zero point of 127."""
    table, gaps = _Gaps.of(scale), _below_maximum(x)
    log_total = fixed_point.log_of_sum(_total(tosa.take(table.exponentials, gaps)))
    reach = -multiply(log_total + fixed_point.INT32_MIN, Multiplier.of(table.steps_per_logit))
    counts = gaps < tosa.minimum(reach, table.radius + 1)
    logits = tosa.take(table.logits, tosa.select(counts, gaps, 0))
    steps = rounding_shift(logits - log_total, 31 - _LOGIT_BITS - 4)
    return tosa.select(counts, saturate(steps, np.int8, 127), -128)
