"""NumPy dtypes and arrays to MLIR types and attributes, and back."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from iree.compiler import ir
from numpy.typing import DTypeLike, NDArray

from tosakit.runtime.base.errors import BuildError, UnsupportedError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

# The accumulator of int16 convolutions. NumPy holds it as int64, and `is_int48` tells them apart.
INT48: DType = np.dtype(np.int64, metadata={"bits": 48})

_STRIPE = 64

_DTYPES: dict[str, DType] = {
    "i1": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i48": INT48,
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "ui8": np.dtype(np.uint8),
    "ui16": np.dtype(np.uint16),
    "ui32": np.dtype(np.uint32),
    "ui64": np.dtype(np.uint64),
    "index": np.dtype(np.int64),
}


def is_int48(dtype: DType) -> bool:
    return dtype.metadata is not None


def signless(dtype: DTypeLike) -> DType:
    """TOSA has no unsigned types: the same bits travel as the signed type of that width."""
    dtype = np.dtype(dtype)
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" else dtype


def element_name(dtype: DType) -> str:
    """MLIR's spelling of the dtype, such as `f32`."""
    if dtype.kind == "b":
        return "i1"
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise BuildError(f"TOSA has no {dtype.name} tensors; use a bool, integer or float type")
    return "i48" if is_int48(dtype) else f"{'f' if dtype.kind == 'f' else 'i'}{dtype.itemsize * 8}"


def element_type(dtype: DType) -> ir.Type:
    return ir.Type.parse(element_name(dtype))


def dtype_of(element: ir.Type) -> DType:
    try:
        return _DTYPES["f32" if isinstance(element, ir.F32Type) else str(element)]  # printing a type is slow
    except KeyError:
        raise UnsupportedError(f"tensors of {element} are not supported; use bool, integer or IEEE floats") from None


def tensor_type(shape: Sequence[int], dtype: DType) -> ir.Type:
    if any(size < 1 for size in shape):
        raise BuildError(f"TOSA has no empty tensors, and this one would be {list(shape)}")
    return ir.RankedTensorType.get(list(shape), element_type(dtype))


def text_of(attribute: ir.StringAttr) -> str | bytes:
    """A custom op's options may be binary."""
    data: bytes = attribute.value_bytes
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def to_elements(array: Array) -> ir.Attribute:
    shape, element = list(array.shape), element_type(array.dtype)
    if array.size > 1 and not any(array.strides):  # a splat stays one element
        array = array[(0,) * array.ndim][None]
    data = _contiguous(array).reshape(-1)
    if str(element) == "i48":
        data = np.ascontiguousarray(data.view(np.uint8).reshape(-1, 8)[:, :6])
    return ir.DenseElementsAttr.get(data, type=element, shape=shape)


def _contiguous(array: Array) -> Array:
    """Large transposed weights are copied in stripes that stay in the cache, in half of NumPy's time."""
    if array.flags.c_contiguous or array.size < 1 << 18 or array.strides[-1] <= array.itemsize:
        return np.ascontiguousarray(array)
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _STRIPE):
        copy[..., start : start + _STRIPE] = array[..., start : start + _STRIPE]
    return copy


def from_elements(attribute: ir.Attribute) -> Array | None:
    """A read-only view that lives as long as the attribute's context, or None for opaque data."""
    if not isinstance(attribute, ir.DenseElementsAttr):
        return None
    return _parse_int48(attribute) if is_int48(dtype_of(attribute.type.element_type)) else np.asarray(attribute)


def _parse_int48(attribute: ir.Attribute) -> Array:
    """The bindings expose 48-bit elements only as text, which is hexadecimal when there are many."""
    text, shape = str(attribute).partition(">")[0], attribute.type.shape
    if '"' in text:
        data = bytes.fromhex(text.split('"')[1][2:])
        values = [int.from_bytes(data[i : i + 6], "little", signed=True) for i in range(0, len(data), 6)]
    else:
        values = [int(number) for number in re.findall(r"-?\d+", text)]
    array = np.array(values, INT48)
    return np.broadcast_to(array[0], shape).view(INT48) if array.size == 1 else array.reshape(shape)
