"""Ops that rearrange elements. One that would change nothing returns its input."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.emit import as_tensor, emit, full, normalize_axis, scalar_operand, shape_operand
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.core.sizes import assume_at_most
from tosakit.runtime.base.errors import BuildError

_MAX_CONCAT_OPERANDS = 64  # MAX_TENSOR_LIST_SIZE at TOSA's 8K level


def _sizes(sizes: Sequence[int] | Tensor) -> Sequence[int]:
    """A rule passes on another op's shape operand, which is a constant tensor."""
    return sizes.numpy().tolist() if isinstance(sizes, Tensor) else sizes


@follows_lengths
def reshape(x: TensorLike, shape: Sequence[int] | Tensor) -> Tensor:
    """One size may be -1."""
    x, shape = as_tensor(x), _sizes(shape)
    sizes = [int(size) for size in shape]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise BuildError(f"cannot reshape {x} to {[int(size) for size in shape]}")
    return x if tuple(sizes) == x.shape else emit("reshape", [x, shape_operand(sizes)], sizes, x.dtype)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@follows_lengths
def transpose(x: TensorLike, perms: Sequence[int]) -> Tensor:
    x = as_tensor(x)
    order = [normalize_axis(axis, x.rank) for axis in perms]
    if sorted(order) != list(range(x.rank)):
        raise BuildError(f"{list(perms)} is not a permutation of the axes of {x}")
    if order == sorted(order):
        return x
    return emit("transpose", [x], [x.shape[axis] for axis in order], x.dtype, perms=order)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


@follows_lengths
def slice(x: Tensor, start: Sequence[int] | Tensor, size: Sequence[int] | Tensor) -> Tensor:
    start, size = _sizes(start), _sizes(size)
    if not len(start) == len(size) == x.rank or any(
        first < 0 or count < 0 or first + count > extent
        for first, count, extent in zip(start, size, x.shape, strict=True)
    ):
        raise BuildError(f"a slice of size {list(size)} at {list(start)} does not lie within {x}")
    if tuple(size) == x.shape:
        return x
    return emit("slice", [x, shape_operand(start), shape_operand(size)], size, x.dtype)


def narrow(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    """A slice along one axis."""
    axis = normalize_axis(axis, x.rank)
    return slice(x, [start * (i == axis) for i in range(x.rank)], (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def split(x: Tensor, sizes: int | Sequence[int], axis: int) -> list[Tensor]:
    """Into that many equal parts, or into parts of the given sizes."""
    extent = x.shape[normalize_axis(axis, x.rank)]
    parts = [extent // max(sizes, 1)] * sizes if isinstance(sizes, int) else list(sizes)
    if not assume_at_most(abs(sum(parts) - extent), 0, "an axis does not split into its parts"):
        raise BuildError(f"cannot split axis {axis} of {x} into {sizes}")
    starts = np.cumsum([0, *parts]).tolist()
    return [narrow(x, axis, start, size) for start, size in zip(starts, parts, strict=False)]


@follows_lengths
def concat(tensors: Sequence[TensorLike], axis: int) -> Tensor:
    dtype = next((x.dtype for x in tensors if isinstance(x, Tensor)), None)
    parts = [as_tensor(x, dtype) for x in tensors]
    if not parts:
        raise BuildError("tosa.concat needs at least one tensor")
    parts = [part for part in parts if part.size] or parts[:1]
    axis = normalize_axis(axis, parts[0].rank)
    if len({(part.shape[:axis], part.rank, part.shape[axis + 1 :], part.dtype) for part in parts}) > 1:
        raise BuildError(f"cannot concatenate {parts} along axis {axis}")
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MAX_CONCAT_OPERANDS:
        starts = range(0, len(parts), _MAX_CONCAT_OPERANDS)
        return concat([concat(parts[start : start + _MAX_CONCAT_OPERANDS], axis) for start in starts], axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return emit("concat", parts, shape, parts[0].dtype, axis=axis)


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return concat([expand_dims(x, axis) for x in tensors], axis)


@follows_lengths
def pad(x: Tensor, padding: Sequence[Sequence[int]] | Tensor, value: float | Tensor = 0) -> Tensor:
    """`padding` has a (before, after) pair for each axis. A negative amount crops."""
    if isinstance(padding, Tensor):
        padding = np.reshape(_sizes(padding), (-1, 2)).tolist()
    if len(padding) != x.rank:
        raise BuildError(f"{x} needs {x.rank} pairs of padding, not {len(padding)}")
    amounts = np.array(padding, np.int64).reshape(-1, 2)
    shape = (x.shape + amounts.sum(1)).tolist()
    crop, grow = np.maximum(-amounts, 0), np.maximum(amounts, 0)
    kept = x.shape - crop.sum(1)
    if min(shape, default=0) < 0:
        raise BuildError(f"padding of {amounts.tolist()} crops more than all of {x}")
    if (kept <= 0).any():
        return broadcast_to(reshape(scalar_operand(value, x.dtype), ()), shape)
    x = slice(x, crop[:, 0].tolist(), kept.tolist())
    if not grow.any():
        return x
    return emit("pad", [x, shape_operand(grow.ravel().tolist()), scalar_operand(value, x.dtype)], shape, x.dtype)


@follows_lengths
def tile(x: Tensor, multiples: Sequence[int] | Tensor) -> Tensor:
    multiples = _sizes(multiples)
    if len(multiples) != x.rank or min(multiples, default=0) < 0:
        raise BuildError(f"cannot tile {x} by {list(multiples)}")
    shape = tuple(size * count for size, count in zip(x.shape, multiples, strict=True))
    return x if shape == x.shape else emit("tile", [x, shape_operand(multiples)], shape, x.dtype)


@follows_lengths
def broadcast_to(x: TensorLike, shape: Sequence[int]) -> Tensor:
    x = as_tensor(x)
    sizes = (1,) * (len(shape) - x.rank) + x.shape
    if len(sizes) != len(shape) or any(size not in (1, wanted) for size, wanted in zip(sizes, shape, strict=True)):
        raise BuildError(f"cannot broadcast {x} to {list(shape)}")
    if x.constant is not None and x.size == 1:
        return Tensor(np.broadcast_to(x.constant.reshape(()), tuple(shape)))
    return tile(reshape(x, sizes), [wanted if size == 1 else 1 for size, wanted in zip(sizes, shape, strict=True)])


@follows_lengths
def reverse(x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    return x if x.shape[axis] == 1 else emit("reverse", [x], x.shape, x.dtype, axis=axis)


def spelled_out(x: Tensor, key: object) -> list[object]:
    """The items of an index, with a whole slice for each axis that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    named = sum(item is not None and item is not Ellipsis for item in items)
    if named > x.rank:
        raise BuildError(f"{named} indices are too many for {x}")
    items[at : at + 1] = [builtins.slice(None)] * (x.rank - named)
    return items


@follows_lengths
def index(x: Tensor, key: object) -> Tensor:
    """NumPy's basic indexing: integers, slices with any step, `None` and `...`."""
    ranges: list[range] = []
    shape: list[int] = []
    for item in spelled_out(x, key):
        if item is None:
            shape.append(1)
            continue
        positions = range(x.shape[len(ranges)])
        if isinstance(item, builtins.slice) and item.step != 0:
            ranges.append(positions[item])
            shape.append(len(ranges[-1]))
        elif isinstance(item, int | np.integer) and -len(positions) <= item < len(positions):
            ranges.append(range(positions[item], positions[item] + 1))
        else:
            raise BuildError(f"cannot index axis {len(ranges)} of {x} with {item!r}; `tosa.take` takes tensors")
    if 0 in shape:
        return full(shape, 0, x.dtype)
    x = slice(x, [min(r[0], r[-1]) for r in ranges], [abs(r[-1] - r[0]) + 1 for r in ranges])
    for axis, positions in enumerate(ranges):
        x = _every_nth(reverse(x, axis) if positions.step < 0 else x, axis, abs(positions.step))
    return reshape(x, shape)


def _every_nth(x: Tensor, axis: int, step: int) -> Tensor:
    """TOSA's slice has no stride, so group the axis by `step` and keep the first of each group."""
    if step == 1 or x.shape[axis] == 1:
        return x
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = -(-extent // step)
    flat = pad(reshape(x, (math.prod(before), extent, -1)), [(0, 0), (0, count * step - extent), (0, 0)])
    firsts = narrow(reshape(flat, (math.prod(before), count, step, -1)), 2, 0, 1)
    return reshape(firsts, (*before, count, *after))
