"""Reading and writing at positions that tensors give. The caller checks that they are in range."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.lowerings import patches
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.sizes import high, varies
from tosakit.compiler.tosa.ops import extensions
from tosakit.compiler.tosa.ops.extensions import Combiner

_COMBINERS: dict[str | None, Combiner] = {None: "replace", "sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def take(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """As `tosa.take`, but with one list of positions for all that comes before the axis."""
    axis %= x.rank
    if math.prod(x.shape[:axis]) == 1:
        return tosa.take(x, positions, axis)
    picked = tosa.move_axis(tosa.take(tosa.move_axis(x, axis, 0), positions.reshape(-1)), 0, axis)
    return picked.reshape(*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])


def take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """As `numpy.take_along_axis`, where `positions` may reach only a corner of `x` on the other axes."""
    sizes = list(positions.shape)
    sizes[axis] = x.shape[axis]
    corner, lanes = (tosa.move_axis(y, axis, -1) for y in (tosa.slice(x, [0] * x.rank, sizes), positions))
    picked = tosa.gather(corner.reshape(-1, x.shape[axis], 1), lanes.reshape(-1, lanes.shape[-1]))
    return tosa.move_axis(picked.reshape(lanes.shape), -1, axis)


def put_along(x: Tensor, positions: Tensor, source: Tensor, axis: int, mode: str | None) -> Tensor:
    """Write `source` where `take_along` reads. No axis moves, so `x` can be updated in place."""
    rows = tosa.const(0)
    for each, (size, count) in enumerate(zip(x.shape, positions.shape, strict=True)):
        if each == axis % x.rank:
            rows = rows * size + tosa.cast(tosa.clamp(positions, 0, high(size) - 1), np.int32)
        else:
            rows = rows * size + tosa.arange(count).reshape(count, *[1] * (x.rank - each - 1))
    return write_rows(x.reshape(-1), rows, source, mode).reshape(x.shape)


def write_rows(table: Tensor, rows: Tensor, updates: Tensor, mode: str | None) -> Tensor:
    """`table` with the rows of `updates` written at `rows`, or combined by `mode`. Each is read as a matrix."""
    count, width = table.shape[0], math.prod(table.shape[1:])  # not -1, since a call may have no rows
    old, new, rows = table.reshape(count, width), updates.reshape(rows.size, width), rows.reshape(-1)
    if rows.constant is None or varies(count) or mode not in (None, "sum") or table.dtype.kind == "b":
        return extensions.scatter_reduce(old, rows, new, _COMBINERS[mode]).reshape(table.shape)
    # Positions that are known now need only TOSA's gather.
    targets = np.clip(rows.constant, 0, count - 1)
    if mode:
        return table + patches.sum_rows(new[None], targets, count).reshape(table.shape)
    sources = np.arange(count, dtype=np.int32)
    sources[targets] = count + np.arange(targets.size)
    return tosa.take(tosa.concat([old, new], 0), sources).reshape(table.shape)
