"""Common functions that TOSA spells with several ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.emit import as_tensor, full
from tosakit.compiler.tosa.core.graph import Op, Tensor, TensorLike, made_by
from tosakit.compiler.tosa.ops import elementwise as ew
from tosakit.compiler.tosa.ops.reduction import Axes, mean, reduce_max, reduce_sum

Formula = TypeVar("Formula", bound=Callable[..., Tensor])

_MAX_UNROLLED_POWER = 16


def _in_float32(function: Formula) -> Formula:
    """For a formula whose steps would overflow in float16, or round too coarsely."""

    @wraps(function)
    def widened(x: Any, *arguments: Any, **options: Any) -> Tensor:
        if not isinstance(x, Tensor) or x.dtype != np.float16:
            return function(x, *arguments, **options)

        def wide(value: Any) -> Any:
            return ew.cast(value, np.float32) if isinstance(value, Tensor) else value

        y = function(wide(x), *map(wide, arguments), **{key: wide(value) for key, value in options.items()})
        return ew.cast(y, np.float16)

    return cast(Formula, widened)


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    """TOSA has no float division: this is `a * (1 / b)`, which the back ends make a true one unless `b` is constant."""
    a, b = ew.pair("divide", a, b)
    if a.dtype.kind != "f" or b.constant is None:
        return _quotient(a, b)
    with np.errstate(all="ignore"):
        if a.constant is not None:
            return Tensor(np.asarray(a.constant / b.constant))
        size, limits = np.abs(b.constant), np.finfo(b.dtype)
        is_huge, is_tiny = (size > 1 / limits.smallest_normal) & (size < np.inf), (size < 1 / limits.max) & (size > 0)
    if b.dtype == np.float16 or not (is_huge | is_tiny).any():
        return _quotient(a, b)
    scale = np.select([is_huge, is_tiny], [0.25, 1 / limits.eps], 1).astype(b.dtype)  # keeps the reciprocal in range
    return _quotient(a * scale, b * scale)


@_in_float32
def _quotient(a: Tensor, b: Tensor) -> Tensor:
    return a * ew.reciprocal(b)


def sqrt(x: TensorLike) -> Tensor:
    return ew.pow(x, 0.5)


def trunc(x: Tensor) -> Tensor:
    return ew.select(x < 0, ew.ceil(x), ew.floor(x))


def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    """C's `pow`. `tosa.pow` is undefined for a negative base and for 0 to the 0, so those are handled apart."""
    base, exponent = ew.pair("pow", base, exponent)
    if exponent.constant is not None and exponent.size == 1 and exponent.rank <= base.rank:
        n = exponent.constant.item()
        if n in range(-_MAX_UNROLLED_POWER if base.dtype.kind == "f" else 0, _MAX_UNROLLED_POWER + 1):
            return _repeated_product(ew.reciprocal(base) if n < 0 else base, int(abs(n)))
        if abs(n) == 0.5:
            return sqrt(base) if n > 0 else ew.rsqrt(base)
    if base.constant is not None and (base.constant > 0).all():
        return ew.pow(base, exponent)
    size = abs(base)
    y = ew.select(ew.equal(exponent, 0) | ew.equal(size, 1), 1, ew.pow(size, exponent))
    is_whole = ew.equal(ew.floor(exponent), exponent)
    is_odd = is_whole & (exponent * 0.5 > ew.floor(exponent * 0.5))
    if is_odd.constant is None or is_odd.constant.any():
        y = ew.select(is_odd & ((base < 0) | (ew.reciprocal(base) < 0)), -y, y)
    return ew.select((base < 0) & (size < math.inf) & ~is_whole, math.nan, y)


def _repeated_product(x: Tensor, n: int) -> Tensor:
    if n < 2:
        return x if n else full(x.shape, 1, x.dtype)
    half = _repeated_product(x, n // 2)
    return half * half * x if n % 2 else half * half


@follows_lengths
@_in_float32
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    exponentials = ew.exp(x - reduce_max(x, axis, keepdims=True))
    return exponentials / reduce_sum(exponentials, axis, keepdims=True)


@follows_lengths
@_in_float32
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = x - reduce_max(x, axis, keepdims=True)
    return shifted - ew.log(reduce_sum(ew.exp(shifted), axis, keepdims=True))


def softmax_ending_in(last: Op) -> list[Op] | None:
    """The ops that `softmax` or `log_softmax` builds, in order. The first has the input and the axis."""
    if last.name not in ("tosa.mul", "tosa.sub"):
        return None
    is_logarithm, (terms, divisor) = last.name == "tosa.sub", last.operands[:2]
    scaling = made_by(divisor, "tosa.log" if is_logarithm else "tosa.reciprocal")
    total = scaling and made_by(scaling.operands[0], "tosa.reduce_sum")
    power = total and made_by(total.operands[0], "tosa.exp")
    shift = power and made_by(power.operands[0], "tosa.sub")
    peak = shift and made_by(shift.operands[1], "tosa.reduce_max")
    if not (scaling and total and power and shift and peak) or terms != (shift if is_logarithm else power).result:
        return None
    is_linked = (peak.operands[0], peak.attrs["axis"]) == (shift.operands[0], total.attrs["axis"])
    return [peak, shift, power, total, scaling, last] if is_linked else None


@_in_float32
def layer_norm(
    x: Tensor, axes: Axes = -1, weight: TensorLike | None = None, bias: TensorLike | None = None, epsilon: float = 1e-5
) -> Tensor:
    centred = x - mean(x, axes, keepdims=True)
    y = centred * ew.rsqrt(mean(centred * centred, axes, keepdims=True) + epsilon)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@_in_float32
def gelu(x: TensorLike, *, approximate: bool = False) -> Tensor:
    x = as_tensor(x)
    if approximate:
        return x * 0.5 * (ew.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (ew.erf(x * math.sqrt(0.5)) + 1)
