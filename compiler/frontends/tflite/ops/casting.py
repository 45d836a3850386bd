"""Ops that change a tensor's type."""

from __future__ import annotations

from functools import reduce

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.model import UINT8_OFFSET, TensorInfo
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Complex, Operand, flip_unsigned
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import extensions
from tosakit.runtime.base.errors import UnsupportedError


def _number(x: Operand) -> Tensor:
    """An unsigned tensor's true values, in a signed type that is wide enough."""
    if x.info.type == "uint8":
        return tosa.cast(x, np.int32) + UINT8_OFFSET
    if x.info.type in ("uint16", "uint32"):
        return tosa.cast(x, f"i{2 * x.dtype.itemsize}") & np.iinfo(x.info.type).max
    return x


def _from_number(x: Tensor, info: TensorInfo) -> Tensor:
    """As C converts, except that a float saturates, and NaN becomes the largest integer."""
    if x.dtype.kind == "f" and info.dtype.kind == "i":
        limits, wide = np.iinfo(info.source_dtype), np.int64 if info.type in ("uint32", "int64") else np.int32
        x = x if x.dtype.itemsize > 2 else tosa.cast(x, np.float32)
        x = tosa.select(tosa.equal(x, x), tosa.clamp(x.astype(wide), limits.min, limits.max), limits.max)
    converted = tosa.cast(x, info.dtype)
    return flip_unsigned(converted) if info.type == "uint8" else converted


@lowering("CAST", ignores=["in_data_type", "out_data_type"], types="any")
def cast(node: Node) -> Tensor | Complex:
    value, output = node.value(0), node.output
    if isinstance(value, Complex):
        real, imag = value.real, value.imag
    else:
        x = node.input(0)
        if x.info.type == output.type:
            return x
        if "uint64" in (x.info.type, output.type) and "f" in (x.dtype.kind, output.dtype.kind):
            raise UnsupportedError(f"a cast from {x.info.type} to {output.type} is not supported")
        real, imag = _number(x), tosa.full(x.shape, 0, np.float32)
    if output.source_dtype.name != output.type:
        raise UnsupportedError(f"a cast to {output.type} is not supported")
    if output.source_dtype.kind == "c":
        return Complex(tosa.cast(real, output.dtype), tosa.cast(imag, output.dtype))
    return _from_number(real, output)


@lowering("BITCAST", types="any")
def bitcast(node: Node) -> Tensor:
    x, output = node.input(0), node.output
    if any(info.source_dtype.name != info.type for info in (x.info, output)):
        raise UnsupportedError(f"reading {x.info.type} as {output.type} is not supported")
    source, target = (np.dtype(f"i{dtype.itemsize}") for dtype in (x.dtype, output.dtype))
    bits = flip_unsigned(x) if x.info.type == "uint8" else extensions.bitcast(x, source)
    narrow, wide = sorted((8 * source.itemsize, 8 * target.itemsize))
    shifts = np.arange(0, wide, narrow)  # little-endian
    if source.itemsize > target.itemsize:
        bits = tosa.cast(bits[..., None] >> shifts, target)
    elif source.itemsize < target.itemsize:
        fields = (tosa.cast(bits, target) & (1 << narrow) - 1) << shifts
        bits = reduce(tosa.bitwise_or, (fields[..., position] for position in range(shifts.size)))
    return flip_unsigned(bits) if output.type == "uint8" else extensions.bitcast(bits, output.dtype)
