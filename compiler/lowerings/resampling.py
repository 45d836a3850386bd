"""Interpolation and adaptive pooling, which map each of the last axes to another size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.lowerings.convolution import channels_first, channels_last
from tosakit.compiler.lowerings.pooling import position_of_maximum
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array, Shape

_MAX_RESIZE_NUMERATOR, _MAX_RESIZE_SHRINK, _MAX_RESIZE_GROWTH = 2048, 16, 256  # TOSA's limits
_MAX_UNROLLED_TAPS = 4


def mix(x: Tensor, matrices: Sequence[Array]) -> Tensor:
    """Apply one `[old, new]` matrix to each of the last axes. A product with its zeros would spread a NaN."""
    for axis, matrix in enumerate(matrices, x.rank - len(matrices)):
        if np.array_equal(matrix, np.eye(len(matrix))):
            continue
        if matrix.all():
            x = tosa.move_axis(tosa.move_axis(x, axis, -1) @ matrix, -1, axis)
        else:
            counts = np.count_nonzero(matrix, 0)
            x = blend(x, axis, *_taps(matrix, counts))
            x = x if counts.all() else tosa.select(counts.reshape(-1, *[1] * (x.rank - axis - 1)) > 0, x, 0)
    return x


def _taps(matrix: Array, counts: Array) -> tuple[Array, Array]:
    """The weights that are not zero, and their sources. A short window repeats its last, at a share each."""
    taps, last = np.arange(counts.max(initial=1))[:, None], np.maximum(counts - 1, 0)
    sources = np.take_along_axis(np.argsort(matrix == 0, 0, kind="stable"), np.minimum(taps, last), 0)
    return sources, np.take_along_axis(matrix, sources, 0) / np.where(taps < last, 1, len(taps) - last)


def blend(x: Tensor, axis: int, sources: Array, weights: Array) -> Tensor:
    """Along an axis, the sums of the elements at `sources` times `weights`, which are both `[taps, new]`."""
    moved = tosa.move_axis(x, axis, 0)
    rows, weights = moved.reshape(x.shape[axis], -1), weights[..., None]
    if len(sources) <= _MAX_UNROLLED_TAPS:
        y = reduce(tosa.add, (tosa.take(rows, each) * weight for each, weight in zip(sources, weights, strict=True)))
    else:
        y = tosa.reduce_sum(tosa.take(rows, sources) * weights, 0)
    return tosa.move_axis(y.reshape(-1, *moved.shape[1:]), 0, axis)


def _bins(old: int, new: int) -> Array:
    """`[old, new]`: whether a position lies in an adaptive pool's window."""
    positions, bins = np.arange(old)[:, None], np.arange(new)
    return np.asarray((positions >= bins * old // new) & (positions < -(-(bins + 1) * old // new)))


def averages(old: Sequence[int], new: Sequence[int]) -> list[Array]:
    return [bins / bins.sum(0) for bins in map(_bins, old, new)]


def adaptive_avg_pool(x: Tensor, new: Shape) -> Tensor:
    rank, old = len(new), x.shape[-len(new) :]
    if rank == 2 and x.dtype == np.float32 and not np.mod(old, new).any():
        kernel = np.floor_divide(old, new).tolist()
        images = x.reshape(-1, *x.shape[-3:])
        return x if old == new else channels_first(tosa.avg_pool2d(channels_last(images), kernel, stride=kernel))
    return mix(x, averages(old, new))


def adaptive_max_pool(x: Tensor, new: Shape) -> list[Tensor]:
    """The maxima and their flat positions, each as `[images, windows]`."""
    rows, members = x.reshape(-1, math.prod(x.shape[-len(new) :])), _members(x.shape[-len(new) :], new)
    taps = tosa.take(rows.transpose(1, 0), members)
    best = tosa.reduce_max(taps, 1, keepdims=True)
    winners = position_of_maximum(taps, best, members[..., None], rows.shape[1], 1)
    return [best[:, 0].transpose(1, 0), winners.transpose(1, 0)]


def _members(old: Sequence[int], new: Sequence[int]) -> Array:
    """`[windows, taps]`: the flat positions in each window. A short window repeats its last."""
    flat = np.zeros((1, 1), np.int32)
    for size, bins in zip(old, map(_bins, old, new), strict=True):
        counts = bins.sum(0)[:, None]
        positions = bins.argmax(0)[:, None] + np.minimum(np.arange(counts.max()), counts - 1)
        flat = (flat[:, None, :, None] * size + positions[None, :, None, :]).reshape(len(flat) * len(positions), -1)
    return flat.astype(np.int32)


def resize(x_nchw: Tensor, size: Sequence[int], lines: Sequence[tuple[int, int, int]], mode: Any) -> Tensor | None:
    """TOSA's own op, if it can be. With an axis' line `(n, d, start)`, output `i` samples at `(i * d + start) / n`."""
    if x_nchw.dtype != np.float32 or 1 in (*x_nchw.shape[2:], *size):
        return None
    scale, offset = [], []
    for terms in lines:
        n, d, start = (term // math.gcd(*terms) for term in terms)
        if n > _MAX_RESIZE_NUMERATOR or not 1 / _MAX_RESIZE_SHRINK < n / d < _MAX_RESIZE_GROWTH:
            return None
        scale += [n, d]
        offset.append(start)
    return channels_first(tosa.resize(channels_last(x_nchw), size, scale, offset, mode=mode))
