"""Reductions, running totals and distances."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, convert, lowers
from tosakit.compiler.lowerings.ordering import reversed_order, running
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.sizes import varies
from tosakit.compiler.tosa.ops import extensions, real
from tosakit.runtime.base.errors import UnsupportedError

Axes = int | Sequence[int] | None


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """An empty list means every axis to torch, and a scalar may be reduced over axis 0."""
    chosen = [] if axes is None or not x.rank else np.ravel(axes).tolist()
    return chosen or list(range(x.rank))


def numeric(x: Tensor) -> Tensor:
    return tosa.cast(x, np.int8) if x.dtype.kind == "b" else x


def _reduce(
    reduction: Callable[..., Tensor], of_nothing: float, call: Call, x: Tensor, axes: Axes = None, *_: Any, **__: Any
) -> Tensor:
    """`keepdim` and `dtype` show in the result's type."""
    if not x.size:
        return call.promote(of_nothing)
    return reduction(numeric(call.promote(x)), _axes(x, axes), keepdims=True)


lowers("sum")(partial(_reduce, tosa.reduce_sum, 0))
lowers("mean")(partial(_reduce, tosa.mean, math.nan))
lowers("prod")(partial(_reduce, tosa.reduce_product, 1))
lowers("amax", "max.default")(partial(_reduce, tosa.reduce_max, 0))
lowers("amin", "min.default")(partial(_reduce, tosa.reduce_min, 0))


def _quantify(reduction: Callable[..., Tensor], call: Call, x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    """Here an empty list means no axis."""
    return reduction(tosa.cast(x, bool), [] if axes == [] else _axes(x, axes), keepdims=True)


lowers("any")(partial(_quantify, tosa.reduce_any))
lowers("all")(partial(_quantify, tosa.reduce_all))


def _variance(x: Tensor, axes: Axes, correction: float | None) -> list[Tensor]:
    chosen = _axes(x, axes)
    mean = tosa.mean(x, chosen, keepdims=True)
    centred, count, lost = x - mean, x.size // mean.size, 1 if correction is None else correction
    freedom = tosa.clamp(tosa.const(count, x.dtype) - lost, 0) if varies(count) else max(count - lost, 0)
    return [tosa.reduce_sum(centred * centred, chosen, keepdims=True) / freedom, mean]


@lowers("var.correction", "var_mean.correction")
def variance(call: Call, x: Tensor, axes: Axes, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return _variance(x, axes, correction)[: len(call.results)]


@lowers("prims::var")
def primitive_variance(call: Call, x: Tensor, axes: Axes, correction: float | None, **_: Any) -> Tensor:
    return _variance(x, axes, correction)[0]


@lowers("argmax")
def argmax(call: Call, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    return tosa.argmax(x.reshape(-1), 0) if axis is None or not x.rank else tosa.argmax(x, axis)


@lowers("argmin")
def argmin(call: Call, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    return argmax(call, reversed_order(x), axis, keep)


@lowers("max.dim")
def max_with_position(call: Call, x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    return [tosa.reduce_max(numeric(x), _axes(x, axis)), argmax(call, numeric(x), axis, keep)]


@lowers("min.dim")
def min_with_position(call: Call, x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    return [tosa.reduce_min(numeric(x), _axes(x, axis)), argmin(call, numeric(x), axis, keep)]


@lowers("cumsum")
def cumsum(call: Call, x: Tensor, axis: int, *, dtype: Any = None) -> Tensor:
    return extensions.cumsum(call.promote(x if x.rank else x[None]), axis)


@lowers("cumprod")
def cumprod(call: Call, x: Tensor, axis: int, *, dtype: Any = None) -> Tensor:
    return running(tosa.mul, call.promote(x), axis)


def _running_extreme(combine: Callable[[Tensor, Tensor], Tensor], call: Call, x: Tensor, axis: int) -> list[Tensor]:
    """Of equal values torch takes the last."""
    x = x if x.rank else x[None]
    values = running(combine, x, axis)
    positions = tosa.arange(x.shape[axis]).reshape(-1, *[1] * (x.rank - 1 - axis % x.rank))
    return [values, running(tosa.maximum, tosa.select(tosa.equal(values, x) | real.is_nan(x), positions, 0), axis)]


lowers("cummax")(partial(_running_extreme, tosa.maximum))
lowers("cummin")(partial(_running_extreme, tosa.minimum))


@lowers("histc")
def histogram(call: Call, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high:
        raise UnsupportedError("its range depends on the values of an input; give it min and max")
    x = tosa.cast(x, np.result_type(x.dtype, np.float32)).reshape(-1, 1)
    chosen = tosa.minimum(tosa.floor(real.exact_quotient((x - low) * bins, convert(high - low, x.dtype))), bins - 1)
    return tosa.reduce_sum(tosa.cast(tosa.equal(chosen, np.arange(bins)) & (x <= high), np.int32), 0)


def _distance(a: Tensor, b: Tensor, order: float) -> Tensor:
    gaps = abs(a - b)
    if order == math.inf:
        return tosa.reduce_max(gaps, -1)
    if order == 0:
        return tosa.reduce_sum(tosa.cast(gaps > 0, gaps.dtype), -1)
    return tosa.reduce_sum(gaps**order, -1) ** (1 / order)


@lowers("_cdist_forward")
def distances_between(call: Call, a: Tensor, b: Tensor, order: float, method: int | None) -> Tensor:
    return _distance(tosa.expand_dims(a, -2), tosa.expand_dims(b, -3), order)


@lowers("_pdist_forward")
def distances_within(call: Call, x: Tensor, order: float) -> Tensor:
    first, second = np.triu_indices(x.shape[0], 1)
    return _distance(tosa.take(x, first), tosa.take(x, second), order)
