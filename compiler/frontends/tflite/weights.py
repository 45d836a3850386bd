"""Weights in the type that the file has, and the layers on floats that take them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.model import UINT8_OFFSET
from tosakit.compiler.frontends.tflite.node import require
from tosakit.compiler.frontends.tflite.quantized import dequantize, quantization_of
from tosakit.compiler.frontends.tflite.values import Dequantized, Operand
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns import dynamic_range
from tosakit.compiler.tosa.patterns.compact import Weights

_IN_FOUR_BITS = {"int2": 0, "int4": 0, "uint4": 8}  # with what is taken off to make them signed


def stored_weights(x: Operand) -> Weights | None:
    """None unless `x` is a constant of float16, or of quantized integers of at most 8 bits."""
    if isinstance(x, Dequantized):
        return x.weights
    if x.constant is None or not x.size:
        return None
    if x.dtype == np.float16:
        return Weights(x.constant, bits=16)
    if x.dtype != np.int8 or (quantization := x.quantization) is None:
        return None
    offset, bits = _IN_FOUR_BITS.get(x.info.type, 0), 4 if x.info.type in _IN_FOUR_BITS else 8
    scale, zero_point = quantization.parts(x.rank)
    scale, zero_point = _narrowed(scale, np.float16), _narrowed(zero_point.astype(np.float32) - offset, np.int8)
    return Weights(x.constant - np.int8(offset), scale, zero_point if zero_point.any() else None, bits)


def _narrowed(part: Array, dtype: type) -> Array:
    return part.astype(dtype) if np.array_equal(part.astype(dtype), part) else part


def integer_weights(x: Operand) -> Tensor:
    """For an op on integers. Those of four bits stay two to a byte."""
    if x.info.type in ("int2", "int4") and x.constant is not None and x.rank > 1 and x.size:
        return Weights(x.constant, bits=4).integers()
    return x


def _layer_weights(weight: Operand) -> Weights | None:
    if not is_mislabelled(weight) or weight.constant is None:
        return stored_weights(weight)
    scale = np.full([1] * weight.rank, quantization_of(weight.info).scale, np.float32)
    return Weights(weight.constant ^ np.int8(-UINT8_OFFSET), scale)


def is_mislabelled(weight: Operand) -> bool:
    """Old converters stored symmetric int8 weights under the type uint8."""
    return weight.info.type == "uint8" and not weight.info.in_blocks and weight.info.zero_point == -UINT8_OFFSET


def float_weights(weight: Operand, like: Tensor) -> Tensor:
    """The weights of an op on floats."""
    if weight.dtype.kind == "f":
        return tosa.cast(weight, like.dtype)
    if (weights := _layer_weights(weight)) is not None:
        return tosa.cast(weights.tensor(), like.dtype)
    if is_mislabelled(weight):
        return tosa.cast(weight ^ -UINT8_OFFSET, like.dtype) * quantization_of(weight.info).scale
    return tosa.cast(dequantize(weight), like.dtype)


def dynamic_range_weights(weight: Operand, x: Tensor) -> Weights | None:
    """Where a layer is given integer weights for floats, LiteRT quantizes those floats as it runs."""
    return _layer_weights(weight) if x.dtype == np.float32 and x.size and weight.dtype == np.int8 else None


def dense(x: Tensor, matrices_oi: Sequence[Operand], *, asymmetric: bool = False) -> Tensor:
    """Floats times each of the matrices, with the results side by side."""
    integers = [dynamic_range_weights(matrix, x) for matrix in matrices_oi]
    if (joined := _stacked(integers)) is not None:
        require(x.shape[-1:] == joined.shape[1:], f"it cannot multiply {x} by weights of {list(joined.shape)}")
        return dynamic_range.matmul(x, joined.transpose((1, 0)), symmetric=not asymmetric)
    if len(matrices_oi) > 1 and (joined := _stacked(list(map(_layer_weights, matrices_oi)))) is not None:
        return x @ tosa.cast(joined.tensor(), x.dtype).transpose(1, 0)
    return x @ tosa.concat([float_weights(matrix, x) for matrix in matrices_oi], 0).transpose(1, 0)


def _stacked(matrices: Sequence[Weights | None]) -> Weights | None:
    """One on top of the other, if they are all of a kind."""
    first, *others = matrices
    if first is None or not others:
        return first
    alike = [
        x
        for x in matrices
        if x and (x.shape[1:], x.block[1:], x.bits) == (first.shape[1:], first.block[1:], first.bits)
    ]
    if len(alike) < len(matrices) or any(x.zero_point is not None for x in alike):
        return None
    scales = [x.scale.repeat(x.block[0], 0) for x in alike if x.scale is not None]
    return Weights(
        np.concatenate([x.values for x in alike]), np.concatenate(scales) if scales else None, None, first.bits
    )
