"""Max and average pools of one to three axes, with channels last."""

from __future__ import annotations

import math
from dataclasses import astuple
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.lowerings import patches
from tosakit.compiler.lowerings.patches import Windows
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.ops import real


def _is_native(windows: Windows) -> bool:
    return windows.dilation == (1, 1) and bool(np.less(windows.padding.T, windows.kernel).all())


def _native_options(windows: Windows) -> dict[str, Any]:
    return {"kernel": windows.kernel, "stride": windows.stride, "pad": windows.padding.ravel()}


def position_of_maximum(taps: Tensor, best: Tensor, positions: Array, padding: int, axis: int) -> Tensor:
    """The first of equal values, or the last NaN. `padding` is the highest position, so never wins."""
    first = tosa.reduce_min(tosa.select(taps >= best, positions, padding), axis)
    if taps.dtype.kind != "f":
        return first
    last_nan = tosa.reduce_max(tosa.select(real.is_nan(taps), positions, -1), axis)
    return tosa.select(last_nan < 0, first, last_nan)


def max_pool(x: Tensor, windows: Windows, *, with_positions: bool = False) -> list[Tensor]:
    shape = (x.shape[0], *windows.grid, x.shape[-1])
    native = x.dtype in (np.float32, np.int8) and _is_native(windows)
    if native and not with_positions:
        return [tosa.max_pool2d(x, **_native_options(windows))]
    taps = patches.unfold(x, windows, -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    best = tosa.reduce_max(taps, 2, keepdims=True)
    winners = position_of_maximum(taps, best, windows.pixels[None, :, :, None], math.prod(windows.image), 2)
    values = tosa.max_pool2d(x, **_native_options(windows)) if native else best
    return [result.reshape(shape) for result in [values, winners][: 1 + with_positions]]


def pixel_counts(windows: Windows) -> Array:
    """`[*grid, 1]`: how many taps of each window lie within the image."""
    counts = np.ones((), np.int64)
    for size, count, taps, stride, dilation, before in zip(*astuple(windows), strict=True):
        starts = np.arange(count) * stride - before
        first, end = (np.clip(-((starts - edge) // dilation), 0, taps) for edge in (0, size))
        counts = np.multiply.outer(counts, end - first)
    return counts[..., None]


def avg_pool(x: Tensor, windows: Windows, divisors: Array | None = None) -> Tensor:
    """Without `divisors`, each window's is the count of its pixels."""
    if x.dtype == np.float32 and _is_native(windows):
        y = tosa.avg_pool2d(x, **_native_options(windows))
        factors = np.ones(1) if divisors is None else pixel_counts(windows) / divisors
        return y if (factors == 1).all() else y * factors
    divisors = pixel_counts(windows) if divisors is None else divisors
    sums = tosa.reduce_sum(patches.unfold(x, windows), 2).reshape(x.shape[0], *windows.grid, -1)
    return sums / divisors if x.dtype.kind == "f" else tosa.intdiv(sums, divisors)
