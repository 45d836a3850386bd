"""The quantized ops that ONNX Runtime's quantizer and optimizer write."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.ops.indexing import positions
from tosakit.compiler.frontends.onnx.ops.quantization import (
    bias_of,
    dequantized,
    integer_matmul,
    qlinear_conv,
    quantize_by_range,
    requantized,
    scaled_matmul,
)
from tosakit.compiler.frontends.onnx.ops.recurrent import GATES, Layer, by_gate
from tosakit.compiler.frontends.onnx.registry import lowers, padded, refuse_any
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.values import Value
from tosakit.compiler.lowerings import indexing
from tosakit.compiler.lowerings.convolution import channels_first, channels_last
from tosakit.compiler.lowerings.linear import dense
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns import compact

_IN_FLOATS = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "ReduceMean", "Sigmoid", "Softmax")


def _in_layout(is_last: int, x: Value, apply: Callable[[Value], Value]) -> Value:
    """For ops that may have their channels last."""
    if not is_last:
        return apply(x)
    y = apply(x.holding(channels_first(x.elements)))
    return y.holding(channels_last(y.elements))


@lowers(*(f"com.microsoft::QLinear{kind}" for kind in _IN_FLOATS), takes="values")
def qlinear(node: Node, x: Value, *rest: Any, channels_last: int = 0, **attributes: Any) -> Value:
    """Each operand comes with its scale and its zero point, and those of the result come last."""
    kind = node.operator.kind.removeprefix("QLinear")
    is_binary = kind in ("Add", "Mul")
    scale, zero_point = padded(rest[5 if is_binary else 2 :], 2)
    attributes = {"axis": -1} | attributes if kind == "Softmax" else attributes

    def apply(q: Value) -> Value:
        operands = [dequantized(node, q, *rest[:2]), *([dequantized(node, *rest[2:5])] if is_binary else [])]
        return requantized(node, node.apply(kind, *operands, **attributes), scale, zero_point, x)

    return _in_layout(channels_last, x, apply)


@lowers("com.microsoft::QLinearConv", takes="values")
def conv(node: Node, x: Value, *rest: Any, channels_last: int = 0, **attributes: Any) -> Value:
    return _in_layout(channels_last, x, lambda q: qlinear_conv(node, q, *rest, **attributes))


@lowers("com.microsoft::NhwcMaxPool", takes="values")
def max_pool(node: Node, x: Value, **attributes: Any) -> Value:
    return _in_layout(True, x, lambda q: node.apply("MaxPool", q, **attributes))


@lowers("com.microsoft::QLinearConcat", takes="values")
def concat(node: Node, scale: Value, zero_point: Value, *rest: Any, axis: int) -> Value:
    parts = [dequantized(node, *rest[place : place + 3]) for place in range(0, len(rest), 3)]
    return requantized(node, node.apply("Concat", *parts, axis=axis), scale, zero_point, rest[0])


@lowers("com.microsoft::QLinearWhere", takes="values")
def where(node: Node, condition: Value, *rest: Any) -> Value:
    y = node.apply("Where", condition, dequantized(node, *rest[:3]), dequantized(node, *rest[3:6]))
    return requantized(node, y, rest[6], rest[7], rest[0])


@lowers("com.microsoft::QGemm", takes="values")
def gemm(node: Node, *inputs: Any, alpha: float = 1.0, trans_a: int = 0, trans_b: int = 0) -> Value:
    a, b, (bias, scale, zero_point) = inputs[:3], inputs[3:6], padded(inputs[6:], 3)
    operands = dequantized(node, *a), dequantized(node, *b, axis=1 - trans_b), bias_of(bias, a[1], b[1])
    y: Value = node.apply("Gemm", *operands, alpha=alpha, beta=alpha, trans_a=trans_a, trans_b=trans_b)
    return y if scale is None else requantized(node, y, scale, zero_point, a[0])


lowers("com.microsoft::MatMulIntegerToFloat", takes="elements", like=2)(scaled_matmul)


@lowers("com.microsoft::DynamicQuantizeMatMul", takes="elements")
def dynamic_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    elements, scale, zero_point = quantize_by_range(a)
    return scaled_matmul(node, elements, b, scale, b_scale, zero_point, b_zero, bias)


@lowers("com.microsoft::DynamicQuantizeLSTM", takes="elements")
def dynamic_lstm(
    node: Node, x: Tensor, input_weights: Tensor, hidden_weights: Tensor, *rest: Any, **attributes: Any
) -> list[Tensor]:
    """The whole input shares one grid, and each hidden state has its own."""
    grids = [by_gate(each, GATES["LSTM"]) if each.rank == 2 else each for each in (tosa.const(y) for y in rest[5:9])]

    def multiply(y: Tensor, weights: Tensor, bias: Tensor | None, side: int, is_hidden: bool) -> Tensor:
        elements, scale, zero_point = quantize_by_range(y)
        weight_scale, weight_zero = (each[side] for each in grids[2 * is_hidden :][:2])
        total = integer_matmul(elements, weights.transpose(1, 0), zero_point, weight_zero)
        result = tosa.cast(total, y.dtype) * (scale * weight_scale)
        return result if bias is None else result + bias

    weights = input_weights.transpose(0, 2, 1), hidden_weights.transpose(0, 2, 1)
    return Layer("LSTM", **attributes).run(multiply, x, *weights, *rest[:5])


def _unpacked(packed: Value, bits: int, count: int) -> Array:
    """The first `count` codes of the last axis, lowest bits first."""
    data = packed.bits.numpy().view(np.uint8)
    codes = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
    return np.asarray(codes.reshape(*data.shape[:-1], -1)[..., :count])


def _in_blocks(codes: Array, scales: Value, zero_points: Array | None, bits: int, block_size: int) -> Tensor:
    """Compact weights, from unsigned codes with blocks along the last axis. The last block may be short."""
    middle, size = 1 << bits - 1, codes.shape[-1]
    blocks = np.arange(0, size, math.gcd(size, block_size)) // block_size
    scale = scales.held.numpy().reshape(*codes.shape[:-1], -1)[..., blocks].astype(np.float32)
    zero = None
    if zero_points is not None:
        zero = zero_points.reshape(*codes.shape[:-1], -1)[..., blocks].astype(np.float32) - middle
        zero = zero if np.mod(zero, 1).any() else zero.astype(np.int8)
    return compact.Weights((codes - np.uint8(middle)).view(np.int8), scale, zero, max(bits, 4)).tensor()


@lowers("com.microsoft::MatMulNBits", takes="values")
def matmul_n_bits(
    node: Node,
    x: Value,
    packed: Value,
    scales: Value,
    zero: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """No `accuracy_level` asks for more than float32."""
    refuse_any(g_idx=groups, weight_prepacked=weight_prepacked, bits=bits not in (2, 4, 8))
    codes, zero_points = _unpacked(packed.holding(packed.held.reshape(n, -1)), bits, k), None
    if zero:
        rows = zero.holding(zero.held.reshape(n, -1))
        zero_points = _unpacked(rows, bits, -(-k // block_size)) if zero.dtype == np.uint8 else rows.held.numpy()
    return dense(x.numbers, _in_blocks(codes, scales, zero_points, bits, block_size), bias.numbers if bias else None)


@lowers("com.microsoft::GatherBlockQuantized", takes="values", like=2)
def gather_blocks(
    node: Node,
    table: Value,
    indices: Value,
    scales: Value,
    zero: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    refuse_any(quantize_axis=normalize_axis(quantize_axis, len(table.shape)) != len(table.shape) - 1)
    if table.dtype == np.uint8:
        codes = _unpacked(table, bits, table.shape[-1] * 8 // bits)
        zero_points = _unpacked(zero, bits, scales.shape[-1]) if zero else None
    else:
        offset = 8 * (table.dtype.name == "int4")
        codes, bits = (table.bits.numpy() + np.int8(offset)).view(np.uint8), 4
        zero_points = zero.bits.numpy() + offset if zero else np.full(scales.shape, offset)
    weights = _in_blocks(codes, scales, zero_points, bits, block_size)
    return indexing.take(weights, positions(indices.numbers, weights.shape[gather_axis]), gather_axis)
