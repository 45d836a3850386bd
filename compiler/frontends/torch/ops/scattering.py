"""Writing at positions that tensors give. Where a position repeats, the last write wins or all are combined."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.indexing import Selection
from tosakit.compiler.frontends.torch.ops.layout import strided_positions
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings.indexing import put_along, write_rows
from tosakit.compiler.tosa import Tensor, TensorLike
from tosakit.compiler.tosa.core.types import DType
from tosakit.compiler.tosa.ops import checks, extensions


def _identity(mode: str, dtype: DType) -> float:
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"sum": 0, "prod": 1, "amax": low, "amin": high}[mode]


@lowers("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    values, (*skipped, last) = call.promote(values), indices
    if last is not None and last.dtype.kind == "b" and all(index is None for index in skipped):
        trailing = x.rank - len(skipped) - last.rank
        if values.size == math.prod(values.shape[max(values.rank - trailing, 0) :]):  # the same for each position
            values = values.reshape(values.shape[max(values.rank - trailing, 0) :])
            return tosa.select(last.reshape(*last.shape, *[1] * trailing), x + values if accumulate else values, x)
    selection = Selection.of(x, indices)
    if not selection.rows.size:
        return x
    if selection.count == selection.rows.rank == 1 and selection.rows.constant is None and not accumulate:
        return _copy_rows(x, selection.order[0], selection.rows, values)
    table = selection.table(x)
    shape = (*selection.rows.shape, *table.shape[1:])
    order = selection.result_order(len(shape))
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :])
    updates = tosa.broadcast_to(values, [shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
    written = write_rows(table, selection.rows, updates, "sum" if accumulate else None)
    return written.reshape([x.shape[axis] for axis in selection.order]).transpose(np.argsort(selection.order).tolist())


@lowers("index_copy")
def index_copy(call: Call, x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Tensor:
    _check(x, axis, positions)
    if positions.constant is not None or not x.rank or not positions.size:
        return NotImplemented
    return _copy_rows(x, axis, positions, values)


@lowers("index_add")
def index_add(call: Call, x: Tensor, axis: int, positions: Tensor, *source: Any, **alpha: Any) -> Tensor:
    """torch's decomposition would take a negative position, which its kernel refuses."""
    _check(x, axis, positions)
    return NotImplemented


def _copy_rows(x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Tensor:
    """No axis moves, so a cache that is written this way is updated in place."""
    before, size, after = x.shape[: axis % x.rank], x.shape[axis], x.shape[axis % x.rank + 1 :]
    table, values = x.reshape(math.prod(before), size, -1), values.reshape(values.shape[max(values.rank - x.rank, 0) :])
    updates = tosa.broadcast_to(values, (*before, positions.size, *after)).reshape(table.shape[0], positions.size, -1)
    if positions.size == 1:  # more could repeat, which TOSA's own op forbids
        return tosa.scatter(table, tosa.broadcast_to(positions.reshape(1, 1), updates.shape[:2]), updates)
    within = tosa.cast(tosa.clamp(positions.reshape(1, -1), 0, size - 1), np.int32)
    rows = within + np.arange(table.shape[0])[:, None] * size
    return write_rows(table.reshape(-1, table.shape[2]), rows, updates, None)


@lowers("put")
def put(call: Call, x: Tensor, positions: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return index_put(call, x.reshape(-1), [positions.reshape(-1)], values.reshape(-1), accumulate)


def _scatter(call: Call, x: Tensor, axis: int, positions: Tensor, source: TensorLike, mode: str | None) -> Tensor:
    if not positions.size:
        return x
    x, positions, source = (y if y.rank else y[None] for y in (x, positions, call.promote(source)))
    if source.size == 1:
        source = tosa.broadcast_to(source, positions.shape)
    return put_along(x, positions, tosa.slice(source, [0] * x.rank, positions.shape), axis, mode)


def _check(x: Tensor, axis: int, positions: Tensor) -> None:
    checks.positions(positions, x.shape[axis] if x.rank else 1)


@lowers("scatter")
def scatter(call: Call, x: Tensor, axis: int, positions: Tensor, source: TensorLike, *, reduce: str = "") -> Tensor:
    _check(x, axis, positions)
    return _scatter(call, x, axis, positions, source, {"add": "sum", "multiply": "prod"}.get(reduce))


@lowers("scatter_add")
def scatter_add(call: Call, x: Tensor, axis: int, positions: Tensor, source: Tensor) -> Tensor:
    _check(x, axis, positions)
    return _scatter(call, x, axis, positions, source, "sum")


@lowers("scatter_reduce")
def scatter_reduce(
    call: Call, x: Tensor, axis: int, positions: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    _check(x, axis, positions)
    mode = "sum" if reduce == "mean" else reduce
    start = x if include_self else _scatter(call, x, axis, positions, _identity(mode, x.dtype), None)
    y = _scatter(call, start, axis, positions, source, mode)
    if reduce != "mean":
        return y
    counts = tosa.maximum(_scatter(call, tosa.full(x.shape, include_self, x.dtype), axis, positions, 1, "sum"), 1)
    return y / counts if x.dtype.kind == "f" else tosa.intdiv(tosa.select(y < 0, y - counts + 1, y), counts)


@lowers("index_reduce")
def index_reduce(
    call: Call, x: Tensor, axis: int, rows: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    along_axis = rows.reshape([-1 if i == axis % source.rank else 1 for i in range(source.rank)])
    return scatter_reduce(call, x, axis, tosa.broadcast_to(along_axis, source.shape), source, reduce, **options)


@lowers("as_strided_scatter")
def as_strided_scatter(call: Call, x: Tensor, source: Tensor, *geometry: Any) -> Tensor:
    return write_rows(x.reshape(-1), tosa.const(strided_positions(call.operands[0], *geometry)), source, None)


@lowers("diagonal_scatter")
def diagonal_scatter(call: Call, x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    positions = np.arange(x.size, dtype=np.int32).reshape(x.shape).diagonal(offset, first, second)
    return write_rows(x.reshape(-1), tosa.const(positions), call.promote(source), None) if positions.size else x


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(call: Call, table: Tensor, positions: Tensor, offsets: Tensor, *options: Any) -> list[Tensor]:
    """The other results serve only torch's own backward op."""
    _, code, _, weights, _, padding = options
    mode, count = ("sum", "mean", "max")[code], call.shape[0]
    if not positions.size:
        return [call.promote(0)]
    bags = tosa.reduce_sum(tosa.cast(offsets[:, None] <= np.arange(positions.size), np.int32), 0) - 1
    if padding >= 0:
        bags = tosa.select(tosa.equal(positions, padding), count, bags)  # a row that is dropped
    checks.within(offsets[:1], 0, 0, "the first offset")
    checks.within(offsets, 0, positions.size, "an offset")
    rows = tosa.take(table, checks.positions(positions, table.shape[0]))
    rows = rows if weights is None else rows * weights[:, None]
    start = tosa.full(call.shape, -math.inf if mode == "max" else 0, call.dtype)
    y = extensions.scatter_reduce(start, bags, rows, "max" if mode == "max" else "add")
    sizes = tosa.reduce_sum(tosa.cast(tosa.equal(bags, np.arange(count)[:, None]), call.dtype), 1, keepdims=True)
    return [tosa.select(sizes > 0, y / sizes if mode == "mean" else y, 0)]
