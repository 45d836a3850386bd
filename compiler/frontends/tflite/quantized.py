"""What the arithmetic lowerings share: a tensor's quantization, real values of weights, and fused activations."""

from __future__ import annotations

import math

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import division, tables
from tosakit.compiler.frontends.tflite.arithmetic.scaling import (
    Affine,
    centred,
    clamp_real,
    requantize,
    round_half_away,
)
from tosakit.compiler.frontends.tflite.model import UINT8_OFFSET, Quantization, TensorInfo
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.values import Operand
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.runtime.base.errors import UnsupportedError

ACTIVATION_RANGES = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0.0, math.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}


def is_quantized(info: TensorInfo) -> bool:
    """Wider integers are plain numbers to every op but QUANTIZE, whatever scale they carry."""
    return info.quantization is not None and info.dtype in (np.int8, np.int16)


def quantization_of(info: TensorInfo) -> Quantization:
    if info.quantization is None:
        raise UnsupportedError(f"the {info.type} tensor {info.name!r} needs a scale here, and has none")
    return info.quantization


def affine(info: TensorInfo) -> Affine:
    quantization = quantization_of(info)
    return Affine(np.float32(quantization.scale), quantization.zero_point, info.dtype)


def broadcast_parts(quantization: Quantization, shape: Shape) -> list[Array]:
    """The scales and the zero points as float32, shaped to broadcast over their tensor."""
    parts = [part.astype(np.float32) for part in quantization.parts(len(shape))]
    for axis, size in enumerate(shape if quantization.blocks else ()):
        parts = [part.repeat(size // part.shape[axis], axis) if part.shape[axis] > 1 else part for part in parts]
    return parts


def channel_scales(weight: Operand, channel_axis: int) -> Array:
    """One scale, or one for each output channel, as float64."""
    quantization = quantization_of(weight.info)
    if quantization.blocks or (quantization.per_channel and quantization.axis != channel_axis):
        raise UnsupportedError("integer arithmetic needs weights with one scale, or one for each output channel")
    return quantization.scales.astype(np.float64)


def require_symmetric(weight: Operand) -> None:
    """LiteRT has no right answer for these: some of its kernels fail, and the others ignore the zero point."""
    if quantization_of(weight.info).zero_points.any():
        raise UnsupportedError("its weights must have zero points of 0; if they are computed, keep this op in float")


def dequantize(x: Operand) -> Tensor:
    """As float32."""
    if x.dtype.kind == "f":
        return tosa.cast(x, np.float32)
    scales, zero_points = broadcast_parts(quantization_of(x.info), x.shape)
    steps = tosa.cast(x, np.float32)
    return (steps - zero_points if zero_points.any() else steps) * scales


def quantize(x: Tensor, output: TensorInfo) -> Tensor:
    """Floats as the integers of `output`."""
    scales, zero_points = broadcast_parts(quantization_of(output), x.shape)
    return division.quantize(tosa.cast(x, np.float32), scales, zero_points, output.dtype)


def activation_range(node: Node) -> tuple[float, float]:
    code = node.options.fused_activation_function
    if code not in ACTIVATION_RANGES:
        name = next((name for name, value in vars(Activation).items() if value == code), code)
        raise UnsupportedError(f"the fused activation {name} is not supported; make it a layer of its own")
    return ACTIVATION_RANGES[code]


def activate(node: Node, y: Tensor) -> Tensor:
    """Apply the op's fused activation to its result."""
    if is_quantized(node.output):
        return clamp_real(y, affine(node.output), *activation_range(node))
    return tosa.clamp(y, *(bound + node.output.zero_point for bound in activation_range(node)))


def plain(x: Operand) -> Tensor:
    """A tensor's stored numbers, with uint8's shift undone."""
    return centred(x, -UINT8_OFFSET) if x.info.type == "uint8" else x


def stored(y: Tensor, info: TensorInfo) -> Tensor:
    """The reverse of `plain`. What does not fit wraps around."""
    return tosa.cast(y - UINT8_OFFSET if info.type == "uint8" else y, info.dtype)


def concat_requantize(x: Operand, output: TensorInfo) -> Tensor:
    """An input of CONCATENATION in the output's quantization. For uint8, LiteRT converts in float32."""
    if x.quantization is None or not is_quantized(output) or x.quantization.same_as(output.quantization):
        return x
    source, target = affine(x.info), affine(output)
    if output.type != "uint8":
        return requantize(x, source, target)
    ratio = source.scale * (1 / target.scale)
    steps = np.arange(256, dtype=np.float32) * ratio - (source.zero_point + UINT8_OFFSET) * ratio
    return tosa.table(x, tables.saturated(round_half_away(steps) + target.zero_point, x.dtype))
