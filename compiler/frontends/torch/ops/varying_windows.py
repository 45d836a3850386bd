"""Pools and interpolation along axes whose size varies, where the tables of positions are computed by the model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers_varying
from tosakit.compiler.lowerings import resampling
from tosakit.compiler.lowerings.convolution import channels_first, channels_last
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.ops.window import per_axis


@dataclass(frozen=True)
class Taps:
    """Windows along one axis. `positions` and `inside` are `[windows, taps]`."""

    axis: int
    positions: Tensor
    inside: Tensor

    @classmethod
    def sliding(cls, x: Tensor, axis: int, count: int, kernel: int, stride: int, before: int, dilation: int) -> Taps:
        positions = (tosa.arange(count) * stride - before)[:, None] + np.arange(kernel) * dilation
        return cls(axis, positions, (positions >= 0) & (positions < x.shape[axis]))

    @classmethod
    def adaptive(cls, x: Tensor, axis: int, count: int) -> Taps:
        size, windows = x.shape[axis], tosa.arange(count)[:, None]
        positions = tosa.intdiv(windows * size, count) + tosa.arange(sizes.minimum(size // count + 2, size))
        return cls(axis, positions, positions < tosa.intdiv((windows + 1) * size + (count - 1), count))

    def of(self, x: Tensor, fill: float) -> Tensor:
        """With an axis of taps after that of the windows."""
        return tosa.select(_along(self.inside, x, self.axis), tosa.take(x, self.positions, self.axis), fill)

    def counts(self, x: Tensor) -> Tensor:
        return _along(tosa.reduce_sum(tosa.cast(self.inside, x.dtype), 1), x, self.axis)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.reshape(*values.shape, *[1] * (x.rank - 1 - axis))


def _spatial(rank: int, x: Tensor) -> range:
    return range(x.rank - rank, x.rank)


def _is_fixed(rank: int, call: Call, x: Tensor) -> bool:
    return not sizes.varies(*x.shape[-rank:], *call.shape[-rank:])


def _maxima(x: Tensor, windows: Sequence[Taps]) -> list[Tensor]:
    """One axis at a time from the last, which finds the first of equal values. Then their flat positions."""
    image = x.shape[windows[0].axis :]
    found = tosa.broadcast_to(tosa.arange(math.prod(image)).reshape(image), x.shape)
    for taps in reversed(windows):
        values, axis = taps.of(x, -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min), taps.axis + 1
        best, last = tosa.reduce_max(values, axis, keepdims=True), np.iinfo(np.int32).max
        wins = (values >= best) | ~tosa.equal(values, values)
        x, found = tosa.reduce_max(best, axis), tosa.reduce_min(tosa.select(wins, taps.of(found, last), last), axis)
    return [x, found]


def max_pool(rank: int, call: Call, x: Tensor, kernel: Any, stride: Any, *rest: Any) -> Any:
    geometry = [per_axis(each, rank) for each in (kernel, stride or kernel, *rest[:2])]
    if _is_fixed(rank, call, x) or (rank == 2 and len(call.results) == 1 and geometry[3] == [1, 1]):
        return NotImplemented
    axes = zip(_spatial(rank, x), call.shape[-rank:], *geometry, strict=True)
    return _maxima(x, [Taps.sliding(x, *axis) for axis in axes])[: len(call.results)]


def avg_pool(rank: int, call: Call, x: Tensor, kernel: Any, stride: Any, padding: Any, *options: Any) -> Any:
    ceil_mode, counts_padding, divisor = (*options, None)[:3]
    if _is_fixed(rank, call, x) or x.dtype.kind != "f":
        return NotImplemented
    kernel, stride, padding = (per_axis(each, rank) for each in (kernel, stride or kernel, padding))
    if x.rank == 4 and rank == 2 and x.dtype == np.float32 and not (ceil_mode or divisor or any(padding)):
        return channels_first(tosa.avg_pool2d(channels_last(x), kernel, stride=stride))
    for axis, count, taps, step, before in zip(
        _spatial(rank, x), call.shape[-rank:], kernel, stride, padding, strict=True
    ):
        windows = counted = Taps.sliding(x, axis, count, taps, step, before, 1)
        if counts_padding:  # but not what `ceil_mode` adds
            counted = Taps(axis, windows.positions, windows.positions < x.shape[axis] + before)
        x = tosa.reduce_sum(windows.of(x, 0), axis + 1)
        x = x if divisor else x / counted.counts(x)
    return x / divisor if divisor else x


def adaptive_avg_pool(rank: int, call: Call, x: Tensor, _: Any) -> Any:
    if _is_fixed(rank, call, x):
        return NotImplemented
    for axis, count in reversed(list(zip(_spatial(rank, x), call.shape[-rank:], strict=True))):
        if count == 1:
            x = tosa.mean(x, axis, keepdims=True)
        elif count != x.shape[axis]:
            windows = Taps.adaptive(x, axis, count)
            x = tosa.reduce_sum(windows.of(x, 0), axis + 1) / windows.counts(x)
    return x


def adaptive_max_pool(rank: int, call: Call, x: Tensor, _: Any) -> Any:
    if _is_fixed(rank, call, x):
        return NotImplemented
    return _maxima(x, [Taps.adaptive(x, *pair) for pair in zip(_spatial(rank, x), call.shape[-rank:], strict=True)])


def _cubic_weights(fraction: Tensor) -> list[Tensor]:
    """Keys' kernel with a = -0.75, at the four neighbours."""
    near, far = (fraction, 1 - fraction), (fraction + 1, 2 - fraction)
    inner, outer = [(t * 1.25 - 2.25) * t * t + 1 for t in near], [((t * -0.75 + 3.75) * t - 6) * t + 3 for t in far]
    return [outer[0], *inner, outer[1]]


def _interpolated(x: Tensor, axis: int, new: int, mode: str, align_corners: bool, factor: float | None) -> Tensor:
    """With coordinates in the type of `x`, as torch has them."""
    old, real = x.shape[axis], x.dtype if x.dtype.kind == "f" else np.dtype(np.float32)
    outputs = tosa.cast(tosa.arange(new), real)
    if align_corners:
        at = outputs * (tosa.const(old - 1, real) / tosa.const(sizes.maximum(new - 1, 1), real))
    else:
        scale = tosa.const(1 / factor, real) if factor else tosa.const(old, real) / tosa.const(new, real)
        at = (outputs if mode == "nearest" else outputs + 0.5) * scale
        at = at if mode.startswith("nearest") else at - 0.5 if mode == "cubic" else tosa.clamp(at - 0.5, 0)
    below = tosa.floor(at)
    first, fraction = tosa.cast(below, np.int32), _along(at - below, x, axis)
    if mode.startswith("nearest"):
        return tosa.take(x, first, axis)
    weights = enumerate(_cubic_weights(fraction), -1) if mode == "cubic" else enumerate([1 - fraction, fraction])
    total, *others = (tosa.take(x, first + offset, axis) * weight for offset, weight in weights)
    return sum(others, total)


def interpolate(rank: int, mode: str, call: Call, x: Tensor, _: Any, *options: Any) -> Any:
    is_nearest = mode.startswith("nearest")
    if _is_fixed(rank, call, x) or not (is_nearest or x.dtype.kind == "f"):
        return NotImplemented
    align_corners, factors = (False, options) if is_nearest else (options[0], options[1:])
    if len(factors) == 1 and (rank > 1 or isinstance(factors[0], list)):  # one overload takes them as a list
        factors = factors[0] or (None,) * rank
    axes = list(zip(_spatial(rank, x), call.shape[-rank:], factors, strict=True))
    ratios = [sizes.exact_quotient(new, x.shape[axis]) for axis, new, _ in axes]
    is_whole = all(
        type(ratio) is int and factor in (None, ratio) for ratio, factor in zip(ratios, factors, strict=True)
    )
    if rank == 2 and is_whole and not align_corners and mode != "cubic":
        lines = [(2 * ratio, 2, 1 - ratio) for ratio in filter(None, ratios)]
        if (
            y := resampling.resize(x, call.shape[2:], lines, "NEAREST_NEIGHBOR" if is_nearest else "BILINEAR")
        ) is not None:
            return y
    for axis, new, factor in reversed(axes):
        x = _interpolated(x, axis, new, mode, align_corners, factor)
    return x


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    lowers_varying(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    lowers_varying(f"avg_pool{_rank}d")(partial(avg_pool, _rank))
    lowers_varying(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(partial(adaptive_avg_pool, _rank))
    lowers_varying(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
    lowers_varying(f"upsample_nearest{_rank}d")(partial(interpolate, _rank, "nearest"))
    lowers_varying(f"_upsample_nearest_exact{_rank}d")(partial(interpolate, _rank, "nearest-exact"))
    lowers_varying(f"upsample_{_linear}{_rank}d")(partial(interpolate, _rank, "linear"))
lowers_varying("upsample_bicubic2d")(partial(interpolate, 2, "cubic"))
