"""The fixed-point functions of gemmlowp, which LiteRT's softmax, LSTM and norms are defined by.

Numbers are raw int32 tensors. Qn has n integer bits, and the rest but the sign for the fraction.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor, TensorLike

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def rounding_shift(x: Tensor, bits: Tensor | int) -> Tensor:
    """`x / 2 ** bits` for 0 to 31 bits, with ties rounded away from zero."""
    if isinstance(bits, int):
        return tosa.arithmetic_right_shift(x + (x >> 31), bits, round=True) if bits else x
    last = tosa.minimum(bits, 1)
    return (((x + (x >> 31) * last) >> (bits - last)) + last) >> last


def high_product(a: TensorLike, b: TensorLike) -> Tensor:
    """The rounded top half of `2 * a * b`: Qm times Qn gives Q(m + n)."""
    return tosa.mul(a, b, shift=31)


def multiply_dynamic(x: Tensor, mantissa: TensorLike, exponent: Tensor) -> Tensor:
    """`scaling.multiply` for a multiplier that is computed at run time."""
    return rounding_shift(high_product(x << tosa.maximum(exponent, 0), mantissa), tosa.clamp(-exponent, 0, 31))


@dataclass(frozen=True)
class Format:
    """Arithmetic on numbers of 16 or 32 bits."""

    bits: int

    @property
    def one(self) -> int:
        """Q0 stops just short of 1."""
        return (1 << self.bits - 1) - 1

    def constant(self, value: float, integer_bits: int = 0) -> int:
        return round(value * 2 ** (self.bits - 1 - integer_bits))

    def times(self, a: TensorLike, b: TensorLike) -> Tensor:
        return tosa.mul(a, b, shift=self.bits - 1)

    def shift_left(self, x: Tensor, bits: int) -> Tensor:
        """Saturating."""
        limit = self.one >> bits
        return tosa.select(x > limit, self.one, tosa.maximum(x, -limit - 1) << bits)

    def exp_of_negative(self, x: Tensor, integer_bits: int) -> Tensor:
        """Q0. A polynomial covers the last quarter, and each higher bit of `x` contributes a constant factor."""
        fraction_bits = self.bits - 1 - integer_bits
        quarter = 1 << fraction_bits - 2
        remainder = (x & quarter - 1) - quarter
        y = self._exp_of_last_quarter(remainder << integer_bits)
        quarters = remainder - x
        for power in range(-2, min(integer_bits, 5)):
            factor = self.constant(math.exp(-(2.0**power)))
            y = tosa.select((quarters & 1 << fraction_bits + power) > 0, self.times(y, factor), y)
        if integer_bits > 5:
            y = tosa.select(x < self.constant(-32, integer_bits), 0, y)
        return tosa.select(tosa.equal(x, 0), self.one, y)

    def _exp_of_last_quarter(self, x: Tensor) -> Tensor:
        """Taylor's series of degree 4 around -1/8."""
        t = x + self.constant(1 / 8)
        square = self.times(t, t)
        higher = self.times(rounding_shift(self.times(square, square), 2) + self.times(square, t), self.constant(1 / 3))
        centre = self.constant(math.exp(-1 / 8))
        rise = self.times(centre, t + rounding_shift(higher + square, 1))
        return tosa.minimum(rise, self.one - centre) + centre

    def _two_over_one_plus(self, x: Tensor) -> Tensor:
        """Q2, by three steps of Newton's method, for `x` in Q0 and not negative."""
        half = (x >> 1) + self.constant(0.5)
        y = self.times(half, self.constant(-32 / 17, 2)) + self.constant(48 / 17, 2)
        for _ in range(3):
            y = y + (self.times(y, self.constant(1, 2) - self.times(half, y)) << 2)
        return y

    def one_over_one_plus(self, x: Tensor) -> Tensor:
        return self.shift_left(self._two_over_one_plus(x), 1)

    def logistic(self, x: Tensor, integer_bits: int) -> Tensor:
        upper = self.one_over_one_plus(self.exp_of_negative(-abs(x), integer_bits))
        return tosa.select(x > 0, upper, tosa.select(x < 0, self.one - upper, self.constant(0.5)))

    def tanh(self, x: Tensor, integer_bits: int) -> Tensor:
        exponential = self.exp_of_negative(-abs(x), integer_bits + 1)  # one more integer bit doubles x
        upper = self.shift_left(self._two_over_one_plus(exponential) - self.constant(1, 2), 2)
        return tosa.select(x > 0, upper, tosa.select(x < 0, -upper, 0))


Q16, Q32 = Format(16), Format(32)


def reciprocal(x: Tensor, integer_bits: int) -> tuple[Tensor, Tensor]:
    """For positive `x`, a Q0 mantissa and `n` such that `1 / x` is `mantissa / 2 ** n`."""
    zeros = tosa.clz(x)
    return Q32.one_over_one_plus((x << (zeros & 31)) & INT32_MAX), integer_bits - zeros


def inverse_sqrt(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mantissa and exponent of `1 / sqrt(x)` for an integer `x`. Zero counts as one."""
    pairs = ((tosa.clz(tosa.maximum(x, 1)) - 1) >> 1) - 1  # what brings x into [2 ** 27, 2 ** 29)
    normal = tosa.select(pairs < 0, x >> 2, x << tosa.maximum(pairs * 2, 0))
    half = rounding_shift(normal >> 1, 1)
    y = tosa.const(Q32.constant(1, 3))
    for _ in range(5):  # Newton's method in Q3
        cube = Q32.shift_left(high_product(high_product(y, y), y), 6)
        y = Q32.shift_left(high_product(y, Q32.constant(1.5, 3)) - high_product(half, cube), 3)
    exponent = pairs - 11
    mantissa = high_product(y, Q32.constant(math.sqrt(0.5))) << tosa.maximum(exponent, 0)
    return tosa.select(x > 1, mantissa, INT32_MAX), tosa.select(x > 1, tosa.minimum(exponent, 0), 0)


def log_of_sum(x: Tensor) -> Tensor:
    """The logarithm in Q5 of a number in Q12 that is at least 1, by a rational function around 2 ** -0.25."""
    root, sqrt_half = 2**0.25, Q32.constant(math.sqrt(0.5))
    quarter = Q32.constant(0.25, 6)
    zeros, spare = tosa.clz(x), tosa.clz(high_product(x, sqrt_half)) - 1
    # Two ways to split x into a power of two and a rest. The one that does not saturate is near the centre.
    rests = (
        Q32.shift_left(high_product(x << (zeros - 1), sqrt_half), 1),
        tosa.select(spare < zeros, x << spare, Q32.one),
    )
    rest = tosa.minimum(*rests)
    power = tosa.maximum(((12 - zeros) << 25) + quarter, ((12 - spare) << 25) - quarter)
    centre = Q32.constant(1 / root)
    middle, gap = (rest >> 1) + (centre >> 1) + ((rest | centre) & 1), (rest - centre) * 2
    square = high_product(gap, gap)
    numerator = high_product(gap, rest) + high_product(high_product(gap, square), Q32.constant(11 / 240 * root))
    slope = gap + Q32.constant(2 / root - root) + high_product(square, Q32.constant(root / 20))
    inverse = Q32.one_over_one_plus(high_product(middle, slope) + high_product(gap, Q32.constant(root / 4)))
    log = high_product(power, Q32.constant(math.log(2))) + high_product(rounding_shift(numerator, 6), inverse)
    return Q32.shift_left(log, 1)
