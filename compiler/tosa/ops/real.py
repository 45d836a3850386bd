"""Functions of real numbers that TOSA has no op for, to the precision of their dtype."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.graph import Op, Tensor
from tosakit.compiler.tosa.ops.control import custom


def series(x: Tensor, limit: float, coefficient: Callable[[int], float]) -> Tensor:
    """A power series, with as many terms as the dtype can tell apart for `abs(x) <= limit`."""
    negligible = float(np.finfo(x.dtype).eps) / 4
    count = next(n for n in itertools.count(2) if abs(coefficient(n)) * limit**n < negligible)
    total = x * coefficient(count - 1) + coefficient(count - 2)
    for n in reversed(range(count - 2)):
        total = total * x + coefficient(n)
    return total


@cache
def scaled_inverse_pi(bits: int) -> int:
    """`2 ** bits / π`, rounded down, by Machin's formula."""
    one = 1 << (bits + 64)

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range((bits + 64) // 4))

    return (one << bits) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


def is_square_root(op: Op) -> bool:
    exponent = op.operands[1].constant if op.name == "tosa.pow" else None
    return exponent is not None and bool(np.all(exponent == 0.5))


def is_softmax_term(x: Tensor) -> bool:
    """Whether `x` is `exp(a - reduce_max(a))`, and so at most 1."""
    match x.producer:
        case Op("tosa.exp", [Tensor(producer=Op("tosa.sub", [a, Tensor(producer=Op("tosa.reduce_max", [b]))]))]):
            return a == b
    return False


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
    return tosa.select((x - below > 0.5) | ((x - below >= 0.5) & odd), tosa.ceil(x), below)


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
    limits = np.finfo(a.dtype)
    underflows = tosa.minimum(abs(a), abs(b)) < float(limits.smallest_normal / limits.eps * 4)
    return tosa.select((abs(correction) < math.inf) & ~underflows, estimate + correction, estimate)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """C's `fmod`, which has the sign of `a` and is exact. In plain TOSA that would take hundreds of ops."""
    if a.constant is not None and b.constant is not None:
        with np.errstate(all="ignore"):
            return tosa.const(np.fmod(a.constant, b.constant))
    if b.constant is not None and np.all((np.frexp(np.abs(b.constant))[0] == 0.5) & (np.abs(b.constant) >= 1)):
        size, step = abs(a), abs(b)  # a power of two divides without rounding
        return negated_where(has_sign_bit(a), size - tosa.floor(size / step) * step)
    shape = sizes.broadcast_shapes(a.shape, b.shape)
    if 0 in shape:
        return tosa.full(shape, 0, a.dtype)
    return custom("remainder", [x.reshape((1,) * (len(shape) - x.rank) + x.shape) for x in (a, b)], [(shape, a.dtype)])[
        0
    ]


def opposes(rest: Tensor, b: Tensor) -> Tensor:
    return tosa.select(b < 0, rest > 0, rest < 0)


def floor_remainder(a: Tensor, b: Tensor) -> Tensor:
    """Python's `a % b`, which has the sign of `b`."""
    rest = remainder(a, b)
    return tosa.select(opposes(rest, b), rest + b, rest)


def floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Python's `a // b`: the floor of the true quotient, also where `a / b` rounds up to a whole number."""
    if a.dtype == np.float16:
        return tosa.cast(floor_quotient(tosa.cast(a, np.float32), tosa.cast(b, np.float32)), a.dtype)
    count, scale = round_half_even(a / b), _moderating(abs(b))
    rest = tosa.select(tosa.equal(count, 0), a, minus_product(a * scale, count, b * scale))
    count = tosa.select(opposes(rest, b), count - 1, count)
    return tosa.select(tosa.equal(abs(a), math.inf) & ~tosa.equal(b, 0), math.nan, count)


def _moderating(size: Tensor) -> Tensor:
    """A power of two that brings a number to where its square is far from overflow and from underflow."""
    exponent = np.finfo(size.dtype).maxexp
    limit, factor = 2.0 ** (exponent * 3 // 8), 2.0 ** (exponent * 11 // 16)
    return tosa.select(size > limit, 1 / factor, tosa.select(size < 1 / limit, tosa.const(factor, size.dtype), 1))


def hypot(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == np.float16:
        return tosa.cast(hypot(tosa.cast(a, np.float32), tosa.cast(b, np.float32)), a.dtype)
    a, b = abs(a), abs(b)
    scale = _moderating(tosa.maximum(a, b))
    x, y = a * scale, b * scale
    return tosa.select(tosa.equal(a, math.inf) | tosa.equal(b, math.inf), math.inf, tosa.sqrt(x * x + y * y) / scale)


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


def sinh(x: Tensor) -> Tensor:
    grown = expm1(abs(x))
    return negated_where(x < 0, (grown + tosa.select(grown > 1e18, 1, grown / (grown + 1))) * 0.5)


def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    moderate = log1p(size + size * size / (tosa.sqrt(size * size + 1) + 1))
    return negated_where(x < 0, tosa.select(size > 1e9, tosa.log(size) + math.log(2), moderate))


def acosh(x: Tensor) -> Tensor:
    moderate = log1p(x - 1 + tosa.sqrt(x - 1) * tosa.sqrt(x + 1))
    return tosa.select(x > 1e9, tosa.log(x) + math.log(2), moderate)


def cosh(x: Tensor) -> Tensor:
    return (tosa.exp(x) + tosa.exp(-x)) * 0.5


def atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) * 0.5


def tan(x: Tensor) -> Tensor:
    return negated_where(x < 0, tosa.sin(abs(x)) / tosa.cos(x))  # keeps small angles precise


def asin(x: Tensor) -> Tensor:
    return atan2(x, tosa.sqrt((1 - x) * (1 + x)))


def acos(x: Tensor) -> Tensor:
    return atan2(tosa.sqrt((1 - x) * (1 + x)), x)


def atan(x: Tensor) -> Tensor:
    return atan2(x, tosa.const(1, x.dtype))
