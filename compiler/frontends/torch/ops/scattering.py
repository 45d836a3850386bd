"""Writing at positions that tensors give. Where a position repeats, the last write wins or all are combined."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.indexing import Selection, covered, from_lanes, lanes
from tosakit.compiler.frontends.torch.ops.layout import slice_scatter, strided_positions
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.tosa import Tensor, TensorLike, patches
from tosakit.compiler.tosa.types import DType

_COMBINERS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "sum": (tosa.add, tosa.reduce_sum),
    "prod": (tosa.mul, tosa.reduce_product),
    "amax": (tosa.maximum, tosa.reduce_max),
    "amin": (tosa.minimum, tosa.reduce_min),
}


def _identity(mode: str, dtype: DType) -> float:
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"sum": 0, "prod": 1, "amax": low, "amin": high}[mode]


def _write_rows(table: Tensor, positions: Tensor, updates: Tensor, mode: str | None) -> Tensor:
    """`table` `[N, K, C]` with `updates` `[N, W, C]` written at `positions` `[N, W]`, or combined by `mode`.

    TOSA's scatter forbids repeated positions. They are resolved by comparing each position with every
    row or with every other position, whichever is fewer.
    """
    if table.dtype.kind == "b":
        wide = _write_rows(tosa.cast(table, np.int32), positions, tosa.cast(updates, np.int32), mode)
        return tosa.cast(wide, bool)
    (batch, size, width), count = table.shape, positions.shape[1]
    positions, turns = tosa.cast(tosa.clamp(positions, 0, size - 1), np.int32), np.arange(count, dtype=np.int32)
    if positions.constant is not None and mode in (None, "sum"):
        targets = (positions.constant + size * np.arange(batch)[:, None]).ravel()
        rows, new = table.reshape(1, -1, width), updates.reshape(1, -1, width)
        if mode:
            return (rows + patches.sum_rows(new, targets, batch * size)).reshape(table.shape)
        sources = np.arange(batch * size, dtype=np.int32)
        sources[targets] = batch * size + np.arange(targets.size)
        return tosa.take(tosa.concat([rows, new], 1), sources, 1).reshape(table.shape)

    by_row = size <= count
    hits = tosa.equal(positions[:, None, :], np.arange(size)[:, None] if by_row else positions[:, :, None])
    last = tosa.reduce_max(tosa.select(hits, turns, -1), 2)
    if mode:
        combine, reduce = _COMBINERS[mode]
        totals = reduce(tosa.select(hits[..., None], updates[:, None], _identity(mode, table.dtype)), 2)
        updates = combine(table if by_row else tosa.gather(table, positions), totals)
    if by_row:
        return updates if mode else tosa.select(last[..., None] < 0, table, tosa.gather(updates, last))
    spare = tosa.pad(table, [(0, 0), (0, count), (0, 0)])  # a write that is overwritten later goes to a row of its own
    return tosa.scatter(spare, tosa.select(tosa.equal(last, turns), positions, size + turns), updates)[:, :size]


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
    table = selection.table(x)
    shape = (*selection.rows.shape, *table.shape[1:])
    order = selection.result_order(len(shape))
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :])
    updates = tosa.broadcast_to(values, [shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
    written = _write_rows(
        table.reshape(1, table.shape[0], -1),
        selection.rows.reshape(1, -1),
        updates.reshape(1, selection.rows.size, -1),
        "sum" if accumulate else None,
    )
    return written.reshape([x.shape[axis] for axis in selection.order]).transpose(np.argsort(selection.order).tolist())


def _scatter(call: Call, x: Tensor, axis: int, positions: Tensor, source: TensorLike, mode: str | None) -> Tensor:
    if not positions.size:
        return x
    x, positions, source = (y if y.rank else y[None] for y in (x, positions, call.promote(source)))
    if source.size == 1:
        source = tosa.broadcast_to(source, positions.shape)
    source, corner = tosa.slice(source, [0] * x.rank, positions.shape), covered(x, positions, axis)
    written = _write_rows(lanes(corner, axis), lanes(positions, axis)[..., 0], lanes(source, axis), mode)
    y = from_lanes(written, corner.shape, axis)
    for i, size in enumerate(corner.shape):  # put the corner back, one axis at a time
        whole = tosa.slice(x, [0] * x.rank, x.shape[: i + 1] + corner.shape[i + 1 :])
        y = slice_scatter(call, whole, y, i, 0, size, 1)
    return y


@lowers("scatter")
def scatter(call: Call, x: Tensor, axis: int, positions: Tensor, source: TensorLike, *, reduce: str = "") -> Tensor:
    return _scatter(call, x, axis, positions, source, {"add": "sum", "multiply": "prod"}.get(reduce))


@lowers("scatter_add")
def scatter_add(call: Call, x: Tensor, axis: int, positions: Tensor, source: Tensor) -> Tensor:
    return _scatter(call, x, axis, positions, source, "sum")


@lowers("scatter_reduce")
def scatter_reduce(
    call: Call, x: Tensor, axis: int, positions: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    mode = "sum" if reduce == "mean" else reduce
    start = x if include_self else _scatter(call, x, axis, positions, _identity(mode, x.dtype), None)
    y = _scatter(call, start, axis, positions, source, mode)
    if reduce != "mean":
        return y
    counts = tosa.maximum(_scatter(call, tosa.full(x.shape, include_self, x.dtype), axis, positions, 1, "sum"), 1)
    return y / counts if x.dtype.kind == "f" else tosa.intdiv(tosa.select(y < 0, y - counts + 1, y), counts)


@lowers("as_strided_scatter")
def as_strided_scatter(call: Call, x: Tensor, source: Tensor, *geometry: Any) -> Tensor:
    positions = tosa.const(strided_positions(call.operands[0], *geometry)).reshape(1, -1)
    return _write_rows(x.reshape(1, -1, 1), positions, source.reshape(1, -1, 1), None)
