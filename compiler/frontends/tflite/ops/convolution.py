"""Convolutions, in float and in integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Multiplier, multiply
from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.quantized import (
    activate,
    affine,
    channel_scales,
    quantization_of,
    require_symmetric,
)
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Operand
from tosakit.compiler.frontends.tflite.weights import dynamic_range_weights, float_weights, integer_weights
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.ops.window import Padding
from tosakit.compiler.tosa.patterns import dynamic_range
from tosakit.runtime.base.errors import FileError, UnsupportedError

# It takes the input, the weights, the bias and the two zero points, and returns the accumulator.
Convolve = Callable[..., Tensor]

MEDIAPIPE_SAME = 1


def window_padding(node: Node) -> Padding:
    return "same" if node.options.padding == schema.Padding.SAME else 0


def _window(node: Node) -> dict[str, Any]:
    options = node.options
    stride, dilation = (options.stride_h, options.stride_w), (options.dilation_h_factor, options.dilation_w_factor)
    return {"stride": stride, "dilation": dilation, "pad": window_padding(node)}


def _convolve(
    node: Node,
    convolve: Convolve,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    *,
    channel_axis: int = 0,
    parts: int = 1,
) -> Tensor:
    """Integers are convolved and rescaled in that many `parts` of the channels, which are then joined."""
    if x.dtype.kind == "f":
        return activate(node, convolve(x, float_weights(weight, x), None if bias is None else float_weights(bias, x)))
    source, target = affine(x.info), affine(node.output)
    scales = np.broadcast_to(channel_scales(weight, channel_axis), weight.shape[channel_axis])
    if weight.dtype != np.int8 or (x.dtype == np.int16 and source.zero_point):
        raise UnsupportedError("integer convolutions need weights of 8 bits or fewer, and no zero point on int16")
    products = np.float64(source.scale) * scales
    if x.info.type != "uint8":
        require_symmetric(weight)
    offsets = bias if bias is None or x.dtype == np.int8 else tosa.const(bias.numpy(), tosa.INT48)

    def rescaled(part: Tensor, taps: Tensor, offset: Tensor | None, product: Array) -> Tensor:
        total = convolve(part, taps, offset, input_zp=source.zero_point, weight_zp=weight.info.zero_point)
        if x.dtype == np.int16 and _accumulates_in_int32(node, bias):
            total = multiply(total, Multiplier.of(1))
        return multiply(total, Multiplier.of(product / target.scale), target.dtype, output_zp=target.zero_point)

    biases = [None] * parts if offsets is None else tosa.split(offsets, parts, 0)
    results = map(
        rescaled,
        tosa.split(x, parts, -1),
        tosa.split(integer_weights(weight), parts, 0),
        biases,
        np.split(products, parts),
    )
    return activate(node, tosa.concat(list(results), -1))


def _biased(node: Node, y: Tensor) -> Tensor:
    bias = node.optional(2)
    return activate(node, y if bias is None else y + float_weights(bias, y).reshape(-1))


def _accumulates_in_int32(node: Node, bias: Operand | None) -> bool:
    declared = getattr(node.options, "quantized_bias_type", None) == schema.TensorType.INT32
    return declared or (bias is not None and bias.dtype == np.int32)


@lowering("CONV_2D", ignores=["quantized_bias_type"], note="grouped too")
def conv_2d(node: Node) -> Tensor:
    x, weight_ohwi = node.input(0, 4), node.input(1, 4)
    groups = x.shape[3] // weight_ohwi.shape[3]
    require(groups and weight_ohwi.shape[0] % groups == 0, f"it cannot apply the weights {weight_ohwi} to {x}")
    if (weights := dynamic_range_weights(weight_ohwi, x)) is not None:
        # LiteRT has two kernels, and takes the symmetric one where the channels all have the same scale.
        symmetric = groups == 1 and np.unique(quantization_of(weight_ohwi.info).scales).size == 1
        return _biased(node, dynamic_range.conv2d(x, weights, symmetric=symmetric, groups=groups, **_window(node)))
    # Rescaling each group before they are joined moves a quarter of the bytes, and TOSA cannot join int48.
    parts = groups if x.dtype.kind == "i" and weight_ohwi.shape[3] > 1 else 1
    convolve = partial(tosa.conv2d, groups=groups // parts, **_window(node))
    return _convolve(node, convolve, x, weight_ohwi, node.optional(2), parts=parts)


@lowering("DEPTHWISE_CONV_2D", ignores=["depth_multiplier"])  # the shapes give the multiplier, as in LiteRT
def depthwise_conv_2d(node: Node) -> Tensor:
    def convolve(x: Tensor, weight_1hwo: Tensor, bias: Tensor | None, **zero_points: Any) -> Tensor:
        weight_hwcm = weight_1hwo.reshape(*weight_1hwo.shape[1:3], x.shape[3], -1)
        return tosa.depthwise_conv2d(x, weight_hwcm, bias, **_window(node) | zero_points)

    x, weight = node.input(0, 4), node.input(1, 4)
    require(weight.shape[0] == 1 and weight.shape[3] % x.shape[3] == 0, f"it cannot apply the weights {weight} to {x}")
    if (weights := dynamic_range_weights(weight, x)) is not None:
        weights_hwcm = weights.reshape((*weight.shape[1:3], x.shape[3], -1))
        return _biased(node, dynamic_range.depthwise_conv2d(x, weights_hwcm, **_window(node)))
    return _convolve(node, convolve, x, weight, node.optional(2), channel_axis=3)


def _output_padding(
    sizes: Sequence[int], wanted: Sequence[int], spans: Sequence[int], strides: Sequence[int], *, same: bool
) -> list[tuple[int, int]]:
    """What to add on each side of a full transposed convolution to leave the `wanted` sizes."""
    require(min(*strides, *spans) > 0, "its strides and dilations must be positive")
    amounts = []
    for size, count, span, stride in zip(sizes, wanted, spans, strides, strict=True):
        if size != (count + stride - (1 if same else span)) // stride:
            raise FileError(f"an output of {list(wanted)} does not follow from an input of {list(sizes)}")
        before = tosa.same_padding(count, span, stride)[0] if same else 0
        amounts.append((-before, count + before - (size - 1) * stride - span))
    return amounts


@lowering("TRANSPOSE_CONV", ignores=["quantized_bias_type"])
def transpose_conv(node: Node) -> Tensor:
    weight_ohwi, x = node.input(1, 4), node.input(2, 4)
    stride, same = (node.options.stride_h, node.options.stride_w), node.options.padding == schema.Padding.SAME
    wanted = node.ints(0, "output shape", 4)[1:3]
    rows, columns = _output_padding(x.shape[1:3], wanted, weight_ohwi.shape[1:3], stride, same=same)
    convolve = partial(tosa.transpose_conv2d, stride=stride, out_pad=(*rows, *columns))
    if dynamic_range_weights(weight_ohwi, x) is not None:
        x = Operand.of(dynamic_range.quantize_rows(x.reshape(x.shape[0], -1)).tensor().reshape(x.shape), x.info)
    return _convolve(node, convolve, x, weight_ohwi, node.optional(3))


@lowering("Convolution2DTransposeBias", custom=True, note="MediaPipe's")
def convolution_2d_transpose_bias(node: Node) -> Tensor:
    x, weight_ohwi = node.input(0, 4), node.input(1, 4)
    padding, stride_w, stride_h = node.packed_options(3)
    sizes, kernel, stride = x.shape[1:3], weight_ohwi.shape[1:3], (stride_h, stride_w)
    same = padding == MEDIAPIPE_SAME
    wanted = np.multiply(sizes, stride) + (0 if same else np.subtract(kernel, stride))
    rows, columns = _output_padding(sizes, wanted.tolist(), kernel, stride, same=same)
    weight, bias = float_weights(weight_ohwi, x), float_weights(node.input(2), x)
    return tosa.transpose_conv2d(x, weight, bias, stride=stride, out_pad=(*rows, *columns))


def _steps_3d(node: Node) -> tuple[list[int], list[int]]:
    """The strides and the dilations."""
    return (
        [getattr(node.options, f"stride_{axis}") for axis in "dhw"],
        [getattr(node.options, f"dilation_{axis}_factor") for axis in "dhw"],
    )


@lowering("CONV_3D")
def conv_3d(node: Node) -> Tensor:
    stride, dilation = _steps_3d(node)

    def convolve(x: Tensor, weight_dhwio: Tensor, bias: Tensor | None, **zero_points: Any) -> Tensor:
        weight = tosa.move_axis(weight_dhwio, 4, 0)
        return tosa.conv3d(x, weight, bias, stride=stride, dilation=dilation, pad=window_padding(node), **zero_points)

    return _convolve(node, convolve, node.input(0, 5), node.input(1, 5), node.optional(2), channel_axis=4)


@lowering("CONV_3D_TRANSPOSE")
def conv_3d_transpose(node: Node) -> Tensor:
    """TOSA has none: it is a convolution with the mirrored kernel over the input spread out by zeros."""
    x: Tensor = node.input(2, 5, kinds="f")
    weight_dhwoi, (strides, dilations) = float_weights(node.input(1, 5), x), _steps_3d(node)
    spans = (np.array(weight_dhwoi.shape[:3]) - 1) * dilations + 1
    wanted, same = node.ints(0, "output shape", 5)[1:4], node.options.padding == schema.Padding.SAME
    amounts = np.array(_output_padding(x.shape[1:4], wanted, spans.tolist(), strides, same=same)) + spans[:, None] - 1
    for axis, stride in enumerate(strides, 1):
        x = _spread(x, axis, stride)
        amounts[axis - 1, 1] -= stride - 1
    weight = tosa.move_axis(weight_dhwoi[::-1, ::-1, ::-1], 3, 0)
    return activate(node, tosa.conv3d(x, weight, node.optional(3), dilation=dilations, pad=amounts.ravel().tolist()))


def _spread(x: Tensor, axis: int, stride: int) -> Tensor:
    """Put `stride - 1` zeros after each element of an axis."""
    rows = x.reshape(math.prod(x.shape[: axis + 1]), 1, -1)
    return tosa.pad(rows, [(0, 0), (0, stride - 1), (0, 0)]).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
