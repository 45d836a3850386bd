"""Reading an image between its pixels, at positions that tensors give."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.ops.resize import cubic
from tosakit.compiler.frontends.onnx.ops.windows import windows_over
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.lowerings.convolution import channels_first, channels_last, convolve
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import checks, real
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError

Taps = list[tuple[Tensor, Tensor]]  # along one axis: whole positions, as floats, and their weights


def _linear_taps(at: Tensor) -> Taps:
    below = tosa.floor(at)
    return [(below, below + 1 - at), (below + 1, at - below)]


def _cubic_taps(at: Tensor) -> Taps:
    below = tosa.floor(at)
    return [(below + step, cubic(abs(below + step - at), -0.75)[step in (-1, 2)]) for step in range(-1, 3)]


def _sampled(images: Tensor, axes: Sequence[Taps]) -> Tensor:
    """From `[N, *sizes, C]` and taps of `[N, points]` to `[N, points, C]`. What lies outside counts as zero."""
    pixels, terms = images.reshape(images.shape[0], -1, images.shape[-1]), []
    for corner in itertools.product(*axes):
        rows, weight, inside = tosa.const(0), tosa.const(1, images.dtype), tosa.const(True)
        for size, (at, share) in zip(images.shape[1:-1], corner, strict=True):
            rows, weight = rows * size + tosa.cast(tosa.clamp(at, 0, size - 1), np.int32), weight * share
            inside &= (at >= 0) & (at < size)
        terms.append(tosa.select(inside[..., None], tosa.gather(pixels, rows) * weight[..., None], 0))
    return reduce(tosa.add, terms)


@lowers("GridSample")
def grid_sample(
    node: Node, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    def padded(at: Tensor, size: int) -> Tensor:
        if padding_mode == "reflection":
            low, span = (0, max(size - 1, 1)) if align_corners else (-0.5, size)
            within = at - low - tosa.floor((at - low) / (2 * span)) * (2 * span)
            at = span - abs(within - span) + low
        return {"zeros": at, "border": (clamped := tosa.clamp(at, 0, size - 1)), "reflection": clamped}[padding_mode]

    def taps(share: Tensor, size: int) -> Taps:
        at = (share + 1) * ((size - 1) / 2) if align_corners else ((share + 1) * size - 1) / 2
        if mode.endswith("cubic"):
            return [(padded(tap, size), weight) for tap, weight in _cubic_taps(at)]
        if mode == "nearest":
            return [(real.round_half_even(padded(at, size)), tosa.const(1, at.dtype))]
        return _linear_taps(padded(at, size))

    require(
        x.rank <= 5 and mode.removeprefix("bi") in ("linear", "nearest", "cubic"), f"it cannot sample {x} as {mode}"
    )
    points = tosa.cast(grid, x.dtype).reshape(x.shape[0], -1, x.rank - 2)
    y = _sampled(channels_last(x), [taps(points[..., -1 - axis], size) for axis, size in enumerate(x.shape[2:])])
    return channels_first(y.reshape(*grid.shape[:-1], x.shape[1]))


@lowers("RoiAlign")
def roi_align(
    node: Node,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if sampling_ratio < 1 or mode != "avg":
        raise UnsupportedError("only the average of a fixed number of samples is supported; set its sampling_ratio")
    is_centred = coordinate_transformation_mode == "half_pixel" or (
        node.opset >= 16 and not coordinate_transformation_mode
    )
    corners = rois * spatial_scale - 0.5 * is_centred
    shape = (rois.shape[0], output_height, output_width, sampling_ratio, sampling_ratio)
    limits.check_table(math.prod(shape[1:]))

    def flat(y: Tensor) -> Tensor:
        return tosa.broadcast_to(y, shape).reshape(1, -1)

    def taps(axis: int) -> Taps:
        start, size, bins = corners[:, 1 - axis], x.shape[2 + axis], shape[1 + axis]
        extent = tosa.clamp(corners[:, 3 - axis] - start, None if is_centred else 1)
        shares = (np.arange(bins)[:, None] + (np.arange(sampling_ratio) + 0.5) / sampling_ratio) / bins
        shares = shares.reshape((1, bins, 1, -1) if axis else (bins, 1, -1, 1))
        at = flat(start.reshape(-1, 1, 1, 1, 1) + extent.reshape(-1, 1, 1, 1, 1) * shares)
        is_near = (at >= -1) & (at <= size)
        return [(tap, tosa.select(is_near, weight, 0)) for tap, weight in _linear_taps(tosa.clamp(at, 0, size - 1))]

    image = flat(tosa.cast(checks.positions(batch_indices, x.shape[0]), x.dtype).reshape(-1, 1, 1, 1, 1))
    y = _sampled(channels_last(x)[None], [[(image, tosa.const(1, x.dtype))], taps(0), taps(1)])
    return channels_first(tosa.mean(y.reshape(*shape[:3], -1, x.shape[1]), 3))


@lowers("DeformConv")
def deform_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Any,
) -> Tensor:
    """The sampled patches lie side by side, for a plain convolution to sum."""
    windows = windows_over(x.shape[2:], weight.shape[2:], **geometry)
    rank, count, taps, lanes = x.rank - 2, math.prod(windows.grid), math.prod(windows.kernel), x.shape[0] * offset_group
    limits.check_table(count * taps)
    origins, steps = np.indices(windows.grid).reshape(rank, 1, -1), np.indices(windows.kernel).reshape(rank, -1, 1)
    offsets, axes = offset.reshape(lanes, taps, rank, count), []
    for axis in range(rank):
        usual = origins[axis] * windows.stride[axis] + steps[axis] * windows.dilation[axis] - windows.before[axis]
        axes.append(_linear_taps((offsets[:, :, axis] + usual).reshape(lanes, -1)))
    y = _sampled(channels_last(x.reshape(lanes, -1, *windows.image)), axes)
    y = y if mask is None else y * mask.reshape(lanes, -1, 1)
    patches_nwtc = (
        y.reshape(x.shape[0], offset_group, taps, count, -1)
        .transpose(0, 3, 2, 1, 4)
        .reshape(x.shape[0], count, taps, -1)
    )
    each = windows_over((count, taps), (1, taps))
    y = convolve(patches_nwtc, channels_last(weight.reshape(*weight.shape[:2], 1, taps)), bias, each, group)
    return channels_first(y.reshape(x.shape[0], *windows.grid, -1))
