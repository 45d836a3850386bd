"""Reading and writing windows of a tensor. Its position and its size may be computed at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, is_known, require, size_in
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.symbolic import Sum, sums
from tosakit.compiler.frontends.tflite.values import Ragged
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import Bounded
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.ops import checks
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.runtime.base.errors import FileError

_AT_RUN_TIME = "the start and the size may be computed at run time"


def _clamped(start: Tensor, room: int) -> Tensor:
    """A window that would stick out is moved back inside."""
    if is_known(start):
        return tosa.const(sizes.minimum(sizes.maximum(size_in(start), 0), room), np.int32)
    return tosa.cast(tosa.clamp(start, 0, room), np.int32)


def _fitting(start: Tensor, extent: int, size: int) -> Tensor:
    """`start`, in a call where the window does not stick out."""
    return checks.within(start, 0, extent - size, "the start of a slice")


def _element(positions: Tensor, axis: int, plus: int = 0) -> Tensor:
    """One element, by the shortest way: a constant if it is fixed, and a loop's own counter, whose range is known."""
    element = sums(positions)[axis] + Sum(plus)
    if element.known is not None:
        return tosa.const(element.known, positions.dtype)
    (source, at), *others = element.terms
    if others or element.terms[source, at] != 1:
        source, at, element = positions, axis, Sum(plus)
    value = tosa.cast(source.reshape(-1)[at], positions.dtype)
    return value + element.offset if element.offset else value


def _read(x: Tensor, axis: int, start: Tensor, size: int) -> Tensor:
    if sizes.high(size) < 0 or not sizes.assume_at_most(size, x.shape[axis]):
        raise FileError(f"{size} elements do not fit axis {axis} of {x}")
    if size == x.shape[axis]:
        return x
    start = _clamped(start, x.shape[axis] - size)
    if is_known(start):
        return tosa.narrow(x, axis, size_in(start), size)
    return tosa.take(x, start + tosa.arange(size), axis)


def _write(x: Tensor, axis: int, start: Tensor, update: Tensor) -> Tensor:
    extent, size = x.shape[axis], update.shape[axis]
    start = _clamped(start, extent - size)
    if is_known(start):
        head, _, tail = tosa.split(x, [size_in(start), size, extent - size - size_in(start)], axis)
        return tosa.concat([head, update, tail], axis)
    outer = math.prod(x.shape[:axis])
    rows = tosa.broadcast_to(start + tosa.arange(size), (outer, size))
    return tosa.scatter(x.reshape(outer, extent, -1), rows, update.reshape(outer, size, -1)).reshape(x.shape)


def _update(x: Tensor, starts: Sequence[Tensor], update: Tensor) -> Tensor:
    if update.rank != x.rank or len(starts) != x.rank:
        raise FileError(f"it cannot write {update} into {x} at {len(starts)} positions")
    axis = next((axis for axis in range(x.rank) if x.shape[axis] != update.shape[axis]), None)
    if axis is None or not update.size:
        return update if axis is None else x
    if x.shape[axis + 1 :] != update.shape[axis + 1 :]:
        update = _update(_read(x, axis, starts[axis], update.shape[axis]), starts, update)
    return _write(x, axis, starts[axis], update)


@lowering("DYNAMIC_UPDATE_SLICE", types="moved")
def dynamic_update_slice(node: Node) -> Tensor:
    starts = node.input(2)
    return _update(node.input(0), [_element(starts, axis) for axis in range(starts.size)], node.input(1))


@lowering("SLICE", types="moved", note=_AT_RUN_TIME)
def slice_(node: Node) -> Tensor | Ragged:
    x, begin, given = node.input(0), node.input(1), node.input(2)
    require(begin.size == given.size == x.rank, f"it needs a start and a size for each axis of {x}")
    starts = sums(begin)
    counts = [
        Sum(extent) - start if count.known == -1 else count
        for extent, start, count in zip(x.shape, starts, sums(given), strict=True)
    ]
    if is_known(begin) and not any(count.terms for count in counts):
        return tosa.slice(x, [start.offset for start in starts], [count.offset for count in counts])

    def cut() -> Tensor:
        y: Tensor = x
        for axis, (extent, count) in enumerate(zip(x.shape, counts, strict=True)):
            start, size = _element(begin, axis), count.known
            if size is None:
                listed = _element(given, axis)
                to_end = value_range(listed)[0] < 0
                size = size_in(
                    tosa.select(tosa.equal(listed, -1), extent - start, listed) if to_end else listed, extent
                )
            y = _read(y, axis, _fitting(start, extent, size), size)
        return y

    return Ragged(x, begin, tuple(starts), tuple(counts), cut) if any(count.terms for count in counts) else cut()


def _is_same(a: Tensor, b: Tensor) -> bool:
    return (a.data, a.axes) == (b.data, b.axes) if isinstance(a, Bounded) and isinstance(b, Bounded) else a == b


def splice(parts: Sequence[object], axis: int) -> Tensor | None:
    """`concat(x[:i], item, x[i + len(item):])` is how converters write one item of a TensorList in a loop."""
    match parts:
        case [Ragged() as head, Tensor() as item, Ragged() as tail] if _is_same(head.source, tail.source):
            x = head.source
            axis, whole = normalize_axis(axis, x.rank), [Sum(extent) for extent in x.shape]
            at = head.sizes[axis]
            after = at + Sum(item.shape[axis])
            windows = [(Sum(0), at), (after, whole[axis] - after)]
            for part, window in zip((head, tail), windows, strict=True):
                expected = [window if i == axis else (Sum(0), extent) for i, extent in enumerate(whole)]
                if list(zip(part.starts, part.sizes, strict=True)) != expected:
                    return None
            if (
                item.rank == x.rank
                and item.shape[:axis] + item.shape[axis + 1 :] == x.shape[:axis] + x.shape[axis + 1 :]
            ):
                start = _element(tail.begin, axis, -item.shape[axis])
                return _write(x, axis, _fitting(start, x.shape[axis], item.shape[axis]), item)
    return None


def _is_fixed_span(span: Sum, extent: int) -> bool:
    return span.known is not None and not sizes.varies(span.known) and 0 <= span.known <= sizes.high(extent)


def _between(x: Tensor, axis: int, first: Tensor | None, last: Tensor | None, stride: int) -> Tensor:
    """Python's slice along one axis, with ends that the data decide."""
    extent = x.shape[axis]
    least, most = (0, extent) if stride > 0 else (-1, extent - 1)

    def position(end: Tensor | None, default: int) -> Tensor:
        if end is None:
            return tosa.const(default, np.int32)
        return tosa.cast(tosa.clamp(tosa.select(end < 0, end + extent, end), least, most), np.int32)

    start, stop = position(first, least if stride > 0 else most), position(last, most if stride > 0 else least)
    span = tosa.clamp(stop - start if stride > 0 else start - stop, 0)
    count = size_in(span if abs(stride) == 1 else tosa.intdiv(span + (abs(stride) - 1), abs(stride)), extent)
    if first is None and stride == 1:
        return tosa.narrow(x, axis, 0, count)
    return tosa.take(x, start + tosa.arange(count) * stride, axis)


@lowering("STRIDED_SLICE", types="moved", note=_AT_RUN_TIME)
def strided_slice(node: Node) -> Tensor:
    options, begin, strides = node.options, node.input(1), node.ints(3, "strides")
    masks = options.ellipsis_mask, options.new_axis_mask, options.shrink_axis_mask, options.begin_mask, options.end_mask
    flags = [[bool(mask >> position & 1) for mask in masks] for position in range(len(strides))]
    x: Tensor = node.input(0)
    starts, ends, end_is_size = sums(begin), sums(node.input(2)), options.offset
    skipped = x.rank - sum(not (ellipsis or new_axis) for ellipsis, new_axis, *_ in flags)
    fits = len(starts) == len(ends) == len(strides) and skipped >= 0 and options.ellipsis_mask.bit_count() < 2
    require(fits and 0 not in strides, f"its starts, ends and strides do not fit {x}")
    key: list[object] = []
    axis = 0
    for position, (ellipsis, new_axis, shrink, from_edge, to_edge) in enumerate(flags):
        if ellipsis or new_axis:
            key.append(... if ellipsis else None)
            axis += skipped * ellipsis
            continue
        extent, stride = x.shape[axis], strides[position]
        start = Sum(0 if stride > 0 else extent - 1) if from_edge else starts[position]
        if start.known is not None and (shrink or end_is_size):
            start = Sum(start.offset + extent * sizes.is_positive(-start.offset))
        end = start + ends[position] if end_is_size else ends[position]
        if start.known is not None and (shrink or to_edge or end.known is not None):
            stop = None if to_edge else end.offset
            key.append(start.offset if shrink else slice(None if from_edge else start.offset, stop, stride))
        elif shrink or (stride > 0 and not to_edge and _is_fixed_span(end - start, extent)):
            first, span = _element(begin, position), 1 if shrink else (end - start).offset
            size = span - (span - 1) % stride if span > 1 else span  # up to the last element that is kept
            checks.within(first, -extent, extent - size, "the start of a slice")
            if not shrink and span:
                checks.expect(
                    (first >= 0) | (first < -span), "a slice runs from a negative start to an end that is not"
                )
            x = _read(x, axis, tosa.select(first < 0, first + extent, first), size)
            key.append(0 if shrink else slice(None, None, stride))
        else:
            first, last = (_element(listed, position) for listed in (begin, node.input(2)))
            last = last + tosa.select(first < 0, first + extent, first) if end_is_size and not from_edge else last
            x = _between(x, axis, None if from_edge else first, None if to_edge else last, stride)
            key.append(slice(None))
        axis += 1
    return x[tuple(key)]
