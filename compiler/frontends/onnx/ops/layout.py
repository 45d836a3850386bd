"""Ops that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.ops.creation import zero_of
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, entries, likely_distance, numbers, shape_in, sizes_in
from tosakit.compiler.frontends.onnx.values import Item
from tosakit.compiler.lowerings import borders, indexing
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.base import limits


@lowers("Identity", takes="values")
def identity(node: Node, x: Item) -> Item:
    return x


@lowers("Reshape", takes="elements")
def reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = sizes_in(shape, "shape")
    return tosa.reshape(x, [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(wanted)])


@lowers("Flatten", takes="elements")
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze", takes="elements")
def squeeze(node: Node, x: Tensor, axes: Any = None) -> Tensor:
    chosen = [normalize_axis(axis, x.rank) for axis in numbers(axes, "axes")]
    chosen = chosen or [axis for axis, size in enumerate(x.shape) if size == 1]
    require(all(x.shape[axis] == 1 for axis in chosen), f"the axes {chosen} of {x} are not all of size 1")
    return tosa.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@lowers("Unsqueeze", takes="elements")
def unsqueeze(node: Node, x: Tensor, axes: Any) -> Tensor:
    chosen, shape = numbers(axes, "axes"), list(x.shape)
    for axis in sorted(normalize_axis(axis, x.rank + len(chosen)) for axis in chosen):
        shape.insert(axis, 1)
    return tosa.reshape(x, shape)


@lowers("Transpose", takes="elements")
def transpose(node: Node, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return tosa.transpose(x, perm or range(x.rank)[::-1])


@lowers("Concat", takes="elements")
def concat(node: Node, *parts: Tensor, axis: int) -> Tensor:
    if any(part.size for part in parts):
        return tosa.concat(parts, axis)
    return tosa.const(np.concatenate([part.numpy() for part in parts], axis))


@lowers("Split", takes="elements")
def split(node: Node, x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None) -> list[Tensor]:
    count, size = len(node.operator.outputs), x.shape[axis]
    each = -(-size // count)
    return tosa.split(x, numbers(split, "sizes") or [*[each] * (count - 1), size - each * (count - 1)], axis)


@lowers("Expand", takes="elements")
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return tosa.broadcast_to(x, sizes.broadcast_shapes(x.shape, tuple(shape_in(shape))))


@lowers("Tile", takes="elements")
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    return tosa.tile(x, shape_in(repeats))


@lowers("Slice", takes="elements")
def slice_(node: Node, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = entries(starts), entries(ends)
    axes, steps = numbers(axes, "axes") or range(len(starts)), numbers(steps, "steps") or [1] * len(starts)
    key = [slice(None)] * x.rank
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if isinstance(start, Tensor) or isinstance(end, Tensor):
            x = _computed_slice(x, start, end, normalize_axis(axis, x.rank), step)
        else:
            key[axis] = slice(start if step > 0 else sizes.maximum(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


def _computed_slice(x: Tensor, start: Any, end: Any, axis: int, step: int) -> Tensor:
    """`x[i : i + 1]` gets a fixed size, which a loop's state needs. A call in which it would be empty fails."""

    def clamped(position: Any, least: int) -> Tensor:
        at = tosa.cast(
            position.reshape(()) if isinstance(position, Tensor) else tosa.const(position, np.int64), np.int64
        )
        return tosa.cast(
            tosa.minimum(tosa.maximum(tosa.select(at < 0, at + size, at), least), size - (step < 0)), np.int32
        )

    size, stride = x.shape[axis], min(abs(step), limits.MAX_ELEMENTS // 2)
    first, last = clamped(start, 0), clamped(end, -(step < 0))
    distance = likely_distance(start, end) if isinstance(start, Tensor) and isinstance(end, Tensor) else None
    reach = math.ceil(min(distance, sizes.high(size))) if distance and distance > 0 < step else sizes.high(size)
    count = tosa.intdiv(tosa.clamp(last - first if step > 0 else first - last, 0) + (stride - 1), stride)
    length = lengths.size_from(count, -(-reach // stride), int(distance == 1))
    if not isinstance(start, Tensor) and start == 0 and step == 1:
        return tosa.narrow(x, axis, 0, length)
    return indexing.take(x, first + arange(length) * (stride if step > 0 else -stride), axis)


@lowers("Pad", takes="elements")
def pad(node: Node, x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    amounts, chosen = numbers(pads, "pads"), numbers(axes, "axes") or range(x.rank)
    padding = [(0, 0)] * x.rank
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        padding[axis] = before, after
    shape_in([size + sum(sides) for size, sides in zip(x.shape, padding, strict=True)])
    if mode == "constant":
        is_absent = value is None or (isinstance(value, Tensor) and not value.size)
        return tosa.pad(x, padding, zero_of(node.dtype()) if is_absent else value)
    border = {"edge": borders.repeated, "reflect": borders.mirrored, "wrap": borders.wrapped}[mode]
    x = tosa.pad(x, [(min(before, 0), min(after, 0)) for before, after in padding])
    for axis, (before, after) in enumerate(padding):
        sides = [(max(before, 0), max(after, 0)) if each == axis else (0, 0) for each in range(x.rank)]
        if mode != "edge" and isinstance(size := x.shape[axis], int) and max(before, after) >= size:
            sources = np.pad(arange(size).numpy(), sides[axis], mode)  # type: ignore[call-overload]
            x = indexing.take(x, tosa.const(sources), axis)  # the border goes round more than once
        else:
            x = borders.pad(x, sides, border)
    return x


@lowers("DepthToSpace", takes="elements")
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    blocks = {"DCR": (blocksize, blocksize, -1), "CRD": (-1, blocksize, blocksize)}[mode]
    y = x.reshape(batch, *blocks, height, width).transpose((0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return y.reshape(batch, -1, height * blocksize, width * blocksize)


@lowers("SpaceToDepth", takes="elements")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    y = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    y = y.transpose({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return y.reshape(batch, -1, height // blocksize, width // blocksize)


def reversed_within(x: Tensor, counts: Tensor) -> Tensor:
    """`[batch, time, ...]`, with the first `counts` steps of each item in reverse."""
    times, ends = arange(x.shape[1]), tosa.cast(checks.within(counts, 0, x.shape[1], "a length"), np.int32)[:, None]
    return tosa.gather(x.reshape(*x.shape[:2], -1), tosa.select(times < ends, ends - 1 - times, times)).reshape(x.shape)


@lowers("ReverseSequence", takes="elements")
def reverse_sequence(node: Node, x: Tensor, counts: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "the batch and the time must be its first two axes")
    return tosa.move_axis(reversed_within(tosa.move_axis(x, batch_axis, 0), counts), 0, batch_axis)
