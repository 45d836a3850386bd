"""Interpolation and adaptive pooling: ops that map each spatial axis to another size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import resampling
from tosakit.compiler.lowerings.resampling import averages, mix
from tosakit.compiler.tosa import Tensor


def adaptive_avg_pool(rank: int, call: Call, x: Tensor, size: Sequence[int]) -> Tensor:
    return resampling.adaptive_avg_pool(x, call.shape[-rank:])


def adaptive_avg_pool_backward(rank: int, call: Call, cotangent: Tensor, x: Tensor) -> Tensor:
    return mix(cotangent, [matrix.T for matrix in averages(x.shape[-rank:], cotangent.shape[-rank:])])


def adaptive_max_pool(rank: int, call: Call, x: Tensor, size: Sequence[int]) -> list[Tensor]:
    return resampling.adaptive_max_pool(x, call.shape[-rank:])


def adaptive_max_pool_backward(rank: int, call: Call, cotangent: Tensor, x: Tensor, winners: Tensor) -> Tensor:
    count = math.prod(cotangent.shape[-rank:])
    hits = tosa.equal(winners.reshape(-1, 1, count), np.arange(math.prod(x.shape[-rank:]))[:, None])
    return tosa.reduce_sum(tosa.select(hits, cotangent.reshape(-1, 1, count), 0), 2)


def _resize(x: Tensor, size: Sequence[int], mode: Any, align_corners: bool, factors: Sequence[float | None]) -> Any:
    """TOSA's own op, where its rational coordinates are torch's."""
    lines = []
    for old, new, factor in zip(x.shape[2:], size, factors, strict=True):
        if factor and not align_corners and factor * old != new:
            return NotImplemented
        lines.append((new - 1, old - 1, 0) if align_corners else (2 * new, 2 * old, old - new))
    return NotImplemented if (y := resampling.resize(x, size, lines, mode)) is None else y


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
        return mix(x, _probe(op, x.shape[2:], size, options, x))
    return NotImplemented


def interpolate_backward(
    op: Callable[..., Any], call: Call, cotangent: Tensor, size: Sequence[int], shape: Sequence[int], *options: Any
) -> Tensor:
    return mix(cotangent, [matrix.T for matrix in _probe(op, shape[2:], size, options, cotangent)])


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
