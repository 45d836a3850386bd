"""Rules for ops that rearrange elements."""

from __future__ import annotations

import builtins
import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import Axis, Bounded, Extent
from tosakit.compiler.tosa.core.emit import as_tensor, normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.core.length_rules import rule
from tosakit.compiler.tosa.lengths.axes import (
    aligned,
    axes_of,
    axis_of,
    compacted,
    data_of,
    filled,
    places,
    relaid,
    room_of,
    tidied,
    with_axis,
    wrap,
)
from tosakit.compiler.tosa.lengths.values import contents, value_of
from tosakit.compiler.tosa.ops.layout import spelled_out
from tosakit.runtime.base.errors import BuildError


def _listed(values: Any) -> list[Any]:
    return list(np.array(contents(values) if isinstance(values, Tensor) else values, object).tolist())


def _integers(values: Any) -> list[int]:
    return list(map(sizes.integer, _listed(values)))


def _shape(values: Any) -> list[int]:
    shape = _integers(values)
    if not all(sizes.assume_at_most(0, size, "a size is negative") for size in shape):
        raise BuildError(f"{shape} is no shape")
    return shape


@rule
def full(shape: Sequence[int], value: float, dtype: DTypeLike) -> Tensor:
    return tosa.broadcast_to(tosa.const(value, dtype), shape)


@rule
def arange(count: int) -> Tensor:
    count = sizes.maximum(count, 0)
    if isinstance(y := wrap(tosa.arange(sizes.high(count)), [axis_of(count)]), Bounded):
        y.counts = True
    return y


@rule
def reshape(x: TensorLike, shape: Any) -> Tensor:
    x, wanted = as_tensor(x), _integers(shape)
    if wanted.count(-1) == 1 and 0 not in wanted:
        wanted[wanted.index(-1)] = x.size // -math.prod(wanted)
    if tuple(wanted) == x.shape:
        return x
    if not sizes.assume_at_most(abs(math.prod(_shape(wanted)) - x.size), 0, "a reshape changes the count of elements"):
        raise BuildError(f"cannot reshape {x} to {_integers(shape)}")
    if 0 in wanted:
        return tosa.full(sizes.bounds(wanted), 0, x.dtype)
    extents = tidied(extent for axis in axes_of(x) for extent in axis)
    if (axes := _regrouped(extents, wanted)) is not None:
        return relaid(x, lambda data: data.reshape(list(map(room_of, axes))), axes)
    return _gathered(x, wanted)


def _regrouped(extents: Axis, shape: Sequence[int]) -> list[Axis] | None:
    """The extents dealt out to the axes of `shape`, if that moves no element."""
    pending, axes = deque(extents), []
    for size in shape:
        axis = []
        while pending and size != 1:
            extent = pending.popleft()
            if (rest := sizes.exact_quotient(size, extent.size)) is None:
                inner = sizes.exact_quotient(extent.size, size)
                if inner is None or sizes.varies(inner) or extent.room % inner:
                    return None
                pending.appendleft(Extent(inner, inner))
                extent, rest = Extent(size, extent.room // inner, extent.zeroed), 1
            axis.append(extent)
            size = rest
        if size != 1:
            return None
        axes.append(tuple(axis))
    return None if pending else axes


def _gathered(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A reshape that moves elements. The axes that it keeps at either end stay out of that."""
    most = min(x.rank, len(shape)) - 1
    before = next((i for i in range(most) if x.shape[i] != shape[i]), max(most, 0))
    after = next((i for i in range(most - before) if x.shape[-1 - i] != shape[-1 - i]), max(most - before, 0))
    axes, new = axes_of(x), shape[before : len(shape) - after]
    outer, inner = axes[:before], axes[x.rank - after :]
    old = tidied(extent for axis in axes[before : x.rank - after] for extent in axis)
    sizes.mark_mixed(*new, *(extent.size for extent in old))
    positions = tosa.const(0)
    for size in new:
        positions = positions[..., None] * value_of(size).reshape(()) + tosa.arange(sizes.high(size))
    rows = data_of(x).reshape([room_of(axis) for axis in (*outer, old, *inner)])
    return wrap(tosa.take(rows, places(old, positions), before), [*outer, *map(axis_of, new), *inner])


@rule
def transpose(x: Tensor, perms: Sequence[int]) -> Tensor:
    data, axes = tosa.transpose(data_of(x), perms), axes_of(x)
    return wrap(data, [axes[position] for position in perms], keeps_zeros=True)


def _strided(x: Tensor, position: int, start: int, count: int, step: int = 1) -> Tensor:
    """`count` positions of one axis, all of which it has."""
    if step == 1 and start == 0 and count == x.shape[position]:
        return x
    sizes.mark_mixed(start, count, x.shape[position])
    x = compacted(x, [position])
    data, room = data_of(x), sizes.high(count)
    if sizes.varies(start):
        data = tosa.take(data, value_of(start) + tosa.arange(room) * step, position)
    else:
        taken = range(data.shape[position])[start::step][:room]
        key = builtins.slice(taken.start, taken.stop if taken.stop >= 0 else None, step) if taken else np.s_[:0]
        data = data[(*[builtins.slice(None)] * position, key)]
    return with_axis(x, data, position, axis_of(count if room else 0, data.shape[position]))


@rule
def slice(x: Tensor, start: Any, size: Any) -> Tensor:
    firsts, counts = _shape(start), _shape(size)
    spans = list(zip(firsts, counts, x.shape, strict=False))
    is_within = all(sizes.assume_at_most(first + count, extent) for first, count, extent in spans)
    if not is_within or not len(firsts) == len(counts) == x.rank:
        raise BuildError(f"a slice of size {counts} at {firsts} does not lie within {x}")
    for position, (first, count, _) in enumerate(spans):
        x = _strided(x, position, first, count)
    return x


def _from_end(position: int, size: int) -> int:
    return position + size * sizes.is_at_most(position, -1)


def span(key: builtins.slice, size: int) -> tuple[int, int, int]:
    """The start, count and step of Python's slice."""
    step = 1 if key.step is None else int(key.step)
    least, most = (0, size) if step > 0 else (-1, size - 1)

    def clamped(position: int | None, default: int) -> int:
        if position is None:
            return default
        if not sizes.varies(position) and abs(position) >= np.iinfo(np.int32).max:
            return most if position > 0 else least
        return sizes.minimum(sizes.maximum(_from_end(sizes.integer(position), size), least), most)

    start, stop = clamped(key.start, least if step > 0 else most), clamped(key.stop, most if step > 0 else least)
    return start, sizes.maximum(-((start - stop) // step), 0), step


@rule
def index(x: Tensor, key: object) -> Tensor:
    shape: list[int] = []
    position = 0
    for item in spelled_out(x, key):
        if item is None:
            shape.append(1)
            continue
        size = x.shape[position]
        if isinstance(item, builtins.slice) and item.step != 0:
            x = _strided(x, position, *span(item, size))
            shape.append(x.shape[position])
        elif isinstance(item, sizes.Size | int | np.integer) and _is_within(sizes.integer(item), size):
            x = _strided(x, position, _from_end(sizes.integer(item), size), 1)
        else:
            raise BuildError(f"cannot index axis {position} of {x} with {item!r}; `tosa.take` takes tensors")
        position += 1
    return x.reshape(shape) if x.size else tosa.full(sizes.bounds(shape), 0, x.dtype)


def _is_within(position: int, size: int) -> bool:
    return sizes.assume_at_most(position + 1, size) and sizes.assume_at_most(-position, size)


@rule
def reverse(x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if sizes.varies(size := x.shape[axis]):
        return _strided(x, axis, size - 1, size, -1)
    return wrap(tosa.reverse(data_of(x), axis), axes_of(x))


@rule
def concat(tensors: Sequence[TensorLike], axis: int) -> Tensor:
    dtype = next(x.dtype for x in tensors if isinstance(x, Tensor))
    parts = [part for part in (as_tensor(x, dtype) for x in tensors) if part.size]
    axis = normalize_axis(axis, parts[0].rank)
    if len({part.rank for part in parts}) > 1:
        raise BuildError(f"cannot concatenate {parts} along axis {axis}")
    if len(parts) == 1:
        return parts[0]
    for position in set(range(parts[0].rank)) - {axis}:
        parts = aligned(parts, [position] * len(parts))
    parts = [compacted(part, [axis]) for part in parts]
    counts = [part.shape[axis] for part in parts]
    sizes.mark_mixed(*counts)
    data, total = tosa.concat(list(map(data_of, parts)), axis), sum(counts)
    if sizes.varies(*counts[:-1]):
        sources = wanted = tosa.arange(sizes.high(total))
        rooms = accumulate(data_of(part).shape[axis] for part in parts)
        for start, place in zip(accumulate(counts[:-1]), rooms, strict=False):
            sources = tosa.select(wanted >= value_of(start), wanted + value_of(place - start), sources)
        data = tosa.take(data, sources, axis)
    return with_axis(parts[0], data, axis, axis_of(total, data.shape[axis]))


@rule
def pad(x: Tensor, padding: Any, value: float | Tensor = 0) -> Tensor:
    amounts = np.array(_listed(padding), object).reshape(-1, 2).tolist()
    if len(amounts) != x.rank:
        raise BuildError(f"{x} needs {x.rank} pairs of padding, not {len(amounts)}")
    shape = _shape([size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)])
    fixed = [(0, 0)] * x.rank
    for position, (before, after) in enumerate(amounts):
        if not sizes.varies(x.shape[position], before, after):
            fixed[position] = before, after
        elif before or after:
            x = _padded(x, position, before, after, value)
    axes = [axis_of(size) if any(pair) else axis for axis, size, pair in zip(axes_of(x), shape, fixed, strict=True)]
    return wrap(tosa.pad(data_of(x), fixed, value), axes)


def _padded(x: Tensor, position: int, before: int, after: int, value: float | Tensor) -> Tensor:
    size = x.shape[position] + before + after
    sizes.mark_mixed(x.shape[position], before, after)
    x = compacted(x, [position])
    data, room = data_of(filled(x, position, value) if sizes.high(after) > 0 else x), sizes.high(size)
    ends = (1, 1) if sizes.varies(before) else (before, room - before - data.shape[position])
    data = tosa.pad(data, [ends if i == position else (0, 0) for i in range(x.rank)], value)
    if sizes.varies(before):
        data = tosa.take(data, tosa.arange(room) - value_of(before - 1), position)
    return with_axis(x, data, position, axis_of(size))


@rule
def tile(x: Tensor, multiples: Any) -> Tensor:
    counts = _shape(multiples)
    data = tosa.tile(data_of(x), sizes.bounds(counts))
    return wrap(data, [(*axis_of(count), *axis) for count, axis in zip(counts, axes_of(x), strict=True)])


@rule
def broadcast_to(x: TensorLike, shape: Sequence[int]) -> Tensor:
    x, shape = as_tensor(x), _shape(shape)
    own = (1,) * (len(shape) - x.rank) + x.shape
    pairs = list(zip(own, shape, strict=False))
    if len(own) != len(shape) or not all(size == 1 or sizes.assume_equal(size, wanted) for size, wanted in pairs):
        raise BuildError(f"cannot broadcast {x} to {list(shape)}")
    x = x.reshape(own)
    axes = [axis or axis_of(wanted) for axis, wanted in zip(axes_of(x), shape, strict=True)]
    return wrap(tosa.broadcast_to(data_of(x), list(map(room_of, axes))), axes)
