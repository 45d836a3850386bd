"""Ops that make a size from the data, and ops that are constants unless a size varies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.reduction import numeric
from tosakit.compiler.frontends.torch.registry import Call, lowers, lowers_varying
from tosakit.compiler.lowerings import ordering
from tosakit.compiler.tosa import Tensor, TensorLike, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.ops import checks, extensions
from tosakit.runtime.base.errors import UnsupportedError

UNBOUNDED = (
    "a size or a Python number depends on the values of an input, and has no bound; "
    "state one, as in torch._check(n <= 100), or keep the shape fixed with torch.where"
)


@lowers_varying("empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros", "zero")
def zeros(call: Call, *_: Any, **__: Any) -> Tensor:
    return call.promote(0)


@lowers_varying("ones", "ones_like", "new_ones")
def ones(call: Call, *_: Any, **__: Any) -> Tensor:
    return call.promote(1)


@lowers_varying("full", "full_like", "new_full", "scalar_tensor")
def full(call: Call, *operands: Any, **_: Any) -> Tensor:
    return call.promote(operands[-1])


@lowers_varying("arange")
def arange(call: Call, *operands: TensorLike, **_: Any) -> Tensor:
    y = call.promote(tosa.arange(call.shape[0]))
    start, _end, step = (0, *operands, 1) if len(operands) == 1 else (*operands, 1)[:3]
    y = y if step == 1 else y * call.promote(step)
    return y if start == 0 else y + call.promote(start)


@lowers_varying("index")
def every_position(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """`x[arange(n)[:, None], arange(m)]`, as transformers reads a mask, moves nothing and leaves the items apart."""
    counted = [(index, lengths.counted_axis(index)) for index in indices if index is not None]
    axes = [axis - index.rank for index, axis in counted if axis is not None]
    is_whole = len(axes) == len(indices) and tuple(index.size for index, _ in counted) == x.shape[: len(axes)]
    return x if is_whole and axes == sorted(set(axes)) else NotImplemented


@lowers("nonzero")
def nonzero(call: Call, x: Tensor) -> Tensor:
    return lengths.nonzero(x)


@lowers("masked_select")
def masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    shape = sizes.broadcast_shapes(x.shape, mask.shape)
    return lengths.compress(tosa.broadcast_to(x, shape), tosa.broadcast_to(mask, shape))


def _unique(call: Call, x: Tensor, *, sorts: bool) -> list[Tensor]:
    flat = numeric(x).reshape(-1)
    found = lengths.unique(flat, ordering.top_k(flat, flat.size, 0, largest=False)[1] if sorts else None)
    return [found.values, found.inverse.reshape(x.shape), found.counts][: len(call.results)]


@lowers("_unique", "_unique2")
def unique(call: Call, x: Tensor, *_: Any) -> list[Tensor]:
    return _unique(call, x, sorts=True)


@lowers("unique_consecutive")
def unique_consecutive(call: Call, x: Tensor, inverse: bool, counts: bool, axis: int | None) -> list[Tensor]:
    if axis is not None and x.rank > 1:
        raise UnsupportedError("it compares whole rows; apply it to a vector")
    return _unique(call, x, sorts=False)


def _stated(call: Call, count: Tensor) -> int:
    if call.bound is None:
        raise UnsupportedError(UNBOUNDED)
    return lengths.size_from(count, call.bound)


@lowers("_local_scalar_dense", "item")
def item(call: Call, x: Tensor) -> list[int]:
    if x.dtype.kind != "i":
        raise UnsupportedError("a Python number depends on the values of an input; keep it in a tensor")
    return [_stated(call, x)]


@lowers("repeat_interleave.Tensor")
def repeated_positions(call: Call, counts: Tensor, *, output_size: int | None = None) -> Tensor:
    """An element's position in `counts` is the number of runs that end at it or before."""
    ends = extensions.cumsum(checks.within(counts, 0, np.iinfo(np.int32).max, "a count"), 0)
    total = tosa.reduce_sum(counts)
    if output_size is not None:
        checks.expect(tosa.equal(total, output_size), "the counts do not add up to output_size")
    size = _stated(call, total) if output_size is None else output_size
    marks = tosa.full((size, 1), 0, np.int32)
    marks = extensions.scatter_reduce(marks, ends, tosa.full((counts.size, 1), 1, np.int32), "add")
    return extensions.cumsum(marks.reshape(-1), 0)


@lowers("torchvision::nms")
def suppress(call: Call, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision keeps even a box whose score is -inf, so that one is raised to the lowest number."""
    count, scores = boxes.shape[0], tosa.clamp(tosa.cast(scores, np.float32), float(np.finfo(np.float32).min))
    threshold, decay = tosa.const(iou_threshold, np.float32), tosa.const(0, np.float32)
    picks, _, kept = extensions.non_max_suppression(
        tosa.cast(boxes, np.float32), scores[None], threshold, decay, count, count
    )
    return picks[: lengths.size_from(tosa.reduce_sum(tosa.cast(kept > -np.inf, np.int32)), count)]
