"""Convolutions and pools, and the ops that undo them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, numbers, shape_in
from tosakit.compiler.frontends.onnx.values import index
from tosakit.compiler.lowerings import indexing, patches, pooling, resampling
from tosakit.compiler.lowerings.convolution import as_rows, channels_first, channels_last, convolve, convolve_transposed
from tosakit.compiler.lowerings.patches import Windows
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError

Sizes = Sequence[int]


def _before(total: int, auto_pad: str) -> int:
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2


def _per_axis(rank: int, strides: Sizes, dilations: Sizes, pads: Sizes) -> tuple[Shape, Shape, Shape]:
    strides, dilations, pads = (
        tuple(strides or [1] * rank),
        tuple(dilations or [1] * rank),
        tuple(pads or [0, 0] * rank),
    )
    require(len(strides) == len(dilations) == rank == len(pads) / 2, f"it needs strides and pads for {rank} axes")
    require(min(*strides, *dilations) > 0 and min(pads) >= 0, "its strides or its pads are negative")
    return strides, dilations, pads


def windows_over(
    image: Shape,
    kernel: Sizes,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Windows:
    require(tuple(kernel_shape or kernel) == tuple(kernel) and min(kernel) > 0, f"its kernel cannot be {kernel_shape}")
    require(auto_pad in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"it cannot pad as {auto_pad!r}")
    strides, dilations, pads = _per_axis(len(image), strides, dilations, () if auto_pad == "VALID" else pads)
    grid, before = [], []
    for size, taps, stride, dilation, first, last in zip(
        image, kernel, strides, dilations, pads[: len(image)], pads[len(image) :], strict=True
    ):
        reach = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = (size + stride - 1) // stride
            first = _before(sizes.maximum((count - 1) * stride + reach - size, 0), auto_pad)
        elif ceil_mode:  # but no window starts in the padding after the image
            count = sizes.minimum(size + first + last - reach + stride - 1, size + first - 1) // stride + 1
        else:
            count = (size + first + last - reach) // stride + 1
        grid.append(count)
        before.append(first)
    require(not any(isinstance(count, int) and count < 1 for count in grid), f"its window is larger than {list(image)}")
    limits.check_shape(sizes.bounds(grid))
    return Windows(image, tuple(grid), tuple(kernel), strides, dilations, tuple(before))


@lowers("Conv")
def conv(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any
) -> Tensor:
    windows = windows_over(x.shape[2:], weight.shape[2:], **geometry)
    return channels_first(convolve(channels_last(x), channels_last(weight), bias, windows, group))


@lowers("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    grid, kernel, rank = x.shape[2:], weight.shape[2:], x.rank - 2
    strides, dilations, pads = _per_axis(rank, strides, dilations, () if auto_pad == "VALID" else pads)
    axes = zip(grid, kernel, strides, dilations, output_padding or [0] * rank, strict=True)
    full = [(size - 1) * stride + (taps - 1) * dilation + 1 + more for size, taps, stride, dilation, more in axes]
    if output_shape or auto_pad.startswith("SAME"):
        image = output_shape[-rank:] or [
            min(size * stride, most) for size, stride, most in zip(grid, strides, full, strict=True)
        ]
        before = [_before(max(most - size, 0), auto_pad) for most, size in zip(full, image, strict=True)]
    else:
        image, before = [most - pads[axis] - pads[rank + axis] for axis, most in enumerate(full)], list(pads[:rank])
    limits.check_shape(sizes.bounds(full))
    windows = Windows(tuple(image), grid, kernel, strides, dilations, tuple(before))
    return channels_first(convolve_transposed(channels_last(x), channels_last(weight), bias, windows, group))


def _pooled(x: Tensor, windows: Windows, pool: Callable[[Tensor, Windows], Tensor]) -> Tensor:
    """TOSA pools two axes, so one becomes a row."""
    if x.rank == 3:
        return channels_first(pool(channels_last(x)[:, None], as_rows(windows))[:, 0])
    return channels_first(pool(channels_last(x), windows))


@lowers("MaxPool", takes="elements")
def max_pool(node: Node, x: Tensor, *, kernel_shape: Sizes, storage_order: int = 0, **geometry: Any) -> list[Any]:
    windows = windows_over(x.shape[2:], kernel_shape, **geometry)
    if not node.wants(1):
        return [_pooled(x, windows, lambda image, windows: pooling.max_pool(image, windows)[0])]
    y, winners = map(channels_first, pooling.max_pool(channels_last(x), windows, with_positions=True))
    pixels = math.prod(windows.image)
    if storage_order:  # the first axis runs fastest
        winners = tosa.take(
            arange(pixels).reshape(windows.image[::-1]).transpose(range(x.rank - 2)[::-1]).reshape(-1), winners
        )
    return [y, index(winners + (arange(x.size // pixels) * pixels).reshape(*x.shape[:2], *[1] * (x.rank - 2)))]


@lowers("AveragePool")
def average_pool(node: Node, x: Tensor, *, kernel_shape: Sizes, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    """Only the padding that was asked for counts, not what `ceil_mode` adds."""
    windows, rank = windows_over(x.shape[2:], kernel_shape, **geometry), x.rank - 2
    if count_include_pad:
        is_same = geometry.get("auto_pad", "").startswith("SAME")
        reached, asked = windows.padding[:, 1], geometry.get("pads", [0, 0] * rank)[rank:]
        if max(windows.dilation) > 1 and not is_same and np.greater(reached, asked).any():
            raise UnsupportedError("ONNX and ONNX Runtime disagree on its last divisor; turn count_include_pad off")
        after = [sizes.maximum(amount, 0) for amount in reached] if is_same else asked
        x = tosa.pad(x, [(0, 0), (0, 0), *zip(windows.before, after, strict=True)])
        windows = replace(windows, image=x.shape[2:], before=(0,) * rank)
    return _pooled(x, windows, pooling.avg_pool)


@lowers("LpPool")
def lp_pool(node: Node, x: Tensor, *, kernel_shape: Sizes, p: int = 2, **geometry: Any) -> Tensor:
    windows = windows_over(x.shape[2:], kernel_shape, **geometry)
    return _pooled(abs(x) ** p, windows, lambda image, windows: pooling.avg_pool(image, windows, np.ones(1))) ** (1 / p)


@lowers("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    if x.rank == 4 and not sizes.varies(*x.shape[2:]):
        return resampling.adaptive_avg_pool(x, (1, 1))
    return tosa.mean(x, range(2, x.rank), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return tosa.reduce_max(x, range(2, x.rank), keepdims=True)


@lowers("GlobalLpPool")
def global_lp_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    return tosa.reduce_sum(abs(x) ** p, range(2, x.rank), keepdims=True) ** (1 / p)


@lowers("MaxUnpool")
def max_unpool(
    node: Node,
    x: Tensor,
    indices: Tensor,
    shape: Tensor | None = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    rank = x.rank - 2
    strides, _, pads = _per_axis(rank, strides, (), pads)
    image = np.subtract(x.shape[2:], 1) * strides + kernel_shape - pads[:rank] - pads[rank:]
    wanted = shape_in([*x.shape[:2], *image.tolist()] if shape is None else shape)
    blank = tosa.full([math.prod(wanted)], 0, x.dtype)
    return indexing.write_rows(blank, checks.positions(indices, blank.size), x, None).reshape(wanted)


@lowers("Col2Im")
def col2im(node: Node, x: Tensor, image: Tensor, block: Tensor, **geometry: Any) -> Tensor:
    windows = windows_over(tuple(shape_in(image)), numbers(block, "block shape"), **geometry)
    columns = x.reshape(x.shape[0], -1, math.prod(windows.kernel), math.prod(windows.grid))
    return channels_first(patches.fold(columns.transpose(0, 3, 2, 1), windows))
