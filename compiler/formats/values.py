"""The types and constants of other producers, in the terms that the builder uses."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.types import Array, DType, Shape
from tosakit.runtime.base.errors import FileError, UnsupportedError

_INTEGER = re.compile(r"(?:!quant\.\w+<)?(ui|u|si|i)(\d+)\b")
_PER_TENSOR = re.compile(r"!quant\.uniform<[^,]*:b?f\d+, ([-+.\w]+)(?::(-?\d+))?>")
_SHAPE_TYPE = re.compile(r"!tosa\.shape<(\d+)>", re.IGNORECASE)


@dataclass(frozen=True)
class Declared:
    """A type as a file states it. None stands for an unknown rank or size, and `dtype` is signless."""

    shape: tuple[int | None, ...] | None
    dtype: DType
    unsigned: bool = False
    scale: float | None = None
    zero_point: int = 0

    @classmethod
    def of(cls, kind: ir.Type) -> Declared:
        if not isinstance(kind, ir.RankedTensorType | ir.UnrankedTensorType):
            if shape_type := _SHAPE_TYPE.fullmatch(str(kind)):
                return cls((int(shape_type[1]),), np.dtype(np.int64))
            raise UnsupportedError(f"{kind} is not a tensor")
        shape = tuple(None if size < 0 else size for size in kind.shape) if kind.has_rank else None
        element = str(kind.element_type)
        if not (integer := _INTEGER.match(element)):
            return cls(shape, types.dtype_of(kind.element_type))
        bits = 8 if integer[2] == "4" else int(integer[2])  # int4 is for weights only, and int8 holds them exactly
        dtype = types.dtype_of(ir.Type.parse(f"i{bits}", kind.context))
        quantized = _PER_TENSOR.fullmatch(element)
        scale, zero_point = (float(quantized[1]), int(quantized[2] or 0)) if quantized else (None, 0)
        return cls(shape, dtype, integer[1][0] == "u", scale, zero_point)

    def static_shape(self) -> Shape:
        if self.shape is None or None in self.shape:
            raise UnsupportedError(f"its shape {self} cannot be worked out; export the model with static shapes")
        return tuple(size for size in self.shape if size is not None)

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))

    def __str__(self) -> str:
        sizes = "*" if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{types.element_name(self.dtype)}[{sizes}]"


class Constants:
    """Reads the elements of a module's constants, however they are stored."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module

    def array(self, attribute: ir.Attribute) -> Array:
        is_dense = isinstance(attribute, ir.DenseElementsAttr)
        if not is_dense and not str(attribute).startswith("dense_resource<"):
            raise UnsupportedError("its constant is neither `dense` nor `dense_resource`")
        declared, element = Declared.of(attribute.type), str(attribute.type.element_type)
        if not is_dense:
            return _decode(self._resource(attribute), declared, element)
        if element.startswith("si") and element != "si4":
            return np.asarray(attribute)
        array = None if element.endswith("i4") else types.from_elements(attribute)
        if array is not None:
            return array.view(declared.dtype)
        text = str(attribute).partition(">")[0]  # the bindings expose int4 only as text
        if '"' in text:
            return _decode(bytes.fromhex(text.split('"')[1][2:]), declared, element)
        values = np.array(re.findall(r"-?\d+", text), np.int8)
        return (
            np.broadcast_to(values[0], declared.static_shape())
            if values.size == 1
            else values.reshape(declared.static_shape())
        )

    def _resource(self, attribute: ir.Attribute) -> bytes:
        key = str(attribute).partition("<")[2].rpartition("> :")[0].strip('"')
        if key not in self._resources:
            raise FileError(f"its weights ({key}) were left out when the file was printed; print it without eliding")
        return bytes.fromhex(self._resources[key])[4:]  # after the alignment

    @cached_property
    def _resources(self) -> dict[str, str]:
        """The bindings can only print them."""
        section = str(self._module.operation.get_asm()).rpartition("\n{-#")[2]
        return {key.strip('"'): data for key, data in re.findall(r'^ *(\S.*?): "0x(\w*+)"', section, re.MULTILINE)}


def _decode(data: bytes, declared: Declared, element: str) -> Array:
    shape, width = declared.static_shape(), 6 if element == "i48" else declared.dtype.itemsize
    if len(data) != math.prod(shape) * width:
        raise FileError(f"its constant of {declared} holds {len(data)} bytes")
    raw = np.frombuffer(data, np.uint8)
    if element == "i48":
        return (np.pad(raw.reshape(-1, 6), [(0, 0), (2, 0)]).view(np.int64) >> 16).view(types.INT48).reshape(shape)
    if element in ("i4", "si4"):
        return ((raw << 4).view(np.int8) >> 4).reshape(shape)
    return (raw != 0 if element == "i1" else raw.view(declared.dtype)).reshape(shape)
