"""Transcendental functions on vectors of float32, each within a few units in the last place.

Coefficients come lowest power first. Those written as numbers are minimax fits of the relative error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler.cpu.codegen.value import F32, F64, I32, I64, Value
from tosakit.compiler.tosa.ops.real import scaled_inverse_pi

_EXP = (1, 1, 0.499999934, 0.166665206, 0.041668388, 0.0083687156, 0.00138145989)  # on ±ln(2)/2
_TANH = (  # tanh(x)/x as a ratio of polynomials in x², on ±9
    (1, 0.133810281, 0.00349559096, 2.06091257e-05, 1.33547154e-08),
    (1, 0.467143437, 0.0258769932, 0.000328563932, 7.77658169e-07),
)
_ERF = (  # the same for erf, on ±4
    (1.12837914, 0.193545248, 0.0531017739, 0.00388335335, 0.00028456635, 1.98678385e-06),
    (1, 0.504857566, 0.11535008, 0.0152072691, 0.00118557389, 3.74202143e-05),
)
_WIDE_EXP = [1 / math.factorial(n) for n in range(9)]
_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]  # of πx, on ±1/2
_MODERATE_ANGLE = 2.0**24
_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = (
    1.5 * 2**23 + 126
)  # adding this leaves the nearest integer n in the low bits, as the exponent of 2 ** (n - 1)
_SMALLEST_NORMAL = 2.0**-126


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _exp_parts(bounded: Value, rounder: Value | float, factor: float = 1) -> tuple[Value, Value]:
    """`exp(x)` as a number near `factor`, and half a power of two. With a rounder that is 1 more, the whole power."""
    rounded = bounded.multiply_add(1 / math.log(2), rounder)
    whole = rounded - rounder
    rest = whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, bounded))
    return _polynomial(rest, [factor * coefficient for coefficient in _EXP]), (rounded.bitcast(I32) << 23).bitcast(F32)


def exp(x: Value) -> Value:
    """The largest results have a power of two that float32 lacks, and for the smallest it lacks half of that."""
    is_small = x.bitcast(I32) < 0
    near_one, power = _exp_parts(x.at_least(-88).at_most(89), is_small.select(x.like(_ROUNDER + 1), _ROUNDER))
    return near_one * is_small.select(x.like(1), 2) * power


def exp_of_negative(x: Value) -> Value:
    """The same bits in fewer steps, for a softmax."""
    near_one, power = _exp_parts(x.at_least(-88), _ROUNDER + 1)
    return near_one * power


def _split(x: Value) -> tuple[Value, Value]:
    """A positive number's exponent, and a mantissa between the square roots of 1/2 and 2."""
    is_tiny = x < _SMALLEST_NORMAL
    bits = is_tiny.select(x * 2.0**24, x).bitcast(I32)
    exponent = (bits - 0x3F3504F3) >> 23
    return exponent.convert(F32) - is_tiny.select(x.like(24), 0), (bits - (exponent << 23)).bitcast(F32)


def _log_near_one(x: Value, terms: int) -> Value:
    s = (x - 1) / (x + 1)
    return s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(terms)])


def log(x: Value) -> Value:
    whole, mantissa = _split(x)
    y = whole.multiply_add(_LN2_HIGH, whole.multiply_add(_LN2_LOW, _log_near_one(mantissa, 5)))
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
    near_two, half_power = _exp_parts(x.apply("fneg").at_least(-80).at_most(89), _ROUNDER, 2)
    return x.like(1) / near_two.multiply_add(half_power, 1)


def power(base: Value, exponent: Value) -> Value:
    """C's `pow`. It works in float64, since the logarithm's error is multiplied by as much as 88."""
    size = base.call("fabs")
    whole, mantissa = _split(size)
    whole = (size < math.inf).select(size.equals(0).select(size.like(-math.inf), whole), size)
    logarithm = whole.convert(F64).multiply_add(math.log(2), _log_near_one(mantissa.convert(F64), 7))
    wide = (logarithm * exponent.convert(F64)).at_least(-200).at_most(200)
    count = (wide * (1 / math.log(2))).call("roundeven")
    scale = ((count + (2.0**52 + 1023)).bitcast(I64) << 52).bitcast(F64)
    y = (_polynomial(count.multiply_add(-math.log(2), wide), _WIDE_EXP) * scale).convert(F32)
    y = (size.equals(1) & exponent.compare("ord", exponent)).select(y.like(1), y)
    is_whole, is_even = (value.call("floor").equals(value) for value in (exponent, exponent * 0.5))
    y = (is_whole & (is_even ^ 1)).select(y.call("copysign", base), y)
    y = ((base < 0) & (size < math.inf) & (is_whole ^ 1)).select(y.like(math.nan), y)
    return (exponent.equals(0) | base.equals(1)).select(y.like(1), y)


def _inverse_pi(count: int) -> list[float]:
    """Numbers that add up to 1/π. All but the last are so short that their product with a float32 is exact."""
    bits = 29 * count + 53
    rest, pieces = scaled_inverse_pi(bits), []
    for number in range(1, count):
        piece, rest = divmod(rest, 1 << (bits - 29 * number))
        pieces.append(math.ldexp(piece, -29 * number))
    return [*pieces, math.ldexp(rest, -bits)]


def _half_turns(x: Value, shift: float, pieces: int) -> Value:
    """`x / π + shift` in float64, without its whole turns. They are dropped early, so no digit is lost to them."""

    def within_one(value: Value) -> Value:
        return (value * 0.5).call("roundeven").multiply_add(-2, value)

    first, *middle, last = (x * piece for piece in _inverse_pi(pieces))
    total = within_one(first) + shift
    for product in middle:
        total = within_one(total + within_one(product))
    return total + last


def sine(x: Value, shift: float = 0) -> Value:
    """`sin(x + shift * π)`. Only a vector that holds a huge angle takes the long way, through all the digits of π."""
    code, wide = x.code, x.convert(F64)
    turns = [_half_turns(wide, shift, 2)]
    is_huge = x.call("fabs") > _MODERATE_ANGLE
    for _ in code.loop(0, is_huge.any(), carrying=turns):
        turns[0] = is_huge.select(_half_turns(wide, shift, 7), turns[0])
    t = (turns[0].call("fabs") > 0.5).select(wide.like(1).call("copysign", turns[0]) - turns[0], turns[0])
    y = (t * _polynomial(t * t, _SINE)).convert(F32)
    return y if shift else x.equals(0).select(x, y)


def remainder(a: Value, b: Value) -> Value:
    """C's `fmod` in either width, by long division: each step is exact."""
    limits, integer = np.finfo(a.dtype), I32 if a.dtype == F32 else I64
    size, step = a.call("fabs"), b.call("fabs")
    is_defined = (size < math.inf) & (step >= float(limits.smallest_normal))
    gap = (size.bitcast(integer) >> limits.nmant) - (step.bitcast(integer) >> limits.nmant)
    gap = is_defined.select(gap.at_least(0), 0)
    state = [size, (step.bitcast(integer) + (gap << limits.nmant)).bitcast(a.dtype)]
    for _ in a.code.loop(0, a.code.index(gap.fold(Value.at_least)) + 1, carrying=state):
        rest, multiple = state
        state[:] = [(rest >= multiple).select(rest - multiple, rest), (multiple * 0.5).at_least(step)]
    return is_defined.select(state[0].call("copysign", a), math.nan)
