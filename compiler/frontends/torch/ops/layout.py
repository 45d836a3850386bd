"""Views, and other ops that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers, lowers_varying
from tosakit.compiler.lowerings import borders, patches
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.runtime.base.errors import UnsupportedError


def along(axis: int, rank: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    return (*[slice(None)] * (axis % rank), key)


@lowers("squeeze")
def squeeze(call: Call, x: Tensor, axes: Any = None) -> Tensor:
    """The trace keeps a named axis, so a call in which that is 1 needs a trace of its own."""
    for size in x.shape if axes is None else [x.shape[axis] for axis in np.ravel(axes) if x.rank]:
        if sizes.varies(size) and all(symbol.is_named for symbol in sizes.symbols_in(size)):
            sizes.assume_at_most(2, size, "an axis that is squeezed has one position")
    return x


@lowers("view.default", "_unsafe_view", "reshape", "_reshape_alias", "unsqueeze", "expand")
@lowers("clone", "alias", "detach", "contiguous", "lift_fresh_copy")
def same_elements(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """Every result is reshaped or broadcast to torch's shape for it."""
    return x


@lowers("resize")
def resize(call: Call, x: Tensor, size: Sequence[int]) -> Tensor:
    return tosa.pad(x.reshape(-1), [(0, math.prod(call.shape) - x.size)])


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    own = dict(zip(axes, x.shape, strict=True))
    return x.reshape([own.get(axis, 1) for axis in range(len(shape))])


@lowers("permute")
def permute(call: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return tosa.transpose(x, order)


@lowers("transpose", "t")
def transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return tosa.transpose(x, order)


@lowers("slice.Tensor")
def slice_(call: Call, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[along(axis, x.rank, slice(start, end, step))]


@lowers("select.int")
def select(call: Call, x: Tensor, axis: int, position: int) -> Tensor:
    return x[along(axis, x.rank, position)]


@lowers("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(call: Call, x: Tensor, parts: Any, axis: int) -> list[Tensor]:
    return tosa.split(x, [shape[axis] for shape in call.shapes], axis)


@lowers("unbind")
def unbind(call: Call, x: Tensor, axis: int) -> list[Tensor]:
    return tosa.split(x, int(x.shape[axis]), axis)


@lowers("cat")
def cat(call: Call, parts: Sequence[Tensor], axis: int) -> Tensor:
    return tosa.concat([call.promote(part) for part in parts], axis)


@lowers("stack")
def stack(call: Call, parts: Sequence[Tensor], axis: int) -> Tensor:
    return tosa.stack([call.promote(part) for part in parts], axis)


@lowers("repeat")
def repeat(call: Call, x: Tensor, counts: Sequence[int]) -> Tensor:
    return tosa.tile(x.reshape((1,) * (len(counts) - x.rank) + x.shape), counts)


@lowers("flip")
def flip(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.rank else ():
        x = tosa.reverse(x, axis)
    return x


@lowers("roll")
def roll(call: Call, x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    x = x if axes else x.reshape(-1)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        moved = shift % x.shape[axis]
        x = tosa.concat(tosa.split(x, [x.shape[axis] - moved, moved], axis)[::-1], axis)
    return x


@lowers("slice_scatter")
def slice_scatter(
    call: Call, x: Tensor, part: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor:
    size = x.shape[axis]
    if sizes.varies(size, start, end):
        first, count, _ = lengths.span(slice(start, end, step), size)
        offsets = tosa.arange(size) - first
        items = offsets if step == 1 else tosa.intdiv(offsets, step)
        is_new = (offsets >= 0) & (items < count) & tosa.equal(items * step, offsets)
        new = tosa.take(call.promote(part), items, axis) if count else x
        return tosa.select(is_new.reshape(-1, *[1] * (x.rank - 1 - axis % x.rank)), new, x)
    positions = range(size)[start:end:step]
    if not positions:
        return x
    part = tosa.broadcast_to(call.promote(part), x[along(axis, x.rank, slice(0, len(positions)))].shape)
    if step == 1:
        head, _, tail = tosa.split(x, [positions[0], len(positions), size - positions[-1] - 1], axis)
        return tosa.concat([head, part, tail], axis)
    sources = np.arange(size, dtype=np.int32)
    sources[positions] = size + np.arange(len(positions))
    return tosa.take(tosa.concat([x, part], axis), sources, axis)


@lowers("select_scatter")
def select_scatter(call: Call, x: Tensor, part: Tensor, axis: int, position: int) -> Tensor:
    start = position % x.shape[axis]
    return slice_scatter(call, x, tosa.expand_dims(part, axis), axis, start, start + 1, 1)


def _padding(rank: int, amounts: Sequence[int]) -> list[tuple[int, int]]:
    """torch lists the last axis first."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


@lowers("constant_pad_nd")
def constant_pad(call: Call, x: Tensor, amounts: Sequence[int], value: float) -> Tensor:
    return tosa.pad(x, _padding(x.rank, amounts), value)


@lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(call: Call, x: Tensor, amounts: Sequence[int]) -> Tensor:
    return borders.pad(x, _padding(x.rank, amounts), borders.mirrored)


@lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(call: Call, x: Tensor, amounts: Sequence[int]) -> Tensor:
    return borders.pad(x, _padding(x.rank, amounts), borders.repeated)


@lowers("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_pad_backward(call: Call, cotangent: Tensor, x: Tensor, amounts: Sequence[int]) -> Tensor:
    for axis, (before, after) in enumerate(_padding(x.rank, amounts)):
        if before or after:
            shape, size = cotangent.shape, x.shape[axis]
            sources = np.clip(np.arange(shape[axis]) - before, 0, size - 1)
            sums = patches.sum_rows(cotangent.reshape(math.prod(shape[:axis]), shape[axis], -1), sources, size)
            cotangent = sums.reshape(*shape[:axis], size, *shape[axis + 1 :])
    return cotangent


@lowers_varying("unfold")
def frames(call: Call, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    positions = tosa.arange(call.shape[axis := axis % x.rank])[:, None] * step + tosa.arange(size)
    return tosa.move_axis(tosa.take(x, positions, axis), axis + 1, -1)


@lowers_varying("diagonal")
def diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = [first % x.rank, second % x.rank]
    rows = x.transpose([*(axis for axis in range(x.rank) if axis not in axes), *axes]).reshape(*call.shape[:-1], -1)
    start = offset if offset >= 0 else -offset * x.shape[second]
    return tosa.take(rows, tosa.arange(call.shape[-1]) * (x.shape[second] + 1) + start, -1)


@lowers("unfold_backward")
def overlap_add(call: Call, frames: Tensor, shape: Sequence[int], axis: int, size: int, step: int) -> Tensor:
    if not shape:
        return frames
    axis %= len(shape)
    targets = np.arange(frames.shape[axis])[:, None] * step + np.arange(size)
    rows = tosa.move_axis(frames, -1, axis + 1).reshape(math.prod(shape[:axis]), targets.size, -1)
    return patches.sum_rows(rows, targets.ravel(), shape[axis])


@lowers("_pad_circular")
def circular_pad(call: Call, x: Tensor, amounts: Sequence[int]) -> Tensor:
    padding = _padding(x.rank, amounts)
    return borders.pad(tosa.pad(x, np.minimum(padding, 0).tolist()), np.maximum(padding, 0).tolist(), borders.wrapped)


@lowers("pad")
def pad(call: Call, x: Tensor, amounts: Sequence[int], mode: str, value: float | None) -> Tensor:
    if mode == "constant":
        return constant_pad(call, x, amounts, value or 0)
    return {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode](call, x, amounts)


def strided_positions(base: Any, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Any:
    """For each element of `base.as_strided(...)`, its flat position in `base`."""

    def addresses(size: Sequence[int], stride: Sequence[int], offset: int) -> Any:
        return offset + np.tensordot(np.array(stride, np.int64), np.indices(size), 1)

    own = addresses(base.shape, base.stride(), base.storage_offset()).ravel()
    wanted = addresses(size, stride, base.storage_offset() if offset is None else offset)
    order = np.argsort(own)
    positions = order[np.minimum(np.searchsorted(own[order], wanted), own.size - 1)]
    if not np.array_equal(own[positions], wanted):
        raise UnsupportedError("it reaches memory outside the tensor that it is given; apply it to the whole tensor")
    return positions.astype(np.int32)


@lowers("as_strided")
def as_strided(call: Call, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    if sizes.varies(*x.shape):
        raise sizes.VaryingSize(*x.shape)
    positions = strided_positions(call.operands[0], size, stride, offset)
    return x if np.array_equal(np.ravel(positions), np.arange(x.size)) else tosa.take(x.reshape(-1), positions)
