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
from tosakit.compiler.frontends.torch.ops.layout import channels_first, channels_last
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import patches
from tosakit.compiler.lowerings.patches import Windows
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.ops import real


def images(x: Tensor, rank: int) -> Tensor:
    """Channels last, and with a batch axis if it had none. `rank` counts the spatial axes."""
    return channels_last(x.reshape(-1, *x.shape[-rank - 1 :]))


def _windows(rank: int, image: Sizes, grid: Sizes, kernel: Sizes, stride: Sizes, *rest: Sizes) -> Windows:
    """`ceil_mode` shows in the grid."""
    return windows_of(image[-rank:], grid[-rank:], kernel, stride or kernel, *rest)


def _is_native(x: Tensor, windows: Windows) -> bool:
    return (
        x.dtype == np.float32 and windows.dilation == (1, 1) and bool(np.less(windows.padding.T, windows.kernel).all())
    )


def _native_options(windows: Windows) -> dict[str, Any]:
    return {"kernel": windows.kernel, "stride": windows.stride, "pad": windows.padding.ravel()}


def position_of_maximum(taps: Tensor, best: Tensor, positions: Array, padding: int, axis: int) -> Tensor:
    """Of equal values torch takes the first, and of NaNs the last. `padding` is the highest position, so never wins."""
    first = tosa.reduce_min(tosa.select(taps >= best, positions, padding), axis)
    if taps.dtype.kind != "f":
        return first
    last_nan = tosa.reduce_max(tosa.select(real.is_nan(taps), positions, -1), axis)
    return tosa.select(last_nan < 0, first, last_nan)


def max_pool(rank: int, call: Call, x: Tensor, *geometry: Any) -> list[Tensor]:
    windows, x = _windows(rank, x.shape, call.shape, *geometry[:4]), images(x, rank)
    shape = (x.shape[0], *windows.grid, x.shape[-1])
    native = _is_native(x, windows)
    if native and len(call.results) == 1:
        return [channels_first(tosa.max_pool2d(x, **_native_options(windows)))]
    taps = patches.unfold(x, windows, -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    best = tosa.reduce_max(taps, 2, keepdims=True)
    winners = position_of_maximum(taps, best, windows.pixels[None, :, :, None], math.prod(windows.image), 2)
    values = tosa.max_pool2d(x, **_native_options(windows)) if native else best
    results = [values, winners][: len(call.results)]
    return [channels_first(result.reshape(shape)) for result in results]


def max_pool_backward(rank: int, call: Call, cotangent: Tensor, x: Tensor, *rest: Any) -> Tensor:
    windows = _windows(rank, x.shape, cotangent.shape, *rest[:4])
    cotangent, winners = (_per_window(y, rank) for y in (cotangent, tosa.cast(rest[-1], np.int32)))
    routed = tosa.select(tosa.equal(winners, windows.pixels[None, :, :, None]), cotangent, 0)
    return channels_first(patches.fold(routed, windows))


def _per_window(y: Tensor, rank: int) -> Tensor:
    """Shaped like patches of one tap."""
    y = images(y, rank)
    return y.reshape(y.shape[0], -1, 1, y.shape[-1])


def _pixel_counts(windows: Windows) -> Array:
    return np.asarray((windows.pixels < math.prod(windows.image)).sum(1).reshape(*windows.grid, 1))


def _divisors(windows: Windows, ceil_mode: bool, count_padding: bool, override: int | None) -> Array:
    """Only the padding that was asked for counts, not what `ceil_mode` adds."""
    if override:
        return np.full((*windows.grid, 1), override)
    if count_padding:
        padded = tuple(size + 2 * amount for size, amount in zip(windows.image, windows.before, strict=True))
        windows = replace(windows, image=padded, before=(0,) * len(padded))
    return _pixel_counts(windows)


def avg_pool(rank: int, call: Call, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *options: Any) -> Tensor:
    windows, x = _windows(rank, x.shape, call.shape, kernel, stride, padding, [1]), images(x, rank)
    divisors = _divisors(windows, *options)
    if _is_native(x, windows):
        y, factors = tosa.avg_pool2d(x, **_native_options(windows)), _pixel_counts(windows) / divisors
        return channels_first(y if (factors == 1).all() else y * factors)
    sums = tosa.reduce_sum(patches.unfold(x, windows), 2).reshape(x.shape[0], *windows.grid, -1)
    return channels_first(sums / divisors if x.dtype.kind == "f" else tosa.intdiv(sums, divisors))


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
