"""Reductions, running totals, and the ops that need an order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import number, numbers, sizes_in
from tosakit.compiler.frontends.onnx.values import Value, index
from tosakit.compiler.lowerings import ordering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.ops import extensions


def _extreme(x: Tensor, axes: Sequence[int], *, largest: bool) -> Tensor:
    if x.dtype.kind == "b":
        return tosa.cast(_extreme(tosa.cast(x, np.int8), axes, largest=largest) > 0, bool)
    if x.size:
        return (tosa.reduce_max if largest else tosa.reduce_min)(x, axes, keepdims=True)
    low, high = (-math.inf, math.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return tosa.full(_sum(x, axes).shape, low if largest else high, x.dtype)


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tosa.reduce_sum(x, axes, keepdims=True)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype.kind == "f":
        return tosa.mean(x, axes, keepdims=True)
    return tosa.intdiv(_sum(x, axes), math.prod(x.shape[axis] for axis in axes))


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = _extreme(x, axes, largest=True)
    shift = tosa.select(abs(peak) < math.inf, peak, 0)
    return tosa.log(_sum(tosa.exp(x - shift), axes)) + shift


def _in_floats(function: Callable[[Tensor, Sequence[int]], Tensor]) -> Callable[[Tensor, Sequence[int]], Tensor]:
    return lambda x, axes: function(x if x.dtype.kind == "f" else tosa.cast(x, np.float64), axes).astype(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": _in_floats(lambda x, axes: tosa.sqrt(_sum(x * x, axes))),
    "ReduceLogSum": _in_floats(lambda x, axes: tosa.log(_sum(x, axes))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": partial(_extreme, largest=True),
    "ReduceMean": _mean,
    "ReduceMin": partial(_extreme, largest=False),
    "ReduceProd": lambda x, axes: tosa.reduce_product(x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def reduction(node: Node, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    chosen = {normalize_axis(axis, x.rank) for axis in numbers(axes, "axes")}
    chosen = chosen if chosen or noop_with_empty_axes else set(range(x.rank))
    y = _REDUCTIONS[node.operator.kind](x, sorted(chosen))
    return y if keepdims else tosa.reshape(y, [size for axis, size in enumerate(y.shape) if axis not in chosen])


lowers(*_REDUCTIONS)(reduction)
lowers("ReduceMax", "ReduceMin", takes="elements")(reduction)


@lowers("ArgMax", "ArgMin", takes="elements")
def arg_extreme(node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    x = x if node.operator.kind == "ArgMax" else ordering.reversed_order(x)
    y = -tosa.argmax(tosa.reverse(x, axis), axis) + (x.shape[axis] - 1) if select_last_index else tosa.argmax(x, axis)
    return index(tosa.expand_dims(y, axis) if keepdims else y)


@lowers("TopK", takes="elements")
def top_k(node: Node, x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor | Value]:
    values, positions = ordering.top_k(x, sizes_in(k, "count")[0], axis, bool(largest))
    return [values, index(positions)]


@lowers("CumSum", "CumProd")
def running_total(node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along, is_product = normalize_axis(number(axis, "axis"), x.rank), node.operator.kind == "CumProd"
    x = tosa.reverse(x, along) if reverse else x
    if exclusive:
        x = tosa.pad(x, [(1, -1) if each == along else (0, 0) for each in range(x.rank)], int(is_product))
    y = ordering.running(tosa.mul, x, along) if is_product else extensions.cumsum(x, along)
    return tosa.reverse(y, along) if reverse else y
