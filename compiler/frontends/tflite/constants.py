"""Decoding a buffer into a constant's elements: plain, packed below a byte, or sparse."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler.frontends.tflite.model import numpy_dtype
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.runtime.base.errors import FileError

_NARROW_BITS = {"int2": 2, "int4": 4, "uint4": 4, "bfloat16": 16, "float8_e4m3fn": 8, "float8_e5m2": 8}


def byte_size(type_name: str, count: int) -> int:
    bits = _NARROW_BITS.get(type_name) or 8 * numpy_dtype(type_name).itemsize
    return -(-count * bits // 8)


def decode(data: Array, type_name: str, shape: Shape, sparsity: Any = None) -> Array:
    """`data` is the buffer's bytes. The result is a view of them where their layout allows."""
    if sparsity is None:
        return _elements(data, type_name, math.prod(shape)).reshape(shape)
    try:
        positions = _stored_positions(sparsity, shape)
        values = _elements(data, type_name, positions.size)
    except (ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError):
        raise FileError("the index of a sparse tensor does not fit its shape") from None
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values
    return dense.reshape(shape)


def _elements(data: Array, type_name: str, count: int) -> Array:
    size, dtype = byte_size(type_name, count), numpy_dtype(type_name)
    if data.size < size:
        raise FileError(f"a buffer of {data.size} bytes is too small for {count} {type_name} values")
    data = data[:size]
    if type_name == "bfloat16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if type_name == "bool":
        return np.asarray(data != 0)
    if bits := _NARROW_BITS.get(type_name):
        # The first element is in the lowest bits. Moving each to the top lets the shift back extend its sign.
        on_top = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        fields = (on_top if type_name == "uint4" else on_top.view(np.int8)) >> (8 - bits)
        return np.asarray(fields.view(np.int8).reshape(-1)[:count])
    return np.require(data.view(dtype), requirements="A")


def _stored_positions(sparsity: Any, shape: Shape) -> Array:
    """Where each stored value goes in the flattened dense tensor.

    The format has a level for each axis, then one for the inside of each blocked axis, visited in
    `traversalOrder`. A level lists all of its indices, or those present in compressed rows.
    """
    rank, order = len(shape), [int(axis) for axis in sparsity.traversalOrder]
    blocked = [] if sparsity.blockMap is None else [int(axis) for axis in sparsity.blockMap]
    if sorted(order) != list(range(rank + len(blocked))):
        raise ValueError(order)
    levels = dict(zip(order, sparsity.dimMetadata, strict=True))
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[inner].denseSize
        if block < 1 or extents[axis] % block:
            raise ValueError(block)
        extents.append(block)
        strides.append(strides[axis])
        extents[axis] //= block
        strides[axis] *= block
    positions = np.zeros(1, np.int64)
    for axis, level in levels.items():
        if level.format == schema.DimensionType.DENSE:
            positions = (positions[:, None] + np.arange(extents[axis]) * strides[axis]).reshape(-1)
            continue
        counts = np.diff(level.arraySegments.values.astype(np.int64))
        indices = np.array([] if level.arrayIndices.values is None else level.arrayIndices.values, np.int64)
        if counts.sum() != indices.size or ((indices < 0) | (indices >= extents[axis])).any():
            raise ValueError(axis)
        positions = np.repeat(positions, counts) + indices * strides[axis]
        if positions.size > math.prod(shape):
            raise ValueError(axis)
    return positions
