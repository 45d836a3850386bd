"""ONNX's tensors as TOSA's.

An unsigned integer is held as the signed one that is half its range smaller, which keeps the order, and makes a uint8
an int8 that integer kernels take. Floats of fewer bits are computed in float32, as ONNX Runtime does on a CPU.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array, DType, Shape, signless
from tosakit.runtime.base.errors import BuildError


def container(dtype: DType) -> DType:
    """The type of NumPy's own that holds such numbers as int4, bfloat16 or float8."""
    if dtype.isbuiltin == 1:
        return dtype
    return np.dtype(np.uint8 if dtype.name.startswith("uint") else np.int8 if "int" in dtype.name else np.float32)


def working(dtype: DType) -> DType:
    """What arithmetic is done in. A uint64 has to make do with the same bits."""
    wider = {"uint8": np.int32, "uint16": np.int32, "uint32": np.int64, "uint64": np.int64, "float16": np.float32}
    return np.dtype(wider.get(container(dtype).name, container(dtype)))


def _lowest(dtype: DType) -> int:
    """What an unsigned zero is held as. Other types have no offset."""
    return int(np.iinfo(signless(container(dtype))).min) if container(dtype).kind == "u" else 0


@dataclass(frozen=True)
class Value:
    held: Tensor
    dtype: DType

    @classmethod
    def constant(cls, array: Array) -> Value:
        return cls.from_bits(tosa.const(array.astype(container(array.dtype), copy=False)), array.dtype)

    @classmethod
    def from_bits(cls, bits: Tensor, dtype: DType) -> Value:
        return cls(bits ^ _lowest(dtype) if _lowest(dtype) else bits, dtype)

    @classmethod
    def of(cls, numbers: Tensor, dtype: DTypeLike) -> Value:
        """Integers that do not fit wrap around."""
        dtype = np.dtype(dtype)
        if container(dtype).kind == "f":
            return cls(tosa.cast(numbers, working(dtype)), dtype)
        return cls.from_bits(tosa.cast(numbers, container(dtype)), dtype)

    @property
    def shape(self) -> Shape:
        return self.held.shape

    @property
    def elements(self) -> Tensor:
        """For an op that only moves or compares them. Float16 weights are widened by each op, and so stay compact."""
        return tosa.cast(self.held, np.float32) if self.held.dtype == np.float16 else self.held

    @property
    def numbers(self) -> Tensor:
        if not (lowest := _lowest(self.dtype)):
            return self.elements
        return self.bits if self.dtype == np.uint64 else tosa.cast(self.held, working(self.dtype)) - lowest

    @property
    def bits(self) -> Tensor:
        """As an input or an output of the module."""
        return self.held ^ _lowest(self.dtype) if _lowest(self.dtype) else tosa.cast(self.held, container(self.dtype))

    def holding(self, elements: Tensor) -> Value:
        return Value(elements, self.dtype)


Item: TypeAlias = Value | tuple[Value, ...] | None  # a tensor, a sequence, or an optional that is empty


def index(positions: Tensor) -> Value:
    return Value.of(positions, np.int64)


def values_in(items: Sequence[Item]) -> list[Value]:
    return [value for item in items for value in (item if isinstance(item, tuple) else [item]) if value]


def elements_in(items: Sequence[Item]) -> list[Tensor]:
    return [value.elements for value in values_in(items)]


def items_like(like: Sequence[Item], tensors: Iterable[Tensor]) -> list[Item]:
    """The same sequences and types, holding the first of `tensors`."""
    given = iter(tensors)

    def filled(item: Item) -> Any:
        return tuple(map(filled, item)) if isinstance(item, tuple) else item and item.holding(next(given))

    return list(map(filled, like))


def flag_of(item: Item) -> Tensor:
    if not isinstance(item, Value) or (item.held.size, item.dtype) != (1, bool):
        raise BuildError("its condition must be one bool")
    return item.held.reshape(())
