"""Interpolation and adaptive pooling: ops that map each spatial axis to another size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.layout import channels_first, channels_last
from tosakit.compiler.frontends.torch.ops.pooling import images, position_of_maximum
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array

_MAX_RESIZE_NUMERATOR, _MAX_RESIZE_SHRINK, _MAX_RESIZE_GROWTH = 2048, 16, 256  # TOSA's limits
_MAX_UNROLLED_TAPS = 4


def _mix(x: Tensor, matrices: Sequence[Array]) -> Tensor:
    """Apply one `[old, new]` matrix to each of the last axes. A product with its zeros would spread a NaN."""
    for axis, matrix in enumerate(matrices, x.rank - len(matrices)):
        if np.array_equal(matrix, np.eye(len(matrix))):
            continue
        if matrix.all():
            x = tosa.move_axis(tosa.move_axis(x, axis, -1) @ matrix, -1, axis)
        else:
            rows = tosa.move_axis(x, axis, 0)
            x = tosa.move_axis(
                _weighted_rows(rows.reshape(len(matrix), -1), matrix).reshape(-1, *rows.shape[1:]), 0, axis
            )
    return x


def _weighted_rows(rows: Tensor, matrix: Array) -> Tensor:
    """`matrix.T @ rows` from the weights that are not zero. A short window repeats its last row, at a share each."""
    counts = np.count_nonzero(matrix, 0)
    taps, last = np.arange(counts.max(initial=1))[:, None], np.maximum(counts - 1, 0)
    sources = np.take_along_axis(np.argsort(matrix == 0, 0, kind="stable"), np.minimum(taps, last), 0)
    weights = (np.take_along_axis(matrix, sources, 0) / np.where(taps < last, 1, len(taps) - last))[..., None]
    if len(taps) <= _MAX_UNROLLED_TAPS:
        y = reduce(tosa.add, (tosa.take(rows, each) * weight for each, weight in zip(sources, weights, strict=True)))
    else:
        y = tosa.reduce_sum(tosa.take(rows, sources) * weights, 0)
    return y if counts.all() else tosa.select(counts[:, None] > 0, y, 0)


def _bins(old: int, new: int) -> Array:
    """`[old, new]`: whether a position lies in an adaptive pool's window."""
    positions, bins = np.arange(old)[:, None], np.arange(new)
    return np.asarray((positions >= bins * old // new) & (positions < -(-(bins + 1) * old // new)))


def _averages(old: Sequence[int], new: Sequence[int]) -> list[Array]:
    return [bins / bins.sum(0) for bins in map(_bins, old, new)]


def adaptive_avg_pool(rank: int, call: Call, x: Tensor, size: Sequence[int]) -> Tensor:
    old, new = x.shape[-rank:], call.shape[-rank:]
    if rank == 2 and x.dtype == np.float32 and not np.mod(old, new).any():
        kernel = np.floor_divide(old, new).tolist()
        return x if old == new else channels_first(tosa.avg_pool2d(images(x, 2), kernel, stride=kernel))
    return _mix(x, _averages(old, new))


def adaptive_avg_pool_backward(rank: int, call: Call, cotangent: Tensor, x: Tensor) -> Tensor:
    return _mix(cotangent, [matrix.T for matrix in _averages(x.shape[-rank:], cotangent.shape[-rank:])])


def adaptive_max_pool(rank: int, call: Call, x: Tensor, size: Sequence[int]) -> list[Tensor]:
    rows, members = x.reshape(-1, math.prod(x.shape[-rank:])), _members(x.shape[-rank:], call.shape[-rank:])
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


def adaptive_max_pool_backward(rank: int, call: Call, cotangent: Tensor, x: Tensor, winners: Tensor) -> Tensor:
    count = math.prod(cotangent.shape[-rank:])
    hits = tosa.equal(winners.reshape(-1, 1, count), np.arange(math.prod(x.shape[-rank:]))[:, None])
    return tosa.reduce_sum(tosa.select(hits, cotangent.reshape(-1, 1, count), 0), 2)


def _resize(x: Tensor, size: Sequence[int], mode: Any, align_corners: bool, factors: Sequence[float | None]) -> Any:
    """TOSA's own op, where its rational coordinates are torch's."""
    scale, offset = [], []
    for old, new, factor in zip(x.shape[2:], size, factors, strict=True):
        terms = (new - 1, old - 1, 0) if align_corners else (2 * new, 2 * old, old - new)
        if min(old, new) == 1 or x.dtype != np.float32 or (factor and not align_corners and factor * old != new):
            return NotImplemented
        numerator, denominator, start = (term // math.gcd(*terms) for term in terms)
        if (
            numerator > _MAX_RESIZE_NUMERATOR
            or not 1 / _MAX_RESIZE_SHRINK < numerator / denominator < _MAX_RESIZE_GROWTH
        ):
            return NotImplemented
        scale += [numerator, denominator]
        offset.append(start)
    return channels_first(tosa.resize(channels_last(x), size, scale, offset, mode=mode))


def _factors(rest: Sequence[Any]) -> Sequence[float | None]:
    """One overload takes a list of scale factors, and the other takes them one by one."""
    return (rest[0] or (None, None)) if len(rest) == 1 else rest


@lowers("upsample_nearest2d")
def upsample_nearest(call: Call, x: Tensor, size: Any, *factors: Any) -> Any:
    if np.mod(call.shape[2:], x.shape[2:]).any():
        return NotImplemented
    return _resize(x, call.shape[2:], "NEAREST_NEIGHBOR", False, _factors(factors))


@lowers("upsample_bilinear2d")
def upsample_bilinear(call: Call, x: Tensor, size: Any, align_corners: bool, *factors: Any) -> Any:
    return _resize(x, call.shape[2:], "BILINEAR", align_corners, _factors(factors))


def _probe(op: Callable[..., Any], old: Sequence[int], new: Sequence[int], options: Sequence[Any], like: Tensor) -> Any:
    """An interpolation is linear and separable, so torch's answers for unit inputs are its matrix for each axis."""
    rank, dtype = len(old), getattr(torch, like.dtype.name)
    flags, factors = options[:-rank], options[-rank:]
    matrices = []
    for before, after, factor in zip(old, new, factors, strict=True):
        units = torch.eye(before, dtype=dtype).reshape(1, before, *[1] * (rank - 1), before)
        answers = op(units, [*[1] * (rank - 1), after], *flags, *[None] * (rank - 1), factor)
        matrices.append(answers.reshape(before, after).numpy())
    return matrices


def interpolate(op: Callable[..., Any], call: Call, x: Tensor, size: Sequence[int], *options: Any) -> Any:
    if call.results[0].dtype.is_floating_point:
        return _mix(x, _probe(op, x.shape[2:], size, options, x))
    return NotImplemented


def interpolate_backward(
    op: Callable[..., Any], call: Call, cotangent: Tensor, size: Sequence[int], shape: Sequence[int], *options: Any
) -> Tensor:
    return _mix(cotangent, [matrix.T for matrix in _probe(op, shape[2:], size, options, cotangent)])


for _rank in (2, 3):
    lowers(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(partial(adaptive_avg_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(adaptive_avg_pool_backward, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d_backward")(partial(adaptive_max_pool_backward, _rank))

_WIDE_KERNELS = ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
_NEAREST = tuple(f"{stem}{rank}d" for stem in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3))
for _name in (*_WIDE_KERNELS, *_NEAREST, "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
    _op = getattr(torch.ops.aten, _name).default
    lowers(f"{_name}_backward")(partial(interpolate_backward, _op))
    if _name in _WIDE_KERNELS:
        lowers(f"{_name}.default")(partial(interpolate, _op))
