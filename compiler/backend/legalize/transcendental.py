"""Transcendental functions where IREE's approximations fall short: all in float64, and sines in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev

from tosakit.compiler import tosa
from tosakit.compiler.backend.legalize.registry import legalizes
from tosakit.compiler.tosa import Op, Tensor, real

# Constants as sums of short parts, so that a whole multiple of each part but the last is exact.
_LOG_2 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)
_PI = (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16)
_PI_FLOAT32 = (3.140625, 2**-10, -75 * 2**-23, math.pi - 3.140625 - 2**-10 + 75 * 2**-23)
_EXP_RANGE = 750  # beyond it the result is zero or infinite
_HALF_EXPONENTS = 542
_ERF_RANGE = 6  # beyond it the result is 1
_ERF_DEGREE = 44


def _reduced(x: Tensor, count: Tensor, parts: tuple[float, ...]) -> Tensor:
    for part in parts:
        x = x - count * part
    return x


def _exp(x: Tensor) -> Tensor:
    """`2**n * exp(r)`. The power is applied in two halves, since it may lie outside the range of normal numbers."""
    x = tosa.clamp(x, -_EXP_RANGE, _EXP_RANGE)
    count = tosa.floor(tosa.select(real.is_nan(x), 0, x) / math.log(2) + 0.5)
    y = real.series(_reduced(x, count, _LOG_2), math.log(2) / 2, lambda n: 1 / math.factorial(n))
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
    if exponent.constant is not None and (exponent.constant == 0.5).all() and exponent.size <= base.size:
        return tosa.reciprocal(tosa.rsqrt(base))
    return tosa.select(tosa.equal(exponent, 0) | tosa.equal(base, 1), 1, _exp(exponent * _log(base)))


def _tanh(x: Tensor) -> Tensor:
    grown = real.expm1(tosa.clamp(x, -20, 20) * 2)
    return grown / (grown + 2)


def _sine(x: Tensor, shift: float) -> Tensor:
    """`sin(x + shift * pi)`. The clamp bites only where neighbouring numbers lie whole turns apart."""
    turns = tosa.floor(x / math.pi + (shift + 0.5))
    t = tosa.clamp(_reduced(x, turns - shift, _PI if x.dtype == np.float64 else _PI_FLOAT32), -2, 2)
    y = t * real.series(t * t, 2**2, lambda n: (-1) ** n / math.factorial(2 * n + 1))
    return real.negated_where(turns * 0.5 > tosa.floor(turns * 0.5), y)


@cache
def _erf_coefficients() -> list[float]:
    """Of `erf(x) / x`, which keeps the relative error small near zero."""
    ratio = np.vectorize(lambda x: math.erf(x) / x)
    return list(Chebyshev.interpolate(ratio, _ERF_DEGREE, (0, _ERF_RANGE)).coef)


def _erf(x: Tensor) -> Tensor:
    """Clenshaw's recurrence."""
    x = tosa.clamp(x, -_ERF_RANGE, _ERF_RANGE)
    twice = abs(x) * (4 / _ERF_RANGE) - 2
    first, *others = _erf_coefficients()
    current = previous = tosa.const(0, np.float64)
    for coefficient in reversed(others):
        current, previous = twice * current - previous + coefficient, current
    return tosa.clamp(x * (twice * current * 0.5 - previous + first), -1, 1)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "tosa.exp": _exp,
    "tosa.log": _log,
    "tosa.pow": _pow,
    "tosa.tanh": _tanh,
    "tosa.sigmoid": lambda x: tosa.reciprocal(_exp(-x) + 1),
    "tosa.sin": lambda x: _sine(x, 0),
    "tosa.cos": lambda x: _sine(x, 0.5),
    "tosa.erf": _erf,
}


@legalizes(*_FUNCTIONS)
def in_full_precision(op: Op) -> Tensor | None:
    """IREE's float32 sine loses a digit for each digit of the angle, and rotary embeddings have large angles."""
    if op.result.dtype != np.float64 and (op.result.dtype != np.float32 or op.name not in ("tosa.sin", "tosa.cos")):
        return None
    return tosa.broadcast_to(_FUNCTIONS[op.name](*op.operands), op.result.shape)
