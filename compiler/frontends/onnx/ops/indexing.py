"""Reading and writing at positions that tensors give. One that is out of range fails the call."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange
from tosakit.compiler.frontends.onnx.values import Value
from tosakit.compiler.lowerings import indexing, integers
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.ops import checks

_MODES = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def positions(indices: Tensor, size: int) -> Tensor:
    if indices.constant is not None and indices.size and isinstance(size, int):
        require(
            -size <= indices.constant.min() <= indices.constant.max() < size, f"an index is outside {size} elements"
        )
    return tosa.cast(checks.positions(indices, size, from_end=True), np.int32)


@lowers("Gather", takes="elements")
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.size == 1 and indices.constant is not None:
        return x[(*[slice(None)] * axis, indices.constant.item())].reshape(shape)
    if not indices.size:
        return tosa.full(shape, 0, x.dtype)
    return indexing.take(x, positions(indices, x.shape[axis]), axis)


@lowers("GatherElements", takes="elements")
def gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along(x, positions(indices, x.shape[axis]), axis)


def _rows(indices: Tensor, shape: Shape) -> Tensor:
    """Flat positions, from a last axis of coordinates."""
    require(indices.shape[-1] == len(shape), f"{indices} has more coordinates than there are axes")
    rows = positions(indices[..., 0], shape[0])
    for axis, size in enumerate(shape[1:], 1):
        rows = rows * size + positions(indices[..., axis], size)
    return rows


@lowers("GatherND", takes="elements")
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end, count = batch_dims + indices.shape[-1], math.prod(x.shape[:batch_dims])
    table = x.reshape(count, math.prod(x.shape[batch_dims:end]), math.prod(x.shape[end:]))
    picked = tosa.gather(table, _rows(indices, x.shape[batch_dims:end]).reshape(count, -1))
    return picked.reshape((*indices.shape[:-1], *x.shape[end:]))


@lowers("ScatterElements", "Scatter", takes="elements")
def scatter_elements(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Value:
    require(
        indices.rank == updates.rank and all(map(sizes.assume_equal, indices.shape, updates.shape)),
        f"it cannot write {updates} at {indices}",
    )
    at = positions(indices, x.shape[axis])
    return _written(node, reduction, lambda old, new, mode: indexing.put_along(old, at, new, axis, mode))


@lowers("ScatterND", takes="elements")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Value:
    shape = x.shape[: indices.shape[-1]]
    rows, count = _rows(indices, shape), math.prod(shape)
    return _written(
        node,
        reduction,
        lambda old, new, mode: indexing.write_rows(old.reshape(count, *x.shape[len(shape) :]), rows, new, mode).reshape(
            x.shape
        ),
    )


def _written(node: Node, reduction: str, write: Callable[..., Tensor]) -> Value:
    """Sums and products need the numbers, where the other modes make do with the elements."""
    x, _, updates = node.inputs
    assert isinstance(x, Value) and isinstance(updates, Value)
    if not updates.held.size:
        return x
    if reduction == "mean":  # of the old value and the updates
        total = write(x.numbers, updates.numbers, "sum")
        count = write(*(tosa.full(each.shape, 1, total.dtype) for each in (x, updates)), "sum")
        return Value.of(
            total / count if total.dtype.kind == "f" else integers.flooring_divmod(total, count)[0], x.dtype
        )
    if reduction in ("add", "mul"):
        return Value.of(write(x.numbers, updates.numbers, _MODES[reduction]), x.dtype)
    return x.holding(write(x.elements, updates.elements, _MODES[reduction]))


@lowers("TensorScatter", takes="elements")
def tensor_scatter(
    node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = normalize_axis(axis, cache.rank)
    size, count, lanes = cache.shape[axis], update.shape[axis], math.prod(cache.shape[:axis])
    at = tosa.cast(arange(count), np.int64) + (0 if starts is None else starts[:, None, None])
    at = integers.flooring_divmod(at, tosa.const(size, np.int64))[1] if mode == "circular" else at
    rows = tosa.broadcast_to(checks.positions(at, size), (cache.shape[0], lanes // cache.shape[0], count))
    written = tosa.scatter(cache.reshape(lanes, size, -1), rows.reshape(lanes, count), update.reshape(lanes, count, -1))
    return written.reshape(cache.shape)
