"""Unfold and fold, and the convolutions that are made of them and a matmul.

Images are `[N, *sizes, C]` with any number of spatial axes. Patches are `[N, windows, taps, C]`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.tosa.core.graph import Op, Tensor
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.compiler.tosa.ops import layout
from tosakit.compiler.tosa.ops.indexing import take
from tosakit.compiler.tosa.ops.linear import matmul
from tosakit.compiler.tosa.ops.reduction import reduce_sum


@dataclass(frozen=True)
class Windows:
    """A `grid` of windows over an `image`, the first of which starts `before` ahead of it. Each field is per axis."""

    image: Shape
    grid: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape

    @property
    def padding(self) -> Array:
        """(before, after) for each axis. After is negative where the windows stop short of the edge."""
        reach = np.subtract(self.grid, 1) * self.stride + np.subtract(self.kernel, 1) * self.dilation + 1
        return np.stack([self.before, reach - self.image - self.before], 1)

    @property
    def pixels(self) -> Array:
        """`[windows, taps]`: the flat position that each tap reads. Padding is the position after the last."""
        rank = len(self.image)
        windows, taps = np.indices(self.grid).reshape(rank, -1, 1), np.indices(self.kernel).reshape(rank, 1, -1)
        flat, inside = np.zeros((), np.int32), np.ones((), bool)
        for axis, size in enumerate(self.image):
            position = windows[axis] * self.stride[axis] + taps[axis] * self.dilation[axis] - self.before[axis]
            flat, inside = flat * size + position, inside & (position >= 0) & (position < size)
        return np.where(inside, flat, math.prod(self.image)).astype(np.int32)


def unfold(image: Tensor, windows: Windows, fill: float = 0) -> Tensor:
    return _rows_at(image.reshape(image.shape[0], -1, image.shape[-1]), windows.pixels, fill)


def fold(patches: Tensor, windows: Windows) -> Tensor:
    """Add each tap to the pixel that `unfold` reads it from."""
    batch, channels = patches.shape[0], patches.shape[-1]
    sums = sum_rows(patches.reshape(batch, -1, channels), windows.pixels.ravel(), math.prod(windows.image))
    return sums.reshape(batch, *windows.image, channels)


def sum_rows(rows: Tensor, targets: Array, count: int) -> Tensor:
    """`[N, count, C]`, where row `targets[w]` gets `rows[:, w]` added. A target of `count` is dropped.

    The targets are known now, so each sum gathers its own terms and nothing is scattered.
    """
    order = np.argsort(targets, kind="stable")
    order = order[targets[order] < count]
    slots = np.arange(order.size) - np.searchsorted(targets[order], targets[order])
    terms = np.full((count, slots.max(initial=0) + 1), targets.size, np.int32)
    terms[targets[order], slots] = order
    return reduce_sum(_rows_at(rows, terms, 0), 2)


def _rows_at(rows: Tensor, positions: Array, fill: float) -> Tensor:
    """`rows[:, positions]`, with `fill` at the position after the last."""
    batch, count, channels = rows.shape
    if np.array_equal(positions.ravel(), np.arange(count)):
        return rows.reshape(batch, *positions.shape, channels)
    return take(layout.pad(rows, [(0, 0), (0, int(positions.max() == count)), (0, 0)], fill), positions, 1)


def convolve(
    image: Tensor, weight_ohwi: Tensor, windows: Windows, groups: int = 1, *, input_zp: int = 0, weight_zp: int = 0
) -> Tensor:
    """A convolution without bias, `[N, *grid, O]`: unfold, then one matmul for each group."""
    rows = _by_group(unfold(image, windows, input_zp), groups)
    filters = weight_ohwi.reshape(groups, -1, rows.shape[2]).transpose(0, 2, 1)
    product = matmul(rows, filters, a_zp=input_zp, b_zp=weight_zp)
    return _across_groups(product, 1).reshape(image.shape[0], *windows.grid, -1)


def convolve_transposed(
    x: Tensor, weight_ihwo: Tensor, windows: Windows, groups: int = 1, *, input_zp: int = 0, weight_zp: int = 0
) -> Tensor:
    """The transpose of `convolve`, from `[N, *grid, I]` to `[N, *image, groups * O]`: a matmul, then fold."""
    rows = _by_group(x.reshape(x.shape[0], -1, 1, x.shape[-1]), groups)
    product = matmul(rows, weight_ihwo.reshape(groups, rows.shape[2], -1), a_zp=input_zp, b_zp=weight_zp)
    patches = _across_groups(product, math.prod(windows.kernel))
    return fold(patches.reshape(x.shape[0], -1, groups * weight_ihwo.shape[-1]), windows)


def convolve_as(op: Op) -> Tensor:
    """What one of TOSA's convolutions gives before its bias. Its dot products are direct, as `local_bound` may ask."""
    x, weight, _, input_zp, weight_zp = op.operands
    attrs, sizes, outputs, groups = dict(op.attrs), x.shape[1:-1], op.result.shape[1:-1], 1
    zero_points = {"input_zp": int(input_zp.numpy().item()), "weight_zp": int(weight_zp.numpy().item())}
    if op.name == "tosa.depthwise_conv2d":
        weight, groups = weight.transpose(2, 3, 0, 1).reshape(-1, *weight.shape[:2], 1), x.shape[3]
    kernel, stride = weight.shape[1:-1], attrs["stride"]
    if op.name == "tosa.transpose_conv2d":
        windows = Windows(outputs, sizes, kernel, stride, (1, 1), tuple(np.negative(attrs["out_pad"][::2])))
        return convolve_transposed(x, weight.transpose(3, 1, 2, 0), windows, **zero_points)
    windows = Windows(sizes, outputs, kernel, stride, attrs["dilation"], attrs["pad"][::2])
    return convolve(x, weight, windows, groups, **zero_points)


def weight_gradient(image: Tensor, cotangent: Tensor, windows: Windows, groups: int = 1) -> Tensor:
    """The gradient for the weights of `convolve`, in their layout."""
    rows = _by_group(unfold(image, windows), groups)
    outputs = _by_group(cotangent.reshape(cotangent.shape[0], -1, 1, cotangent.shape[-1]), groups)
    return (outputs.transpose(0, 2, 1) @ rows).reshape(cotangent.shape[-1], *windows.kernel, -1)


def _by_group(patches: Tensor, groups: int) -> Tensor:
    """From patches to `[groups, N * windows, taps * C / groups]`."""
    batch, count, taps, _ = patches.shape
    if groups > 1:
        patches = patches.reshape(batch * count, taps, groups, -1).transpose(2, 0, 1, 3)
    return patches.reshape(groups, batch * count, -1)


def _across_groups(rows: Tensor, taps: int) -> Tensor:
    """Undo `_by_group`, as far as the order of the elements goes."""
    groups, count, _ = rows.shape
    return rows if groups == 1 else rows.reshape(groups, count, taps, -1).transpose(1, 2, 0, 3)
