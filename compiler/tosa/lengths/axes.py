"""Where the positions of a varying axis lie in a tensor's data: hiding the unused ones, and closing the gaps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import Axis, Bounded, Extent, current_scope
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.core.types import DType
from tosakit.compiler.tosa.lengths.values import computed, value_of
from tosakit.runtime.base.errors import BuildError


def axis_of(size: int, room: int | None = None) -> Axis:
    return (Extent(size, sizes.high(size) if room is None else room),)


def axes_of(x: Tensor) -> list[Axis]:
    return list(x.axes) if isinstance(x, Bounded) else [tidied(axis_of(size)) for size in x.shape]


def data_of(x: Tensor) -> Tensor:
    if not isinstance(x, Bounded):
        return x
    if x.counts:
        sizes.mark_mixed(*x.shape)
    return x.data


def relaid(x: Tensor, change: Callable[[Tensor], Tensor], axes: Sequence[Axis]) -> Tensor:
    """The same values in the same order, with `change` applied to their data."""
    y = wrap(change(x.data if isinstance(x, Bounded) else x), axes, keeps_zeros=True)
    if isinstance(x, Bounded) and isinstance(y, Bounded):
        y.counts = x.counts
    return y


def counted_axis(x: Tensor) -> int | None:
    """The one axis of more than one position, if its size varies and `x` is 0, 1, 2 and so on along it."""
    axes = [position for position, size in enumerate(x.shape) if size != 1]
    if not isinstance(x, Bounded) or x.data.constant is None or len(axes) != 1 or has_gaps(x.axes[axes[0]]):
        return None
    return axes[0] if np.array_equal(x.data.constant.ravel(), np.arange(x.data.size)) else None


def size_of(axis: Iterable[Extent]) -> int:
    return math.prod(extent.size for extent in axis)


def room_of(axis: Iterable[Extent]) -> int:
    return math.prod(extent.room for extent in axis)


def tidied(extents: Iterable[Extent]) -> Axis:
    """With neighbours that are fixed as one, and no extent of one position."""
    result: list[Extent] = []
    for extent in extents:
        if result and not sizes.varies(result[-1].size, extent.size):
            result[-1] = Extent(result[-1].size * extent.size, result[-1].room * extent.room)
        elif sizes.varies(extent.size) or extent.size != 1:
            result.append(extent)
    return tuple(result)


def wrap(data: Tensor, axes: Sequence[Axis], *, keeps_zeros: bool = False) -> Tensor:
    axes = [tidied(axis if keeps_zeros else (Extent(*extent[:2]) for extent in axis)) for axis in axes]
    varying = [extent.size for axis in axes for extent in axis if sizes.varies(extent.size)]
    assert data.shape == tuple(map(room_of, axes)), (data, axes)
    if not varying or not data.size:
        return data
    for size in varying:  # now, so that every kernel which could stop at a length comes after it
        value_of(size)
    return Bounded(data, axes)


def with_axis(x: Tensor, data: Tensor, position: int, axis: Axis) -> Tensor:
    """`data`, laid out as `x` but for one axis."""
    axes = axes_of(x)
    axes[position] = axis
    return wrap(data, axes)


def stored(x: Tensor) -> Tensor:
    """The static tensor that has `x` in its leading corner, and anything elsewhere."""
    sizes.mark_mixed(*x.shape)
    return data_of(compacted(x, range(x.rank)))


def lowest(dtype: DType) -> float:
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else int(np.iinfo(dtype).min)


def masked(x: Tensor, axis: int, count: Tensor, fill: TensorLike) -> Tensor:
    """A static `x`, with `fill` from position `count` on. The CPU plan reads this form, and skips what it hides."""
    axis, masks = normalize_axis(axis, x.rank), current_scope().masks
    if (key := (count, x.shape[axis])) not in masks:
        masks[key] = computed(count).reshape(1) > np.arange(x.shape[axis], dtype=np.int32)
    fill = fill.reshape(()) if isinstance(fill, Tensor) else fill
    return tosa.select(masks[key].reshape([-1 if i == axis else 1 for i in range(x.rank)]), x, fill)


def filled(x: Tensor, position: int, fill: TensorLike) -> Tensor:
    """`x`, with `fill` in the unused positions of one axis, for an op that mixes those."""
    axis, data = axes_of(x)[position], data_of(x)
    if not sizes.varies(x.shape[position]):
        return x
    sizes.mark_mixed(x.shape[position])
    y = data.reshape(*data.shape[:position], *(extent.room for extent in axis), *data.shape[position + 1 :])
    for offset, extent in enumerate(axis):
        if sizes.varies(extent.size):
            y = masked(y, position + offset, value_of(extent.size), fill)
    if data.dtype.kind == "i" and data.scale is not None:
        y.quantized_as(data.scale, data.zero_point)
    return wrap(y.reshape(data.shape), axes_of(x))


def has_gaps(axis: Axis) -> bool:
    return sizes.varies(*(extent.size for extent in axis[1:]))


def places(axis: Axis, positions: Tensor) -> Tensor:
    """Where these positions of the axis are stored. They are int32, and not negative."""
    if not has_gaps(axis):
        return positions
    total, stride = tosa.const(0), 1
    for extent in axis[:0:-1]:
        size = value_of(sizes.maximum(extent.size, 1)).reshape(())
        outer = tosa.intdiv(positions, size)
        total, positions, stride = total + (positions - outer * size) * stride, outer, stride * extent.room
    return total + positions * stride


def compacted(x: Tensor, positions: Iterable[int]) -> Tensor:
    """With no gaps along these axes."""
    for position in positions:
        if has_gaps(axis := axes_of(x)[position]):
            sizes.mark_mixed(size := x.shape[position])
            room = min(room_of(axis), sizes.high(size))
            data = tosa.take(data_of(x), places(axis, tosa.arange(room)), position)
            x = with_axis(x, data, position, axis_of(size, room))
    return x


def with_room(x: Tensor, position: int, room: int) -> Tensor:
    """The data of `x`, with no gaps along an axis and exactly that much room."""
    data = data_of(compacted(x, [position]))
    return tosa.pad(data, [(0, (room - size) * (i == position)) for i, size in enumerate(data.shape)])


def same_layout(a: Axis, b: Axis) -> bool:
    return [extent[:2] for extent in a] == [extent[:2] for extent in b]


def aligned(tensors: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
    """The tensors, laid out alike along an axis of each. Those must have one size."""
    axes = [axes_of(x)[position] for x, position in zip(tensors, positions, strict=True)]
    if all(same_layout(axis, axes[0]) for axis in axes):
        return list(tensors)
    if not all(sizes.assume_equal(size_of(axes[0]), size_of(axis)) for axis in axes):
        raise BuildError(f"the axes {list(positions)} of {list(tensors)} must have one size")
    choices = [axis for axis, x in zip(axes, tensors, strict=True) if not _is_splat(x)] or axes
    if all(same_layout(axis, choices[0]) for axis in choices):
        chosen = choices[0]
    else:
        whole = [axis_of(size_of(axis)) if has_gaps(axis) else axis for axis in choices]
        chosen = min(whole, key=lambda axis: (sizes.varies(size_of(axis)), room_of(axis), -len(axis)))
    results = []
    for x, position, axis in zip(tensors, positions, axes, strict=True):
        data = data_of(x)
        if _is_splat(x):
            shape = (*data.shape[:position], room_of(chosen), *data.shape[position + 1 :])
            data = tosa.full(shape, data.numpy().flat[0], data.dtype)
        elif not same_layout(axis, chosen):
            data = with_room(x, position, room_of(chosen))
        results.append(with_axis(x, data, position, chosen))
    return results


def _is_splat(x: Tensor) -> bool:
    values = (x.data if isinstance(x, Bounded) else x).constant
    return values is not None and not any(values.strides)
