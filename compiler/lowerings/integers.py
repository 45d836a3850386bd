"""Division, powers and shifts of integers, where TOSA has no op or leaves the result undefined."""

from __future__ import annotations

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import checks


def truncating_divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient = tosa.intdiv(a, checks.divisor(b))
    return quotient, a - quotient * b


def flooring_divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient, rest = truncating_divmod(a, b)
    wrapped = ~tosa.equal(rest, 0) & ((rest < 0) ^ (b < 0))
    return tosa.select(wrapped, quotient - 1, quotient), tosa.select(wrapped, rest + b, rest)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    result, square = tosa.const(1, base.dtype), base
    for bit in range(6):  # a larger exponent overflows, unless the base is 0, 1 or -1
        result, square = tosa.select(tosa.cast(exponent & (1 << bit), bool), result * square, result), square * square
    outside = (exponent < 0) | (exponent > 63)
    return tosa.select(outside & ~tosa.equal(abs(base), 1), 0, result)


def _within_width(bits: Tensor) -> Tensor:
    """TOSA leaves any other shift undefined, and here it shifts everything out."""
    return (bits >= 0) & (bits < 8 * bits.dtype.itemsize)


def shift_left(x: Tensor, bits: Tensor) -> Tensor:
    within = _within_width(bits)
    return x << bits if _always(within) else tosa.select(within, x << tosa.select(within, bits, 0), 0)


def shift_right(x: Tensor, bits: Tensor) -> Tensor:
    return x >> tosa.select(_within_width(bits), bits, 8 * bits.dtype.itemsize - 1)


def _always(condition: Tensor) -> bool:
    return condition.constant is not None and bool(condition.constant.all())
