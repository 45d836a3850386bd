"""Convolutions of one to three axes, plain and transposed, with channels last."""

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


def channels_last(x: Tensor) -> Tensor:
    return tosa.move_axis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return tosa.move_axis(x, -1, 1)


def as_rows(windows: Windows) -> Windows:
    """Windows along one axis, as windows over an image of one row."""
    image, grid, kernel, stride, dilation, before = astuple(windows)
    return Windows((1, *image), (1, *grid), (1, *kernel), (1, *stride), (1, *dilation), (0, *before))


def convolve(x: Tensor, weight_ohwi: Tensor, bias: Tensor | None, windows: Windows, groups: int, **zps: int) -> Tensor:
    """`zps` are the `input_zp` and the `weight_zp` of int8 operands."""
    if x.dtype not in (np.float32, np.int8) or x.rank > 5 or (x.rank == 5 and groups > 1):  # TOSA has no such op
        return _biased(patches.convolve(x, weight_ohwi, windows, groups, **zps), bias)
    if x.rank == 3:
        return convolve(x[:, None], weight_ohwi[:, None], bias, as_rows(windows), groups, **zps)[:, 0]
    if (
        x.rank == 4
        and x.shape[1] != 1
        and (x.shape[2], windows.kernel[1], windows.grid[1], windows.before[1]) == (1, 1, 1, 0)
    ):
        row = Windows(*(sizes[:1] for sizes in astuple(windows)))  # kernels run along rows, and this is a column
        return convolve(x[:, :, 0], weight_ohwi[:, :, 0], bias, row, groups, **zps)[:, :, None]
    options: dict[str, Any] = {"stride": windows.stride, "dilation": windows.dilation, "pad": windows.padding.ravel()}
    if x.rank == 4:
        return tosa.conv2d(x, weight_ohwi, bias, groups=groups, **options, **zps)
    return tosa.conv3d(x, weight_ohwi, bias, **options, **zps)


def convolve_transposed(x: Tensor, weight_ihwo: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> Tensor:
    if x.dtype != np.float32 or x.rank >= 5:
        return _biased(patches.convolve_transposed(x, weight_ihwo, windows, groups), bias)
    if x.rank == 3:
        return convolve_transposed(x[:, None], weight_ihwo[:, None], bias, as_rows(windows), groups)[:, 0]
    by_group = weight_ihwo.reshape(groups, -1, *weight_ihwo.shape[1:]) if groups > 1 else weight_ihwo
    swapped = by_group.transpose(0, 4, 2, 3, 1) if groups > 1 else by_group.transpose(3, 1, 2, 0)
    weight_ohwi = swapped.reshape(-1, *swapped.shape[-3:])
    if groups == 1 and windows.dilation == (1, 1):
        crop = (-windows.padding).ravel().tolist()
        return tosa.transpose_conv2d(x, weight_ohwi, bias, stride=windows.stride, out_pad=crop)
    # TOSA's op has neither groups nor dilation. Spread the input out, and slide the mirrored kernel over it.
    for axis, step in enumerate(windows.stride, 1):
        x = _spread(x, axis, step)
    margins: Array = (np.subtract(windows.kernel, 1) * windows.dilation)[:, None] - windows.padding
    mirrored = weight_ohwi[:, ::-1, ::-1]
    return tosa.conv2d(x, mirrored, bias, dilation=windows.dilation, pad=margins.ravel().tolist(), groups=groups)


def _spread(x: Tensor, axis: int, step: int) -> Tensor:
    """With `step - 1` zeros between neighbours."""
    if step == 1:
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spaced = tosa.pad(x.reshape(math.prod(before), size, 1, -1), [(0, 0), (0, 0), (0, step - 1), (0, 0)])
    return tosa.narrow(spaced.reshape(*before, size * step, *after), axis, 0, (size - 1) * step + 1)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias
