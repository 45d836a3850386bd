"""Transcendental functions as series, which is how float64 has them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.backend.rules import expands
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Array, DType
from tosakit.compiler.tosa.ops import extensions, real

_LOG_2 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)  # a whole multiple of the first part is exact
_PIECES = 7
_EXP_RANGE = 750  # beyond it the result is zero or infinite
_HALF_EXPONENTS = 542
_ERF_RANGE = 6  # beyond it the result is 1
_ERF_DEGREE = 36


def _exp(x: Tensor) -> Tensor:
    """`2**n * exp(r)`. The power is applied in two halves, since it may lie outside the range of normal numbers."""
    x = tosa.clamp(x, -_EXP_RANGE, _EXP_RANGE)
    count = tosa.floor(tosa.select(real.is_nan(x), 0, x) / math.log(2) + 0.5)
    y = real.series(x - count * _LOG_2[0] - count * _LOG_2[1], math.log(2) / 2, lambda n: 1 / math.factorial(n))
    powers, whole = 2.0 ** np.arange(-_HALF_EXPONENTS, _HALF_EXPONENTS + 1), tosa.cast(count, np.int32)
    for exponent in (whole >> 1, whole - (whole >> 1)):
        y = y * tosa.take(powers, exponent + _HALF_EXPONENTS)
    return y


def _log(x: Tensor) -> Tensor:
    """Powers of two are divided out until the rest is near 1, where the series of atanh is short."""
    rest, count = x, tosa.const(0, np.float64)
    for bits in (512, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1):
        high, low = rest > 2.0 ** (bits - 0.5), rest < 2.0 ** (0.5 - bits)
        rest = tosa.select(high, rest * 2.0**-bits, tosa.select(low, rest * 2.0**bits, rest))
        count = tosa.select(high, count + bits, tosa.select(low, count - bits, count))
    t = (rest - 1) / (rest + 1)
    y = t * real.series(t * t, 0.03, lambda n: 2 / (2 * n + 1)) + count * math.log(2)
    return tosa.select(x > 0, tosa.select(x < math.inf, y, x), tosa.select(tosa.equal(x, 0), x - math.inf, math.nan))


def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    return tosa.select(tosa.equal(exponent, 0) | tosa.equal(base, 1), 1, _exp(exponent * _log(base)))


def _tanh(x: Tensor) -> Tensor:
    grown = real.expm1(tosa.clamp(x, -20, 20) * 2)
    return grown / (grown + 2)


@cache
def _half_turns_by_exponent(dtype: DType) -> Array:
    """`[piece, e]`: short numbers that add up to `2 ** e / π`, less what is whole turns for any mantissa."""
    limits = np.finfo(dtype)
    digits, width = limits.nmant + 1, (limits.nmant + 1) // 2
    bits = limits.maxexp + _PIECES * width
    inverse, table = real.scaled_inverse_pi(bits), np.zeros((_PIECES, limits.maxexp), dtype)
    for piece, exponent in np.ndindex(table.shape):
        lowest = digits - (piece + 1) * width
        table[piece, exponent] = math.ldexp((inverse >> (bits - exponent + lowest)) % (1 << width), lowest)
    return table


def _sine(x: Tensor, shift: float) -> Tensor:
    """`sin(x + shift * π)`. Half a mantissa times a piece of `1 / π` is exact, so no angle is too large."""
    limits, size = np.finfo(x.dtype), abs(x)
    bits, bias = extensions.bitcast(size, f"i{x.dtype.itemsize}"), limits.maxexp - 1
    mantissa = bits & (1 << limits.nmant) - 1 | bias << limits.nmant
    high = extensions.bitcast(mantissa & -1 << (limits.nmant + 1) // 2, x.dtype)
    low = extensions.bitcast(mantissa, x.dtype) - high
    exponent = tosa.cast((bits >> limits.nmant) - bias, np.int32)
    pieces = [tosa.take(row, exponent) for row in _half_turns_by_exponent(x.dtype)]
    terms = [half * piece for piece in pieces for half in (high, low)]

    def within_one(value: Tensor) -> Tensor:
        return value - tosa.floor(value * 0.5 + 0.5) * 2

    turns = tosa.const(shift, x.dtype)
    for term in terms[:5]:  # the rest are far less than a turn
        turns = within_one(turns + within_one(term))
    whole = tosa.floor(turns + 0.5)
    angle = sum(terms[5:], turns - whole) * math.pi
    t = tosa.select(size < 1, math.pi / 2 - size if shift else size, tosa.select(tosa.equal(whole, 0), angle, -angle))
    y = tosa.clamp(t * real.series(t * t, 1.6**2, lambda n: (-1) ** n / math.factorial(2 * n + 1)), -1, 1)
    y = tosa.select(size < math.sqrt(limits.eps) / 2, 1 if shift else x, y if shift else real.negated_where(x < 0, y))
    return tosa.select(size < math.inf, y, math.nan)


@cache
def _erf_coefficients() -> list[float]:
    """Chebyshev's, of `1 - erf(x)` from 1 on. NumPy's `interpolate` would lose a digit to rounding."""
    count = _ERF_DEGREE + 1
    cosines = np.cos(np.outer(range(count), range(1, 2 * count, 2)) % (4 * count) * (np.pi / (2 * count)))
    values = np.array([math.erfc(1 + (node + 1) * (_ERF_RANGE - 1) / 2) for node in cosines[1]])
    return [math.fsum(row * values) * (2 if degree else 1) / count for degree, row in enumerate(cosines)]


def _erf(x: Tensor) -> Tensor:
    """Clenshaw's recurrence, and near zero Taylor's series."""
    x = tosa.clamp(x, -_ERF_RANGE, _ERF_RANGE)
    twice = (abs(x) - 1) * (4 / (_ERF_RANGE - 1)) - 2
    first, *others = _erf_coefficients()
    current = previous = tosa.const(0, np.float64)
    for coefficient in reversed(others):
        current, previous = twice * current - previous + coefficient, current
    near = real.series(x * x, 1, lambda n: 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)))
    far = 1 - tosa.clamp(twice * current * 0.5 - previous + first, 0)
    return tosa.select(abs(x) < 1, x * near, real.negated_where(x < 0, far))


SERIES: dict[str, Callable[..., Tensor]] = {
    "tosa.exp": _exp,
    "tosa.log": _log,
    "tosa.pow": _pow,
    "tosa.tanh": _tanh,
    "tosa.sigmoid": lambda x: tosa.reciprocal(_exp(-x) + 1),
    "tosa.sin": lambda x: _sine(x, 0),
    "tosa.cos": lambda x: _sine(x, 0.5),
    "tosa.erf": _erf,
}


@expands(*SERIES)
def in_float64(op: Op) -> Tensor | None:
    if op.result.dtype != np.float64 or real.is_square_root(op):
        return None
    return tosa.broadcast_to(SERIES[op.name](*op.operands), op.result.shape)
