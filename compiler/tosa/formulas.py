"""Common functions that TOSA spells with several ops."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler.tosa import elementwise as ew
from tosakit.compiler.tosa.emit import as_tensor, full
from tosakit.compiler.tosa.graph import Tensor, TensorLike
from tosakit.compiler.tosa.reduction import Axes, mean, reduce_max, reduce_sum

_MAX_UNROLLED_POWER = 16


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    """TOSA has no float division: this is `a * (1 / b)`, which may be one unit off in the last place."""
    a, b = ew.pair("divide", a, b)
    if a.constant is not None and b.constant is not None and a.dtype.kind == "f":
        with np.errstate(all="ignore"):
            return Tensor(np.asarray(a.constant / b.constant))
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
            return ew.reciprocal(_repeated_product(base, int(-n))) if n < 0 else _repeated_product(base, int(n))
        if abs(n) == 0.5:
            return sqrt(base) if n > 0 else ew.rsqrt(base)
    if base.constant is not None and (base.constant > 0).all():
        return ew.pow(base, exponent)
    magnitude = ew.select(ew.equal(exponent, 0), 1, ew.pow(abs(base), exponent))
    whole, even = (ew.equal(ew.floor(value), value) for value in (exponent, exponent * 0.5))
    return ew.select(base < 0, ew.select(even, magnitude, ew.select(whole, -magnitude, math.nan)), magnitude)


def _repeated_product(x: Tensor, n: int) -> Tensor:
    if n < 2:
        return x if n else full(x.shape, 1, x.dtype)
    half = _repeated_product(x, n // 2)
    return half * half * x if n % 2 else half * half


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    exponentials = ew.exp(x - reduce_max(x, axis, keepdims=True))
    return exponentials / reduce_sum(exponentials, axis, keepdims=True)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = x - reduce_max(x, axis, keepdims=True)
    return shifted - ew.log(reduce_sum(ew.exp(shifted), axis, keepdims=True))


def layer_norm(
    x: Tensor, axes: Axes = -1, weight: TensorLike | None = None, bias: TensorLike | None = None, epsilon: float = 1e-5
) -> Tensor:
    centred = x - mean(x, axes, keepdims=True)
    y = centred * ew.rsqrt(mean(centred * centred, axes, keepdims=True) + epsilon)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def gelu(x: TensorLike, *, approximate: bool = False) -> Tensor:
    x = as_tensor(x)
    if approximate:
        return x * 0.5 * (ew.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (ew.erf(x * math.sqrt(0.5)) + 1)
