"""Reading and writing at positions computed at run time. Positions out of range are clamped into it."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.emit import as_tensor, emit, normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.ops.elementwise import cast, clamp, require_kind, widened
from tosakit.compiler.tosa.ops.layout import broadcast_to, reshape
from tosakit.runtime.base.errors import BuildError


@follows_lengths
def gather(values: TensorLike, indices: TensorLike) -> Tensor:
    """`values[n, indices[n, w], :]` for values `[N, K, C]` and indices `[N, W]`."""
    values = as_tensor(values)
    indices = _rows("gather", values, as_tensor(indices))
    if values.dtype.kind == "b":  # TOSA gathers no bools
        return cast(gather(cast(values, np.int8), indices), np.bool_)
    return emit("gather", [values, indices], (*indices.shape, values.shape[2]), values.dtype)


@follows_lengths
def scatter(values: TensorLike, indices: TensorLike, updates: Tensor) -> Tensor:
    """`values` `[N, K, C]` with the rows at `indices` `[N, W]` replaced by `updates` `[N, W, C]`.

    TOSA leaves the result undefined where an index repeats.
    """
    values = as_tensor(values, updates.dtype)
    indices = _rows("scatter", values, as_tensor(indices))
    if (updates.shape, updates.dtype) != ((*indices.shape, values.shape[2]), values.dtype):
        raise BuildError(f"tosa.scatter cannot write {updates} at {indices} into {values}")
    if values.dtype.kind == "b":
        return cast(scatter(cast(values, np.int8), indices, cast(updates, np.int8)), np.bool_)
    return emit("scatter", [values, indices, updates], values.shape, values.dtype)


@follows_lengths
def take(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    """As `numpy.take` with `mode="clip"`."""
    x, indices = as_tensor(x), as_tensor(indices)
    axis = normalize_axis(axis, x.rank)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    values = reshape(x, (math.prod(before), x.shape[axis], math.prod(after)))
    rows = broadcast_to(reshape(indices, (1, indices.size)), (values.shape[0], indices.size))
    return reshape(gather(values, rows), (*before, *indices.shape, *after))


def _rows(name: str, values: Tensor, indices: Tensor) -> Tensor:
    require_kind(name, indices, "i")
    if values.rank != 3 or indices.rank != 2 or values.shape[0] != indices.shape[0] or not values.shape[1]:
        raise BuildError(f"tosa.{name} takes values [N, K, C] and indices [N, W], not {values} and {indices}")
    return cast(clamp(widened(indices), 0, values.shape[1] - 1), np.int32)
