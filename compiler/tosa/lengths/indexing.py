"""Rules for reading and writing at computed positions."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import as_tensor, normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.core.length_rules import rule
from tosakit.compiler.tosa.lengths.axes import aligned, axes_of, compacted, data_of, filled, places, wrap
from tosakit.compiler.tosa.lengths.values import value_of
from tosakit.compiler.tosa.ops import extensions
from tosakit.compiler.tosa.ops.elementwise import widened
from tosakit.compiler.tosa.ops.extensions import Combiner


def _places(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Where the positions lie in the data of `x`, once they are clamped to its true size."""
    if not sizes.varies(size := x.shape[axis]):
        return data_of(indices)
    sizes.mark_mixed(size)
    positions = tosa.cast(tosa.clamp(widened(data_of(indices)), 0, sizes.high(size) - 1), np.int32)
    last = value_of(sizes.maximum(size - 1, 0)).reshape(())
    return places(axes_of(x)[axis], tosa.minimum(positions, last))


@rule
def take(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    x, indices = as_tensor(x), as_tensor(indices)
    axis, axes = normalize_axis(axis, x.rank), axes_of(x)
    axes[axis : axis + 1] = axes_of(indices)
    return wrap(tosa.take(data_of(x), _places(x, axis, indices), axis), axes)


@rule
def gather(values: TensorLike, indices: TensorLike) -> Tensor:
    values, indices = aligned([as_tensor(values), as_tensor(indices)], [0, 0])
    return wrap(tosa.gather(data_of(values), _places(values, 1, indices)), [*axes_of(indices), axes_of(values)[2]])


@rule
def scatter(values: TensorLike, indices: TensorLike, updates: Tensor) -> Tensor:
    values, indices, updates = aligned([as_tensor(values, updates.dtype), as_tensor(indices), updates], [0, 0, 0])
    indices, updates = aligned([indices, updates], [1, 1])
    values, updates = aligned([values, updates], [2, 2])
    data, rows = data_of(values), _places(values, 1, indices)
    if not sizes.varies(indices.shape[1]):
        return wrap(tosa.scatter(data, rows, data_of(updates)), axes_of(values))
    # TOSA's own op cannot leave an update out.
    count, room, channels = data.shape
    rows = tosa.cast(tosa.clamp(widened(rows), 0, room - 1), np.int32) + np.arange(count)[:, None] * room
    rows, new = filled(wrap(rows, axes_of(indices)), 1, -1), data_of(filled(updates, 1, 0))
    table = data.reshape(-1, channels)
    written = extensions.scatter_reduce(table, data_of(rows).reshape(-1), new.reshape(-1, channels), "replace")
    return wrap(written.reshape(data.shape), axes_of(values))


@rule
def scatter_reduce(values: Tensor, rows: Tensor, updates: Tensor, combiner: Combiner) -> Tensor:
    """A row past the true size is written where nothing reads it."""
    rows, updates = aligned([rows, updates], [0, 0])
    values, updates = aligned([compacted(values, [0]), updates], [1, 1])
    sizes.mark_mixed(values.shape[0])
    targets, new = data_of(filled(rows, 0, -1)), data_of(filled(updates, 0, 0))
    return wrap(extensions.scatter_reduce(data_of(values), targets, new, combiner), axes_of(values))
