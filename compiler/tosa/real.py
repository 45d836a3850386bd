"""Functions of real numbers that TOSA has no op for, to the precision of their dtype."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.graph import Tensor


def series(x: Tensor, limit: float, coefficient: Callable[[int], float]) -> Tensor:
    """A power series, with as many terms as the dtype can tell apart for `abs(x) <= limit`."""
    negligible = float(np.finfo(x.dtype).eps) / 4
    count = next(n for n in itertools.count(2) if abs(coefficient(n)) * limit**n < negligible)
    total = x * coefficient(count - 1) + coefficient(count - 2)
    for n in reversed(range(count - 2)):
        total = total * x + coefficient(n)
    return total


def is_nan(x: Tensor) -> Tensor:
    return ~tosa.equal(x, x)


def has_sign_bit(x: Tensor) -> Tensor:
    """True for -0.0 as well."""
    return (x < 0) | (tosa.reciprocal(x) < 0) if x.dtype.kind == "f" else x < 0


def negated_where(condition: Tensor, x: Tensor) -> Tensor:
    return tosa.select(condition, -x, x)


def round_half_even(x: Tensor) -> Tensor:
    below = tosa.floor(x)
    odd = below * 0.5 > tosa.floor(below * 0.5)
    return tosa.select((x - below > 0.5) | ((x - below >= 0.5) & odd), below + 1, below)


def minus_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`x - a * b` without the rounding of the product. Each partial product is exact, fused or not.

    NaN if a number is so large that splitting it overflows: within 4096 of the largest float32.
    """

    def halves(value: Tensor) -> tuple[Tensor, Tensor]:
        spread = value * 2.0 ** math.ceil((np.finfo(x.dtype).nmant + 1) / 2) + value
        high = spread - (spread - value)
        return high, value - high

    for left, right in itertools.product(halves(a), halves(b)):
        x = x - left * right
    return x


def exact_quotient(a: Tensor, b: Tensor) -> Tensor:
    """TOSA multiplies by the reciprocal, which makes 41 / 41 less than 1. One Newton step repairs that."""
    inverse = tosa.reciprocal(b)
    estimate = a * inverse
    correction = minus_product(a, estimate, b) * inverse
    return tosa.select(abs(correction) < math.inf, estimate + correction, estimate)


def expm1(x: Tensor) -> Tensor:
    return tosa.select(abs(x) < 0.5, x * series(x, 0.5, lambda n: 1 / math.factorial(n + 1)), tosa.exp(x) - 1)


def log1p(x: Tensor) -> Tensor:
    """The second factor undoes the rounding of `1 + x`."""
    total = x + 1
    corrected = tosa.log(total) * tosa.select(abs(x) < 1, x / (total - 1), 1)
    return tosa.select(tosa.equal(total, 1), x, corrected)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """Folded to an angle within π/8 of zero, where the series is short."""
    low, high = tosa.minimum(abs(y), abs(x)), tosa.maximum(abs(y), abs(x))
    ratio = tosa.select(tosa.equal(low, high), tosa.cast(high > 0, x.dtype), low / high)
    far = ratio > math.tan(math.pi / 8)
    t = tosa.select(far, (ratio - 1) / (ratio + 1), ratio)
    angle = t * series(t * t, math.tan(math.pi / 8) ** 2, lambda n: (-1) ** n / (2 * n + 1))
    angle = tosa.select(far, angle + math.pi / 4, angle)
    angle = tosa.select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return negated_where(has_sign_bit(y), tosa.select(has_sign_bit(x), math.pi - angle, angle))
