"""Convolutions of one to three axes, plain and transposed, their gradients, and unfold and fold."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import patches
from tosakit.compiler.lowerings.convolution import channels_first, channels_last, convolve, convolve_transposed
from tosakit.compiler.lowerings.patches import Windows
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops.window import per_axis
from tosakit.runtime.base.errors import UnsupportedError

Sizes = Sequence[int]


def windows_of(image: Sizes, grid: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Windows:
    """torch lets one number stand for every axis."""
    return Windows(*(tuple(per_axis(sizes, len(image))) for sizes in (image, grid, kernel, stride, dilation, padding)))


@lowers("convolution")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    """`output_padding` shows in the result's shape."""
    if x.dtype.kind != "f":
        raise UnsupportedError("it convolves integers; convert them to floats first")
    image, grid = (call.shape[2:], x.shape[2:]) if transposed else (x.shape[2:], call.shape[2:])
    windows = windows_of(image, grid, weight.shape[2:], stride, padding, dilation)
    apply = convolve_transposed if transposed else convolve
    return channels_first(apply(channels_last(x), channels_last(weight), bias, windows, groups))


@lowers("conv1d", "conv2d", "conv3d")
def conv(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    if x.rank != weight.rank:
        return NotImplemented  # it has no batch axis
    if isinstance(padding, str):  # "same" puts an odd amount after, and "valid" has none
        reaches = zip(weight.shape[2:], per_axis(dilation, x.rank - 2), strict=True)
        padding = [(size - 1) * step // 2 if padding == "same" else 0 for size, step in reaches]
    return convolution(call, x, weight, bias, stride, padding, dilation, False, [0], groups)


@lowers("convolution_backward")
def convolution_backward(
    call: Call,
    cotangent: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Each kind of convolution gives the input's gradient for the other."""
    cotangent, x = channels_last(cotangent), channels_last(x)
    image, grid = (cotangent, x) if transposed else (x, cotangent)
    windows = windows_of(image.shape[1:-1], grid.shape[1:-1], weight.shape[2:], stride, padding, dilation)
    adjoint = convolve if transposed else convolve_transposed
    return [
        channels_first(adjoint(cotangent, channels_last(weight), None, windows, groups)) if wanted[0] else None,
        channels_first(patches.weight_gradient(image, grid, windows, groups)) if wanted[1] else None,
        tosa.reduce_sum(cotangent.reshape(-1, cotangent.shape[-1]), 0) if wanted[2] else None,
    ]


def _sliding(image: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Windows:
    room = np.add(image, np.multiply(padding, 2)) - np.subtract(kernel, 1) * dilation - 1
    return windows_of(image, (room // np.array(stride) + 1).tolist(), kernel, stride, padding, dilation)


@lowers("im2col")
def unfold(call: Call, x: Tensor, *geometry: Sizes) -> Tensor:
    images = channels_last(x.reshape(-1, *x.shape[-3:]))
    return patches.unfold(images, _sliding(x.shape[-2:], *geometry)).transpose(0, 3, 2, 1)


@lowers("col2im")
def fold(call: Call, x: Tensor, size: Sizes, *geometry: Sizes) -> Tensor:
    windows = _sliding(call.shape[-2:], *geometry)
    columns = x.reshape(-1, call.shape[-3], math.prod(windows.kernel), x.shape[-1])
    return channels_first(patches.fold(columns.transpose(0, 3, 2, 1), windows))
