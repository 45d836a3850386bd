"""Convolutions with kernels that are too large for a device, or too thin to keep it busy."""

from __future__ import annotations

import functools
import itertools
import operator

import numpy as np

from tosakit.passes import Op, Tensor, decline, rule, tosa


@rule("tosa.conv2d", "tosa.depthwise_conv2d")
def split_kernels(op: Op, *, max_kernel: int = 3) -> Tensor:
    """Split a convolution into tiles of at most `max_kernel` taps each way, on slices of its input, and add them."""
    x, weight, bias, input_zp, weight_zp = op.operands
    depthwise, attrs = op.name == "tosa.depthwise_conv2d", op.attrs
    axes = (0, 1) if depthwise else (1, 2)
    kernel = [weight.shape[axis] for axis in axes]
    if max(kernel) <= max_kernel or max_kernel < 1:
        return decline(f"its kernel is no larger than {max_kernel}")
    if x.dtype == np.int16:
        return decline("TOSA cannot add the 48-bit sums of an int16 convolution")
    convolve = tosa.depthwise_conv2d if depthwise else tosa.conv2d
    options = {"stride": attrs["stride"], "dilation": attrs["dilation"]}
    options |= {"input_zp": input_zp.numpy().item(), "weight_zp": weight_zp.numpy().item()}

    def tile(corner: tuple[int, ...]) -> Tensor:
        taps, pad = weight, np.reshape(attrs["pad"], (2, 2))
        for side, (axis, start) in enumerate(zip(axes, corner, strict=True)):
            size = min(max_kernel, kernel[side] - start)
            taps = tosa.narrow(taps, axis, start, size)
            pad[side] -= attrs["dilation"][side] * np.array(
                [start, kernel[side] - start - size]
            )  # below zero, it crops
        return convolve(x, taps, None if any(corner) else bias, pad=pad.ravel().tolist(), **options)

    corners = itertools.product(*(range(0, size, max_kernel) for size in kernel))
    return functools.reduce(operator.add, map(tile, corners))


@rule("tosa.conv2d", "tosa.depthwise_conv2d")
def pack_columns(op: Op, *, channels: int = 8) -> Tensor:
    """Read neighbouring columns as channels, where a convolution strides over fewer than `channels` of them.

        conv2d(x[h, w, c], stride 2)  ->  conv2d(x[h, w / 2, 2 * c], stride 1)

    A device multiplies a block of channels at a time, and a first layer leaves most of that block idle.
    """
    x, weight, bias, input_zp, weight_zp = op.operands
    attrs, (batch, height, width, depth) = op.attrs, x.shape
    if weight.constant is None or depth >= channels or (op.name != "tosa.conv2d" and depth > 1):
        return decline("it is not a convolution of a few channels with constant weights")
    weight_ohwi = weight.numpy() if op.name == "tosa.conv2d" else weight.numpy().transpose(3, 0, 1, 2)
    (top, bottom, left, _), columns = attrs["pad"], op.result.shape[2]
    step = width if columns == 1 and weight_ohwi.shape[2] == width else attrs["stride"][1]
    if step == 1 or width % step or attrs["dilation"][1] > 1 or x.dtype.kind == "f":
        return decline("it is not an integer convolution whose stride divides its width")
    before = -left % step
    after = -(before + weight_ohwi.shape[2]) % step
    zero_points = {"input_zp": input_zp.numpy().item(), "weight_zp": weight_zp.numpy().item()}
    taps = np.pad(weight_ohwi, [(0, 0), (0, 0), (before, after), (0, 0)], constant_values=zero_points["weight_zp"])
    taps = taps.reshape(*taps.shape[:2], -1, step * depth)
    left = (left + before) // step
    pad = (top, bottom, left, columns + taps.shape[2] - 1 - width // step - left)
    window = {"stride": (attrs["stride"][0], 1), "dilation": attrs["dilation"], "pad": pad}
    return tosa.conv2d(x.reshape(batch, height, -1, step * depth), taps, bias, **window, **zero_points)
