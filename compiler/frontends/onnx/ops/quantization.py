"""Quantized tensors: quantizing, dequantizing, and products of integers.

A QLinear op becomes the float op between those two, which the pass `lower-quantized` makes an integer one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.onnx.reading import dtype_of
from tosakit.compiler.frontends.onnx.ops.creation import zero_of
from tosakit.compiler.frontends.onnx.ops.windows import windows_over
from tosakit.compiler.frontends.onnx.registry import lowers, padded
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.values import Value, container
from tosakit.compiler.lowerings.convolution import channels_first, channels_last, convolve
from tosakit.compiler.lowerings.quantization import Grid
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.types import DType
from tosakit.compiler.tosa.ops import real
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.base.errors import UnsupportedError


def _grid(x: Tensor, dtype: DType, scale: Tensor, zero_point: Value | None, axis: int, block_size: int) -> Grid:
    if container(dtype).kind == "f":
        raise UnsupportedError(f"it quantizes to {dtype}, in which only weights can be stored")
    bits = int("".join(filter(str.isdigit, dtype.name)))
    low = 0 if container(dtype).kind == "u" else -(1 << bits - 1)

    def spread(part: Tensor) -> Tensor:
        if part.size == 1:
            return part.reshape([1] * x.rank)
        along = normalize_axis(axis, x.rank)
        if not block_size:
            return part.reshape([size if each == along else 1 for each, size in enumerate(x.shape)])
        starts = np.arange(0, x.shape[along], math.gcd(x.shape[along], block_size))  # the last block may be short
        return tosa.take(part, (starts // block_size).astype(np.int32), along)

    zero = tosa.const(0) if zero_point is None else tosa.cast(zero_point.numbers, np.int32)
    scale = scale if (stored := compact.value_of(scale)) is None else tosa.const(stored)
    return Grid(spread(tosa.cast(scale, np.float32)), spread(zero), low, low + (1 << bits) - 1, divides=True)


@lowers("QuantizeLinear", "com.microsoft::QuantizeLinear", takes="values")
def quantize(
    node: Node,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """`saturate` is for float8, and no `precision` is less than float32."""
    dtype = zero_point.dtype if zero_point else dtype_of(output_dtype or 2)
    steps = _grid(x.held, dtype, scale.numbers, zero_point, axis, block_size).quantize(x.numbers)
    return Value(steps, dtype) if steps.dtype == np.int8 else Value.of(steps, dtype)


@lowers("DequantizeLinear", "com.microsoft::DequantizeLinear", takes="values")
def dequantize(
    node: Node,
    q: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    is_float = container(q.dtype).kind == "f"
    grid = _grid(
        q.held,
        np.dtype(np.int32) if is_float else q.dtype,
        scale.numbers,
        None if is_float else zero_point,
        axis,
        block_size,
    )
    return Value.of(
        grid.dequantize(q.elements if grid.shift else q.numbers),
        dtype_of(output_dtype) if output_dtype else scale.dtype,
    )


def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """To the uint8 grid that just holds `x` and zero: the elements, the scale, and the zero point as an element."""
    flat = x.reshape(-1) if x.rank < 2 else x
    low, high = tosa.clamp(tosa.reduce_min(flat), high=0), tosa.clamp(tosa.reduce_max(flat), low=0)
    scale = tosa.select(tosa.equal(low, high), 1, real.exact_quotient(high - low, tosa.const(255, x.dtype)))
    zero_point = tosa.cast(tosa.clamp(-(low / scale), 0, 255), np.int32)
    elements = Grid(scale.reshape([1] * x.rank), zero_point.reshape([1] * x.rank), 0, 255, divides=True).quantize(x)
    return elements, scale, tosa.cast(zero_point - 128, np.int8)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor | Value]:
    elements, scale, zero_point = quantize_by_range(x)
    return [Value(elements, np.dtype(np.uint8)), scale, Value(zero_point, np.dtype(np.uint8))]


def _parted(zero_point: Tensor) -> tuple[int, Tensor | None]:
    """TOSA's products take one constant. Any other zero point is left over, to be multiplied out."""
    if zero_point.constant is not None and len(values := np.unique(zero_point.constant)) == 1:
        return int(values[0]), None
    return 0, tosa.cast(zero_point, np.int32)


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` of int8. The zero points broadcast against a column of `a` and a row of `b`."""
    (a_zp, a_rest), (b_zp, b_rest) = _parted(a_zero), _parted(b_zero)
    y = tosa.matmul(a, b, a_zp=a_zp, b_zp=b_zp)
    if b_rest is not None:
        y -= tosa.reduce_sum(tosa.cast(a, np.int32) - tosa.cast(a_zero, np.int32), -1, keepdims=True) * b_rest
    if a_rest is not None:
        y -= a_rest * _sums(b, b_zp, [b.rank - 2])
    return y


def _sums(weights: Tensor, zero_point: int, axes: Sequence[int]) -> Tensor:
    if weights.constant is None:
        return tosa.reduce_sum(tosa.cast(weights, np.int32) - zero_point, axes, keepdims=True)
    count = math.prod(weights.shape[axis] for axis in axes)
    return tosa.const(weights.constant.sum(tuple(axes), np.int32, keepdims=True) - np.int32(zero_point * count))


def zero_points(node: Node, *given: Tensor | None) -> list[Tensor]:
    """Of the first two inputs, as elements."""
    return [
        zero_of(node.dtype(place)) if x is None else x.reshape(()) if x.size == 1 else x
        for place, x in enumerate(given)
    ]


@lowers("MatMulInteger", takes="elements")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero, b_zero = zero_points(node, a_zero, b_zero)
    y = integer_matmul(
        a if a.rank > 1 else a[None],
        b if b.rank > 1 else b[:, None],
        a_zero[:, None] if a_zero.rank == 1 else a_zero,
        b_zero,
    )
    return y.reshape(*y.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))


def scaled_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = tosa.cast(matmul_integer(node, a, b, a_zero, b_zero), b_scale.dtype) * (a_scale * b_scale)
    return y if bias is None else y + bias


@lowers("ConvInteger", takes="elements")
def conv_integer(
    node: Node,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **geometry: Any,
) -> Tensor:
    x_zero, weight_zero = zero_points(node, x_zero, weight_zero)
    (x_zp, x_rest), (weight_zp, weight_rest) = _parted(x_zero), _parted(weight_zero)
    windows, x, weight = (
        windows_over(x.shape[2:], weight.shape[2:], **geometry),
        channels_last(x),
        channels_last(weight),
    )
    if x_rest is not None:  # then the padding has to be made of it first
        x = tosa.pad(x, [(0, 0), *windows.padding.tolist(), (0, 0)], x_zero)
        windows = replace(windows, image=x.shape[1:-1], before=(0,) * (x.rank - 2))

    def centred_product(filters: Tensor, zero_point: int) -> Tensor:
        y = convolve(x, filters, None, windows, group, input_zp=x_zp, weight_zp=zero_point)
        return y if x_rest is None else y - x_rest * _sums(filters, zero_point, range(1, x.rank)).reshape(-1)

    y = centred_product(weight, weight_zp)
    if weight_rest is not None:
        totals = centred_product(tosa.full((group, *weight.shape[1:]), 1, np.int8), 0)[..., None]
        y -= tosa.broadcast_to(totals, (*totals.shape[:-1], weight.shape[0] // group)).reshape(y.shape) * weight_rest
    return channels_first(y)


def dequantized(node: Node, *operands: Value | None, axis: int = 1) -> Value:
    value: Value = node.apply("DequantizeLinear", *operands, axis=axis)
    return value


def requantized(node: Node, x: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    zero_point = zero_point or like.holding(zero_of(like.dtype))
    value: Value = node.apply("QuantizeLinear", x, scale, zero_point)
    return value


def bias_of(bias: Value | None, x_scale: Value, weight_scale: Value) -> Value | None:
    return bias and Value.of(
        tosa.cast(bias.numbers, np.float32) * (x_scale.numbers.reshape(()) * weight_scale.numbers), x_scale.dtype
    )


@lowers("QLinearConv", takes="values")
def qlinear_conv(node: Node, *inputs: Any, **attributes: Any) -> Value:
    x, weight, (scale, zero_point, bias) = inputs[:3], inputs[3:6], padded(inputs[6:], 3)
    operands = dequantized(node, *x), dequantized(node, *weight, axis=0), bias_of(bias, x[1], weight[1])
    return requantized(node, node.apply("Conv", *operands, **attributes), scale, zero_point, x[0])


@lowers("QLinearMatMul", takes="values")
def qlinear_matmul(node: Node, *inputs: Any) -> Value:
    y = node.apply("MatMul", dequantized(node, *inputs[:3], axis=-2), dequantized(node, *inputs[3:6], axis=-1))
    return requantized(node, y, inputs[6], inputs[7], inputs[0])
