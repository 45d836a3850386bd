"""Reductions over any axes. TOSA's own take one axis and keep it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np

from tosakit.compiler.tosa.core.emit import emit, normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.ops.elementwise import cast, require_kind, widened
from tosakit.compiler.tosa.ops.layout import reshape

Axes: TypeAlias = int | Sequence[int] | None


class Reduction(Protocol):
    def __call__(self, x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor: ...


def normalize_axes(axes: Axes, rank: int) -> list[int]:
    """Sorted and distinct. None means every axis."""
    return list(range(rank)) if axes is None else sorted({normalize_axis(axis, rank) for axis in np.ravel(axes)})


def _reduction(name: str, kinds: str, *, widen: bool = False) -> Reduction:
    def build(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        require_kind(name, x, kinds)
        chosen = normalize_axes(axes, x.rank)
        y = widened(x) if widen else x
        for axis in chosen:
            if y.shape[axis] != 1:
                y = emit(name, [y], (*y.shape[:axis], 1, *y.shape[axis + 1 :]), y.dtype, axis=axis)
        y = cast(y, x.dtype)
        return y if keepdims else reshape(y, [size for axis, size in enumerate(y.shape) if axis not in chosen])

    build.__name__ = name
    return build


reduce_all = _reduction("reduce_all", "b")
reduce_any = _reduction("reduce_any", "b")
reduce_max = _reduction("reduce_max", "if")
reduce_min = _reduction("reduce_min", "if")
reduce_product = _reduction("reduce_product", "if", widen=True)
reduce_sum = _reduction("reduce_sum", "if", widen=True)


def mean(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    require_kind("mean", x, "f")
    if x.dtype == np.float16:  # in which neither the sum nor the count may fit
        return cast(mean(cast(x, np.float32), axes, keepdims=keepdims), x.dtype)
    count = math.prod(x.shape[axis] for axis in normalize_axes(axes, x.rank))
    return reduce_sum(x, axes, keepdims=keepdims) / count


def argmax(x: Tensor, axis: int) -> Tensor:
    """The first position of the maximum, as int32. The axis is dropped."""
    require_kind("argmax", x, "if")
    axis = normalize_axis(axis, x.rank)
    return emit("argmax", [x], x.shape[:axis] + x.shape[axis + 1 :], np.dtype(np.int32), axis=axis)
