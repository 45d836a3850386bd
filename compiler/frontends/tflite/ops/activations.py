"""Activation functions. On 8-bit tensors each is a clamp or one table."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import tables
from tosakit.compiler.frontends.tflite.arithmetic.fixed_point import Q16, rounding_shift
from tosakit.compiler.frontends.tflite.arithmetic.scaling import (
    Affine,
    Multiplier,
    centred,
    clamp_real,
    multiply,
    requantize,
    saturate,
)
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.quantized import affine, is_quantized
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.weights import float_weights
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.ops import real

_RELU_RANGES = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}

_exp, _expm1, _tanh = map(tables.in_float32, (np.exp, np.expm1, np.tanh))
_erfc = tables.in_float32(np.vectorize(math.erfc))


def _apply_real(node: Node, function: tables.RealFunction) -> Tensor:
    return tables.apply_real(node.input(0), function, affine(node.input(0).info), affine(node.output))


@lowering(*_RELU_RANGES)
def relu(node: Node) -> Tensor:
    x, (low, high) = node.input(0), _RELU_RANGES[node.name]
    if not is_quantized(x.info):
        return tosa.clamp(x, low + x.info.zero_point, high + x.info.zero_point)
    source, target = affine(x.info), affine(node.output)
    return clamp_real(requantize(x, source, target), target, low, high)


def _two_slopes(x: Tensor, source: Affine, target: Affine, below_zero: tables.Formula) -> Tensor:
    steps = centred(x, source.zero_point)
    y = tosa.select(
        steps >= 0, multiply(steps, Multiplier.of(np.float64(source.scale) / target.scale)), below_zero(steps)
    )
    return saturate(y, target.dtype, target.zero_point)


@lowering("LEAKY_RELU")
def leaky_relu(node: Node) -> Tensor:
    x, alpha = node.input(0), node.options.alpha
    if x.dtype.kind == "f":
        return tosa.select(x > 0, x, x * alpha)
    source, target = affine(x.info), affine(node.output)
    slope = Multiplier.of(np.float64(source.scale) * abs(alpha) / target.scale)

    def below_zero(steps: Tensor) -> Tensor:
        return -multiply(steps, slope) if alpha < 0 else multiply(steps, slope)

    return tables.tabulated(x, lambda q: _two_slopes(q, source, target, below_zero))


@lowering("PRELU")
def prelu(node: Node) -> Tensor:
    x, alpha = node.input(0), node.input(1)
    if x.dtype.kind == "f":
        return tosa.select(x >= 0, x, x * float_weights(alpha, x))
    source, slopes, target = affine(x.info), affine(alpha.info), affine(node.output)
    multiplier = Multiplier.of(np.float64(source.scale) * slopes.scale / target.scale)
    return _two_slopes(x, source, target, lambda steps: multiply(steps * centred(alpha, slopes.zero_point), multiplier))


@lowering("LOGISTIC")
def logistic(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return tosa.sigmoid(x)
    if x.dtype == np.int16:
        return tables.logistic_int16(x, affine(x.info).scale)
    return _apply_real(node, lambda v: 1 / (1 + _exp(-v)))


@lowering("TANH")
def tanh(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return tosa.tanh(x)
    return tables.tanh_int16(x, affine(x.info).scale) if x.dtype == np.int16 else _apply_real(node, _tanh)


@lowering("ELU")
def elu(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return tosa.select(x < 0, real.expm1(x), x)
    return _apply_real(node, lambda v: np.where(v < 0, _expm1(v), v))


@lowering("GELU")
def gelu(node: Node) -> Tensor:
    x, approximate = node.input(0), bool(node.options.approximate)
    if x.dtype.kind == "f":
        return tosa.gelu(x, approximate=approximate)

    def gate(v: Array) -> Array:
        if approximate:
            return 1 + _tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))
        return _erfc(v * -math.sqrt(0.5))

    return _apply_real(node, lambda v: 0.5 * v * gate(v))


@lowering("HARD_SWISH")
def hard_swish(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return x * tosa.clamp(x + 3, 0, 6) * (1 / 6)
    if x.dtype != np.int8:
        return _apply_real(node, lambda v: v * np.clip(v + 3, 0, 6) / 6)
    return tables.tabulated(x, lambda q: _hard_swish_int8(q, affine(x.info), affine(node.output)))


def _hard_swish_int8(x: Tensor, source: Affine, target: Affine) -> Tensor:
    """In 16-bit fixed point: `x` on the output's scale, times a gate that maps [-3, 3] to [0, 1]."""
    fine, fine_scale = centred(x, source.zero_point) << 7, source.scale / 128
    to_output, to_gate = Multiplier.of(fine_scale / target.scale), Multiplier.of(fine_scale / np.float32(3 / 32768))
    exponent = int(to_gate.exponent)
    if exponent > 0:
        gate = Q16.shift_left(Q16.times(Q16.shift_left(fine, exponent - 1), to_gate.mantissa16), 1)
    else:
        gate = rounding_shift(Q16.times(fine, to_gate.mantissa16), -exponent)
    product = tosa.intdiv(((gate + 32768) >> 1) * Q16.times(fine, to_output.mantissa16), 32768)
    exponent = int(to_output.exponent)
    steps = product << exponent if exponent > 0 else rounding_shift(product, -exponent)
    return saturate(steps, target.dtype, target.zero_point)
