"""Matrix products."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import precise
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Multiplier, multiply
from tosakit.compiler.frontends.tflite.node import Node, broadcast, require
from tosakit.compiler.frontends.tflite.quantized import (
    activate,
    affine,
    channel_scales,
    dequantize,
    is_quantized,
    quantization_of,
    quantize,
    require_symmetric,
)
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Operand
from tosakit.compiler.frontends.tflite.weights import dense, dynamic_range_weights, float_weights, integer_weights
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns import dynamic_range
from tosakit.runtime.base.errors import UnsupportedError


@lowering("FULLY_CONNECTED", ignores=["asymmetric_quantize_inputs", "quantized_bias_type"])
def fully_connected(node: Node) -> Tensor:
    x, weight_oi, bias = node.rows(0, 0), node.input(1, 2), node.optional(2)
    units, depth = weight_oi.shape
    require(bias is None or bias.size in (1, units), f"it has {units} outputs, and the bias {bias}")
    rows = x.reshape(1, -1, depth)
    if x.dtype.kind == "f":
        y = _float_dense(rows, weight_oi, asymmetric=node.options.asymmetric_quantize_inputs)
        y = tosa.cast(y if bias is None else y + float_weights(bias, y).reshape(-1), x.dtype)
    elif weight_oi.info.in_blocks:
        real = dequantize(x).reshape(rows.shape)
        y = real @ float_weights(weight_oi, real).transpose(1, 0)
        y = quantize(y if bias is None else y + dequantize(bias).reshape(-1), node.output)
    else:
        if quantization_of(weight_oi.info).per_channel or weight_oi.dtype == np.int16:
            require_symmetric(weight_oi)
        y = _integer_dense(node, rows, weight_oi, channel_scales(weight_oi, 0), bias)
    return activate(node, y).reshape(*(x.shape[:-1] if node.options.keep_num_dims else [-1]), units)


def _float_dense(rows: Tensor, weight_oi: Operand, *, asymmetric: bool) -> Tensor:
    """With weights in blocks, LiteRT rounds the rows to int8 whatever the types, and sums in float32."""
    if not weight_oi.info.in_blocks:
        return dense(rows, [weight_oi], asymmetric=asymmetric)
    rows = tosa.cast(rows, np.float32)
    asymmetric |= quantization_of(weight_oi.info).blocks == "along rows"  # that kernel has no other way
    if dynamic_range_weights(weight_oi, rows) is None:
        rows = dynamic_range.quantize_rows(rows, symmetric=not asymmetric).tensor()
    return dense(rows, [weight_oi], asymmetric=asymmetric)


def _integer_dense(node: Node, rows: Tensor, weight_oi: Operand, weight_scales: Array, bias: Operand | None) -> Tensor:
    source, target = affine(node.input(0).info), affine(node.output)
    weight, weight_zp = integer_weights(weight_oi).transpose(1, 0), weight_oi.info.zero_point
    if weight.dtype not in (np.int8, rows.dtype) or (rows.dtype == np.int16 and source.zero_point):
        raise UnsupportedError("integer dense layers need weights no wider than the input, and no zero point on int16")
    scales = np.nan_to_num(np.float64(source.scale) * weight_scales / np.float64(target.scale), posinf=0)
    if weight.dtype == np.int16:  # a product of two activations, for which LiteRT takes a 16-bit multiplier
        if bias is not None and (bias.constant is None or bias.constant.any()):
            raise UnsupportedError("a product of int16 matrices cannot have a bias; keep this op in float")
        return multiply(tosa.matmul(rows, weight), Multiplier.of(scales), target.dtype, output_zp=target.zero_point)
    if rows.dtype == np.int8:
        total = tosa.matmul(rows, weight, a_zp=source.zero_point, b_zp=weight_zp)
        total = total if bias is None else total + bias.reshape(-1)
        bound = np.array(2**31 - 1)
        if weight_oi.constant is not None and (bias is None or bias.constant is not None):
            bound = 255 * np.abs(weight_oi.constant.astype(np.int16) - weight_zp).sum(1)
            bound = np.minimum(bound + (0 if bias is None else np.abs(bias.numpy().ravel())), 2**31 - 1)
        return precise.scale_accumulator(total, scales, bound, target)
    # TOSA can do nothing with a 48-bit sum but rescale it coarsely, so each byte of the input gets its own.
    high = tosa.matmul(tosa.cast(rows >> 8, np.int8), weight, b_zp=weight_zp)
    low = tosa.matmul(tosa.cast(rows ^ 128, np.int8), weight, a_zp=-128, b_zp=weight_zp)
    if bias is not None:
        high, low = high + tosa.cast(bias.reshape(-1) >> 8, np.int32), low + tosa.cast(bias.reshape(-1) & 255, np.int32)
    return precise.scale_wide(high + (low >> 8), low & 255, scales, target)


def _matrices(x: Tensor, *, transposed: bool) -> Tensor:
    return tosa.move_axis(x, -1, -2) if transposed else x


def _with_many_scales(node: Node, a: Operand, b: Operand) -> Tensor:
    """Scales for each column make it a dense layer. Any others do not factor out of the sums, so those are floats."""
    adj_x, adj_y, quantization = node.options.adj_x, node.options.adj_y, quantization_of(b.info)
    by_column = not quantization.blocks and quantization.axis == b.rank - 1 - adj_y
    is_dense = by_column and b.size == b.shape[-2] * b.shape[-1] and not quantization.zero_points.any()
    if is_dense and not quantization_of(a.info).per_channel:
        left, weight_oi = _matrices(a, transposed=adj_x), _matrices(b.reshape(b.shape[-2:]), transposed=not adj_y)
        rows, scales = left.reshape(1, -1, left.shape[-1]), quantization.scales.astype(np.float64)
        y = _integer_dense(node, rows, Operand.of(weight_oi, b.info), scales, None)
        return y.reshape((1,) * (b.rank - a.rank) + left.shape[:-1] + y.shape[-1:])
    left = _matrices(dequantize(a), transposed=adj_x)
    return quantize(left @ _matrices(float_weights(b, left), transposed=adj_y), node.output)


@lowering("BATCH_MATMUL", ignores=["asymmetric_quantize_inputs"])
def batch_matmul(node: Node) -> Tensor:
    a, b = node.rows(0, 2), node.rows(1, 2)
    if is_quantized(node.output) and any(quantization_of(x.info).per_channel for x in (a, b)):
        return _with_many_scales(node, a, b)
    left = _matrices(a, transposed=node.options.adj_x)
    if b.size == b.shape[-2] * b.shape[-1] and (weights := dynamic_range_weights(b, a)) is not None:
        matrix = weights.reshape(b.shape[-2:]).transpose((1, 0) if node.options.adj_y else (0, 1))
        y = dynamic_range.matmul(left, matrix, symmetric=not node.options.asymmetric_quantize_inputs)
        return y.reshape((1,) * (b.rank - a.rank) + y.shape)
    right = _matrices(float_weights(b, a) if a.dtype.kind == "f" else b, transposed=node.options.adj_y)
    if a.dtype.kind == "f" or node.output.dtype == np.int32:
        return left @ right
    first, second, target = affine(a.info), affine(b.info), affine(node.output)
    if a.dtype == np.int16 and (first.zero_point or second.zero_point):
        raise UnsupportedError("a product of int16 matrices can have no zero points")
    # The product gets its final shape only once it is rescaled, because TOSA cannot reshape an int48.
    batch, rows, columns = broadcast(a.shape[:-2], b.shape[:-2]), left.shape[-2], right.shape[-1]
    if right.size == right.shape[-2] * columns:
        left, right = left.reshape(1, -1, left.shape[-1]), right.reshape(1, -1, columns)
    else:
        left, right = (tosa.broadcast_to(x, (*batch, *x.shape[-2:])).reshape(-1, *x.shape[-2:]) for x in (left, right))
    total = tosa.matmul(left, tosa.cast(right, a.dtype), a_zp=first.zero_point, b_zp=second.zero_point)
    multiplier = Multiplier.of(np.float64(first.scale) * second.scale / target.scale)
    return multiply(total, multiplier, target.dtype, output_zp=target.zero_point).reshape(*batch, rows, columns)
