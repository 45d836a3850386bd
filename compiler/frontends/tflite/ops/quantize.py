"""Conversions between real numbers and quantized ones."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite import quantized
from tosakit.compiler.frontends.tflite.arithmetic.scaling import requantize, round_half_away
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Dequantized
from tosakit.compiler.frontends.tflite.weights import stored_weights
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base.errors import FileError

_FEWEST_WEIGHTS = 64  # fewer, or a bias, are better off as plain floats
_NARROW_RANGES = {"int2": (-2, 1), "int4": (-8, 7), "uint4": (0, 15)}


@lowering("QUANTIZE")
def quantize(node: Node) -> Tensor:
    x, output = node.input(0), node.output
    if x.dtype.kind == "f":
        y = quantized.quantize(x, output)
    else:
        y = requantize(x, quantized.affine(x.info), quantized.affine(output))
    return tosa.clamp(y, *_NARROW_RANGES.get(output.type, (None, None)))


@lowering("DEQUANTIZE")
def dequantize(node: Node) -> Tensor:
    x = node.input(0)
    is_matrix = x.size >= _FEWEST_WEIGHTS and x.size > max(x.shape)
    if is_matrix and node.output.dtype.kind == "f" and (weights := stored_weights(x)) is not None:
        return Dequantized(weights, node.output)
    return tosa.cast(quantized.dequantize(x), node.output.dtype)


@lowering("FAKE_QUANT")
def fake_quant(node: Node) -> Tensor:
    """The range is first nudged so that zero falls on a step."""
    low, high, bits = np.float32(node.options.min), np.float32(node.options.max), node.options.num_bits
    if not (low < high and 1 <= bits <= 16):
        raise FileError(f"it cannot divide [{low}, {high}] into steps of {bits} bits")
    last = np.float32(2**bits - 1)
    scale = (high - low) / last
    zero = np.float32(round_half_away(np.clip(-low / scale, 0, last)))
    low, high = -zero * scale, (last - zero) * scale
    steps = (tosa.clamp(node.input(0), float(low), float(high)) - low) * (1 / scale)
    below = tosa.floor(steps)
    return tosa.select(steps >= below + 0.5, below + 1, below) * scale + low
