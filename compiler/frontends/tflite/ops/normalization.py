"""Ops that scale each row of the last axis by a statistic of it."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import fixed_point
from tosakit.compiler.frontends.tflite.arithmetic.scaling import centred, saturate
from tosakit.compiler.frontends.tflite.arithmetic.softmax import log_softmax_int8, softmax_int8, softmax_int16
from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.quantized import affine
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base.errors import UnsupportedError

_MIN_NORM = 1e-6


def _eight_bit(node: Node) -> Tensor:
    x = node.rows(0)
    if x.dtype != np.int8:
        raise UnsupportedError(f"inputs of type {x.info.type} are not supported, as in LiteRT; keep this op in float")
    return x


@lowering("SOFTMAX")
def softmax(node: Node) -> Tensor:
    x, beta = node.rows(0), node.options.beta
    if x.dtype.kind == "f":
        return tosa.softmax(x if beta == 1 else x * beta)
    require(node.output.dtype.kind == "i", f"its input is quantized, and its output {node.output.type}")
    if beta < 0:
        raise UnsupportedError(f"a quantized softmax needs a positive beta, not {beta}")
    if x.dtype == np.int16:
        return softmax_int16(x, float(affine(x.info).scale) * beta)
    return softmax_int8(_eight_bit(node), float(affine(x.info).scale) * beta, node.output.dtype)


@lowering("LOG_SOFTMAX")
def log_softmax(node: Node) -> Tensor:
    x = node.rows(0)
    if x.dtype.kind == "f":
        return tosa.log_softmax(x)
    return log_softmax_int8(_eight_bit(node), float(affine(x.info).scale))


@lowering("L2_NORMALIZATION")
def l2_normalization(node: Node) -> Tensor:
    x = node.rows(0)
    if x.dtype.kind == "f":
        return x * tosa.rsqrt(tosa.clamp(tosa.reduce_sum(x * x, -1, keepdims=True), _MIN_NORM**2))
    steps = centred(_eight_bit(node), x.info.zero_point)
    mantissa, exponent = fixed_point.inverse_sqrt(tosa.reduce_sum(steps * steps, -1, keepdims=True))
    # The output's scale is 1/128. The uint8 kernel applies that before rounding, the int8 kernel after.
    steps, exponent = (steps << 7, exponent) if x.info.type == "uint8" else (steps, exponent + 7)
    return saturate(fixed_point.multiply_dynamic(steps, mantissa, exponent), np.int8)


@lowering("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(node: Node) -> Tensor:
    x, options = node.rows(0, kinds="f"), node.options
    require(options.radius >= 0, f"its radius {options.radius} is negative")
    radius = min(options.radius, x.shape[-1] - 1)
    window = np.ones((1, 2 * radius + 1, 1, 1), x.dtype)
    squares = (x * x).reshape(1, -1, x.shape[-1], 1)
    sums = tosa.depthwise_conv2d(squares, window, pad="same").reshape(x.shape)
    return x * (sums * options.alpha + options.bias) ** -options.beta
