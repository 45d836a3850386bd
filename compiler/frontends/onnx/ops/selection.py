"""Ops whose results have a size that depends on the data. Their inputs bound it."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, number
from tosakit.compiler.frontends.onnx.values import Value, index
from tosakit.compiler.lowerings import indexing, ordering
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.ops import extensions
from tosakit.runtime.base.errors import UnsupportedError

_MOST_COLUMNS = 64  # of the rows that Unique compares, since each takes a sort


@lowers("NonZero")
def nonzero(node: Node, x: Tensor) -> Value:
    return index(lengths.nonzero(x if x.rank else x[None]).transpose(1, 0))


@lowers("Compress", takes="elements")
def compress(node: Node, x: Tensor, mask: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    count = sizes.minimum(x.shape[axis], mask.size)
    return lengths.compress(tosa.narrow(x, axis, 0, count), mask[:count], axis)


def _ascending(x: Tensor) -> Tensor:
    """The positions of a stable sort."""
    return ordering.top_k(tosa.cast(x, np.int8) if x.dtype.kind == "b" else x, x.size, 0, largest=False)[1]


@lowers("Unique", takes="elements")
def unique(node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor | Value]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    rows = tosa.move_axis(x, axis, 0)
    rows = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))
    if rows.shape[1] > _MOST_COLUMNS:
        raise UnsupportedError(f"it compares slices of {rows.shape[1]} elements, and the limit is {_MOST_COLUMNS}")
    order = every = arange(rows.shape[0])
    for column in reversed(range(rows.shape[1])):
        order = tosa.take(order, _ascending(tosa.take(rows[:, column], order)))
    differs = ~tosa.reduce_all(tosa.equal(tosa.take(rows, order), tosa.take(rows, tosa.take(order, every - 1))), 1)
    runs = lengths.unique(extensions.cumsum(tosa.cast(differs, np.int32), 0))
    first, inverse, counts = tosa.take(order, runs.first), tosa.take(runs.inverse, _ascending(order)), runs.counts
    if not sorted:
        met = _ascending(first)
        first, inverse, counts = tosa.take(first, met), tosa.take(_ascending(met), inverse), tosa.take(counts, met)
    return [indexing.take(x, first, axis), *map(index, (first, inverse, counts))]


@lowers("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Rows of (item, class, box), by item, then by class, then by score."""
    per_class = min(0 if most is None else sizes.high(number(most, "count")), sizes.high(scores.shape[2]))
    if per_class < 1:
        return index(tosa.full((0, 3), 0, np.int32))
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second * 0.5, first + second * 0.5
    corners = tosa.concat([tosa.minimum(first, second), tosa.maximum(first, second)], 2)
    scores = scores if threshold is None else tosa.select(scores > threshold.reshape(()), scores, -math.inf)
    zero, count, rows, kept = tosa.const(0.0), per_class * scores.shape[1], [], []
    for item in range(scores.shape[0]):
        picks, classes, best = extensions.non_max_suppression(
            corners[item], scores[item], zero if overlap is None else overlap, zero, count, per_class
        )
        order = _ascending(classes) if scores.shape[1] > 1 else arange(count)
        rows.append(tosa.take(tosa.stack([tosa.full([count], item, np.int32), classes, picks], 1), order))
        kept.append(tosa.take(best, order) > -math.inf)
    return index(lengths.compress(tosa.concat(rows, 0), tosa.concat(kept, 0)))
