"""Sorting, and the ops that need an order."""

from __future__ import annotations

from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.reduction import numeric
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import ordering
from tosakit.compiler.tosa import Tensor


@lowers("topk")
def top_k(call: Call, x: Tensor, count: int, axis: int, largest: bool, ordered: bool = True) -> list[Tensor]:
    return ordering.top_k(numeric(x if x.rank else x[None]), count, axis, largest)


@lowers("sort.default")
def sort(call: Call, x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    return top_k(call, x, x.shape[axis] if x.rank else 1, axis, descending)


@lowers("sort.stable")
def stable_sort(call: Call, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> list[Tensor]:
    return sort(call, x, dim, descending)


@lowers("kthvalue")
def kth_smallest(call: Call, x: Tensor, rank: int, axis: int, keep: bool) -> list[Tensor]:
    return [tosa.narrow(result, axis, rank - 1, 1) for result in top_k(call, x, rank, axis, False)]


@lowers("median")
def median(call: Call, x: Tensor, axis: int | None = None, keep: bool = False) -> list[Tensor]:
    """The lower of the middle two, or NaN if there is one."""
    x, axis = (x.reshape(-1), 0) if axis is None or not x.rank else (x, axis)
    middle, top = kth_smallest(call, x, (x.shape[axis] + 1) // 2, axis, keep), top_k(call, x, 1, axis, True)
    return [tosa.select(tosa.equal(top[0], top[0]), *pair) for pair in zip(middle, top, strict=True)][
        : len(call.results)
    ]


@lowers("searchsorted.Tensor")
def search_sorted(
    call: Call, ordered: Tensor, x: Tensor, *, right: bool = False, side: Any = None, **rest: Any
) -> Tensor:
    """Counts the smaller elements, so their order, and with it `sorter`, does not matter."""
    x, ordered = tosa.expand_dims(x, -1), ordered if ordered.rank == 1 else tosa.expand_dims(ordered, -2)
    common = np.result_type(x.dtype, ordered.dtype)
    x, ordered = tosa.cast(x, common), tosa.cast(ordered, common)
    above = ordered > x if right or side == "right" else ordered >= x
    return tosa.reduce_sum(tosa.cast(~above, np.int32), -1)


@lowers("bucketize.Tensor")
def bucketize(call: Call, x: Tensor, boundaries: Tensor, **options: Any) -> Tensor:
    return search_sorted(call, boundaries, x, **options)
