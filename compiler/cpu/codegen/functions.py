"""Transcendental functions on vectors of float32, each within a few units in the last place.

The coefficients are minimax fits of the relative error, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tosakit.compiler.cpu.codegen.value import F32, I32, Value

_EXP = (1, 1, 0.499999934, 0.166665206, 0.041668388, 0.0083687156, 0.00138145989)  # on ±ln(2)/2
_TANH = (  # tanh(x)/x as a ratio of polynomials in x², on ±9
    (1, 0.133810281, 0.00349559096, 2.06091257e-05, 1.33547154e-08),
    (1, 0.467143437, 0.0258769932, 0.000328563932, 7.77658169e-07),
)
_ERF = (  # the same for erf, on ±4
    (1.12837914, 0.193545248, 0.0531017739, 0.00388335335, 0.00028456635, 1.98678385e-06),
    (1, 0.504857566, 0.11535008, 0.0152072691, 0.00118557389, 3.74202143e-05),
)
_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_SMALLEST_NORMAL = 2.0**-126


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def exp(x: Value) -> Value:
    """Scaling by half the power reaches the largest results, and makes those below 2e-38 zero."""
    bounded = x.at_least(math.log(_SMALLEST_NORMAL)).at_most(89)
    rounded = bounded.multiply_add(1 / math.log(2), _ROUNDER)
    whole = rounded - _ROUNDER
    rest = whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, bounded))
    half_power = ((rounded.bitcast(I32) + 126) << 23).bitcast(F32)
    return _polynomial(rest, [2 * coefficient for coefficient in _EXP]) * half_power


def log(x: Value) -> Value:
    is_tiny = x < _SMALLEST_NORMAL
    bits = is_tiny.select(x * 2.0**24, x).bitcast(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # which leaves a mantissa between the square roots of 1/2 and 2
    mantissa = (bits - (exponent << 23)).bitcast(F32)
    s = (mantissa - 1) / (mantissa + 1)
    whole = exponent.convert(F32) - is_tiny.select(x.like(24), 0)
    series = s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    y = whole.multiply_add(_LN2_HIGH, whole.multiply_add(_LN2_LOW, series))
    y = (x < math.inf).select(y, x)
    return x.equals(0).select(x.like(-math.inf), (x < 0).select(x.like(math.nan), y))


def _odd_ratio(x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """For a function that is 1, as far as float32 can tell, beyond `limit`."""
    square = x * x
    y = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    return (square > limit**2).select(x, y).at_least(-1).at_most(1)


def tanh(x: Value) -> Value:
    return _odd_ratio(x, 9, *_TANH)


def erf(x: Value) -> Value:
    return _odd_ratio(x, 4, *_ERF)


def sigmoid(x: Value) -> Value:
    return x.like(1) / (exp(x.apply("fneg")) + 1)
