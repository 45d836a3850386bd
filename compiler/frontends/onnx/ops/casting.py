"""Conversions between types."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.onnx.reading import dtype_of
from tosakit.compiler.frontends.onnx.registry import lowers
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.values import Value, container, working
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import DType, signless
from tosakit.compiler.tosa.ops import extensions, real
from tosakit.runtime.base.errors import UnsupportedError

_TOP = np.iinfo(np.int64).min  # the bit of a uint64 that makes it look negative


def converted(value: Value, dtype: DType) -> Value:
    x = value.numbers
    if dtype == value.dtype and x.dtype.kind != "f":
        return value
    if value.dtype == np.uint64 and container(dtype).kind == "f":
        x = tosa.cast(x, np.float64) + tosa.cast(x < 0, np.float64) * 2.0**64
    if dtype == np.float16:
        return Value(tosa.cast(x, dtype), dtype)
    if dtype.name == "bfloat16":
        return Value(_as_bfloat16(tosa.cast(x, np.float32)), dtype)
    if dtype != container(dtype):
        raise UnsupportedError(f"it converts to {dtype}, in which only weights can be stored")
    if dtype == np.uint64 and x.dtype.kind == "f":
        return Value.of(tosa.select(x >= 2.0**63, (x - 2.0**63).astype(np.int64) ^ _TOP, x.astype(np.int64)), dtype)
    return Value.of(x.astype(working(dtype)), dtype)


def _as_bfloat16(x: Tensor) -> Tensor:
    bits = extensions.bitcast(x, np.int32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return tosa.select(real.is_nan(x), x, extensions.bitcast(nearest_even, np.float32))


@lowers("Cast", takes="values")
def cast(node: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` are for float8."""
    return converted(x, dtype_of(to))


@lowers("CastLike", takes="values")
def cast_like(node: Node, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype)


@lowers("BitCast", takes="values")
def bit_cast(node: Node, x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if (x.dtype, dtype) != (container(x.dtype), container(dtype)):
        raise UnsupportedError(f"it reads {x.dtype} as {dtype}, and only NumPy's types have their own bits here")
    if "b" in (x.dtype.kind, dtype.kind):
        return converted(x, dtype)
    return Value.from_bits(extensions.bitcast(x.bits, signless(dtype)), dtype)
