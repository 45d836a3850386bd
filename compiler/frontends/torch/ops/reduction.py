"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.tosa import Tensor

Axes = int | Sequence[int] | None


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """An empty list means every axis to torch, and a scalar may be reduced over axis 0."""
    chosen = [] if axes is None or not x.rank else np.ravel(axes).tolist()
    return chosen or list(range(x.rank))


def _numeric(x: Tensor) -> Tensor:
    return tosa.cast(x, np.int8) if x.dtype.kind == "b" else x


def _reduce(
    reduction: Callable[..., Tensor], of_nothing: float, call: Call, x: Tensor, axes: Axes = None, *_: Any, **__: Any
) -> Tensor:
    """`keepdim` and `dtype` show in the result's type."""
    if not x.size:
        return call.promote(of_nothing)
    return reduction(_numeric(call.promote(x)), _axes(x, axes), keepdims=True)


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
    centred, count = x - mean, x.size // mean.size
    freedom = max(count - (1 if correction is None else correction), 0)
    return [tosa.reduce_sum(centred * centred, chosen, keepdims=True) / freedom, mean]


@lowers("var.correction", "var_mean.correction")
def variance(call: Call, x: Tensor, axes: Axes, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return _variance(x, axes, correction)[: len(call.results)]


@lowers("prims::var")
def primitive_variance(call: Call, x: Tensor, axes: Axes, correction: float | None, **_: Any) -> Tensor:
    return _variance(x, axes, correction)[0]


def _reversed_order(x: Tensor) -> Tensor:
    return -x if x.dtype.kind == "f" else ~x


@lowers("argmax")
def argmax(call: Call, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    return tosa.argmax(x.reshape(-1), 0) if axis is None or not x.rank else tosa.argmax(x, axis)


@lowers("argmin")
def argmin(call: Call, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    return argmax(call, _reversed_order(x), axis, keep)


@lowers("max.dim")
def max_with_position(call: Call, x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    return [tosa.reduce_max(_numeric(x), _axes(x, axis)), argmax(call, _numeric(x), axis, keep)]


@lowers("min.dim")
def min_with_position(call: Call, x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    return [tosa.reduce_min(_numeric(x), _axes(x, axis)), argmin(call, _numeric(x), axis, keep)]


def running(combine: Callable[[Tensor, Tensor], Tensor], identity: float, x: Tensor, axis: int) -> Tensor:
    """Every prefix's total, in a logarithmic number of steps."""
    distance = 1
    while x.rank and distance < x.shape[axis]:
        shift = [(distance, -distance) if i == axis % x.rank else (0, 0) for i in range(x.rank)]
        x, distance = combine(x, tosa.pad(x, shift, identity)), distance * 2
    return x


lowers("cumsum")(lambda call, x, axis, dtype=None: running(tosa.add, 0, call.promote(x), axis))
lowers("cumprod")(lambda call, x, axis, dtype=None: running(tosa.mul, 1, call.promote(x), axis))
