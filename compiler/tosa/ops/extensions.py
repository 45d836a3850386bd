"""What TOSA has no op for. Most are a `tosa.custom` that the back end lowers; docs/ops.md specifies them."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.emit import const, full, normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.ops import layout
from tosakit.compiler.tosa.ops.control import custom
from tosakit.compiler.tosa.ops.elementwise import cast, clamp, require_kind, widened
from tosakit.runtime.base.errors import BuildError

Combiner: TypeAlias = Literal["replace", "add", "mul", "max", "min"]
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@follows_lengths
def cumsum(x: Tensor, axis: int) -> Tensor:
    """Running sums, in plain TOSA: each step doubles the run of elements that a position has summed."""
    axis, reach = normalize_axis(axis, x.rank), 1
    while reach < x.shape[axis]:
        x = x + layout.pad(x, [(reach, -reach) if i == axis else (0, 0) for i in range(x.rank)])
        reach *= 2
    return x


@follows_lengths
def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis, descending, and their int32 positions.

    Equal elements keep their order, so `k` may be the axis' size for a stable sort. NaN is the largest.
    """
    require_kind("top_k", x, "if")
    if not x.rank or not 0 <= k <= x.shape[-1]:
        raise BuildError(f"cannot take the {k} largest elements along the last axis of {x}")
    shape = (*x.shape[:-1], k)
    if 0 in shape:
        return full(shape, 0, x.dtype), full(shape, 0, np.int32)
    rows = x.reshape(-1, x.shape[-1])
    values, positions = custom("top_k", [rows], [((rows.shape[0], k), dtype) for dtype in (x.dtype, np.int32)])
    return values.reshape(shape), positions.reshape(shape)


@follows_lengths
def scatter_reduce(values: Tensor, rows: Tensor, updates: Tensor, combiner: Combiner) -> Tensor:
    """Combine each of `updates` `[W, C]`, in order, into the row of `values` `[K, C]` that `rows` `[W]` names.

    Unlike in `tosa.scatter`, a row may repeat. An update whose row is out of range is dropped.
    """
    require_kind("scatter_reduce", rows, "i")
    if values.rank != 2 or (updates.shape, updates.dtype) != ((*rows.shape, values.shape[1]), values.dtype):
        raise BuildError(f"cannot scatter {updates} at {rows} into {values}")
    if not updates.size or not values.size:
        return values
    if values.dtype.kind == "b":
        logical: Combiner = "max" if combiner == "add" else combiner
        return cast(scatter_reduce(cast(values, np.int8), rows, cast(updates, np.int8), logical), np.bool_)
    rows = cast(clamp(widened(rows), -1, values.shape[0]), np.int32)
    if values.constant is None or rows.constant is None or updates.constant is None:
        return custom("scatter_reduce", [values, rows, updates], [(values.shape, values.dtype)], combiner=combiner)[0]
    result = np.pad(values.constant, [(0, 1), (0, 0)])  # one spare row, which both -1 and K reach
    if combiner == "replace":
        result[rows.constant] = updates.constant
    else:
        _UFUNCS[combiner].at(result, rows.constant, updates.constant)
    return const(result[:-1])


def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The same bits as another type of the same width."""
    dtype = np.dtype(dtype)
    if x.dtype.itemsize != dtype.itemsize or "b" in (x.dtype.kind, dtype.kind):
        raise BuildError(f"cannot read the bits of {x} as {dtype.name}")
    if x.constant is not None:
        return const(x.constant.view(dtype))
    return x if x.dtype == dtype else custom("bitcast", [x], [(x.shape, dtype)])[0]


@follows_lengths
def non_max_suppression(
    boxes: Tensor, scores: Tensor, iou_threshold: Tensor, decay: Tensor, count: int, per_class: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Pick `count` times the best remaining box of any class; return the picks' boxes, classes and scores.

    `boxes` is `[N, 4]` as (y_min, x_min, y_max, x_max) and `scores` is `[classes, N]`, with -inf for
    a box that is out of the running. A pick removes the boxes of its class whose intersection over
    union with it exceeds `iou_threshold`, and multiplies the others' scores by `exp(decay * iou**2)`.
    A class gives at most `per_class` picks. Ties go to the first class, then to the first box. Once
    nothing remains, the scores returned are -inf.
    """
    operands = [boxes, scores, iou_threshold.reshape(1), decay.reshape(1)]
    if scores.rank != 2 or boxes.shape != (scores.shape[1], 4) or any(x.dtype != np.float32 for x in operands):
        raise BuildError(f"non-max suppression takes float32 boxes [N, 4] and scores [C, N], not {boxes} and {scores}")
    results = [((count,), dtype) for dtype in (np.int32, np.int32, np.float32)]
    picks, classes, picked_scores = custom("non_max_suppression", operands, results, per_class=per_class)
    return picks, classes, picked_scores
