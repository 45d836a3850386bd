"""Max and average pools of one to three axes, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.convolution import Sizes, windows_of
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import patches, pooling
from tosakit.compiler.lowerings.convolution import channels_first, channels_last
from tosakit.compiler.lowerings.patches import Windows
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array


def images(x: Tensor, rank: int) -> Tensor:
    """Channels last, and with a batch axis if it had none. `rank` counts the spatial axes."""
    return channels_last(x.reshape(-1, *x.shape[-rank - 1 :]))


def _windows(rank: int, image: Sizes, grid: Sizes, kernel: Sizes, stride: Sizes, *rest: Sizes) -> Windows:
    """`ceil_mode` shows in the grid."""
    return windows_of(image[-rank:], grid[-rank:], kernel, stride or kernel, *rest)


def max_pool(rank: int, call: Call, x: Tensor, *geometry: Any) -> list[Tensor]:
    windows, x = _windows(rank, x.shape, call.shape, *geometry[:4]), images(x, rank)
    return [channels_first(y) for y in pooling.max_pool(x, windows, with_positions=len(call.results) > 1)]


def max_pool_backward(rank: int, call: Call, cotangent: Tensor, x: Tensor, *rest: Any) -> Tensor:
    windows = _windows(rank, x.shape, cotangent.shape, *rest[:4])
    cotangent, winners = (_per_window(y, rank) for y in (cotangent, tosa.cast(rest[-1], np.int32)))
    routed = tosa.select(tosa.equal(winners, windows.pixels[None, :, :, None]), cotangent, 0)
    return channels_first(patches.fold(routed, windows))


def _per_window(y: Tensor, rank: int) -> Tensor:
    """Shaped like patches of one tap."""
    y = images(y, rank)
    return y.reshape(y.shape[0], -1, 1, y.shape[-1])


def _divisors(windows: Windows, ceil_mode: bool, count_padding: bool, override: int | None) -> Array:
    """Only the padding that was asked for counts, not what `ceil_mode` adds."""
    if override:
        return np.full((*windows.grid, 1), override)
    if count_padding:
        padded = tuple(size + 2 * amount for size, amount in zip(windows.image, windows.before, strict=True))
        windows = replace(windows, image=padded, before=(0,) * len(padded))
    return pooling.pixel_counts(windows)


def avg_pool(rank: int, call: Call, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *options: Any) -> Tensor:
    windows, x = _windows(rank, x.shape, call.shape, kernel, stride, padding, [1]), images(x, rank)
    return channels_first(pooling.avg_pool(x, windows, _divisors(windows, *options)))


def avg_pool_backward(rank: int, call: Call, cotangent: Tensor, x: Tensor, *geometry: Sequence[int]) -> Tensor:
    kernel, stride, padding, *options = geometry
    windows = _windows(rank, x.shape, cotangent.shape, kernel, stride, padding, [1])
    shares = _per_window(cotangent, rank) / _divisors(windows, *options).reshape(-1, 1, 1)  # type: ignore[arg-type]
    return channels_first(patches.fold(tosa.tile(shares, [1, 1, math.prod(windows.kernel), 1]), windows))


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(max_pool_backward, _rank))
    lowers(f"avg_pool{_rank}d")(partial(avg_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(avg_pool_backward, _rank))
