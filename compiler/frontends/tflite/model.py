"""A .tflite file's contents, checked and in plain Python. Every index in here is in range."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tosakit.compiler.tosa.core.types import Array, DType, Shape, signless
from tosakit.runtime.abi.metadata import Metadata
from tosakit.runtime.base.errors import FileError, UnsupportedError

# Inside the graph a uint8 is the int8 that is this much smaller, so that it keeps its order.
UINT8_OFFSET = 128

# The NumPy dtype that holds each type that NumPy lacks.
_CARRIERS = {"int2": "int8", "int4": "int8", "uint4": "int8", "bfloat16": "float32"}
_OPAQUE = ("string", "resource", "variant", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = scale * (stored - zero_point)`: once, along `axis`, or in `blocks`.

    In blocks, both are floats of the tensor's rank, and each of their sizes divides the tensor's.
    """

    scales: Array
    zero_points: Array
    axis: int = 0
    blocks: Literal["", "along rows", "shaped"] = ""

    @property
    def per_channel(self) -> bool:
        return self.scales.size > 1 or bool(self.blocks)

    def parts(self, rank: int) -> tuple[Array, Array]:
        """The scales and the zero points, in the tensor's rank."""
        if (self.scales.ndim != rank) if self.blocks else (self.per_channel and self.axis >= rank):
            raise FileError(f"a tensor's scales do not fit its {rank} axes")
        if self.blocks:
            return self.scales, self.zero_points
        shape = [-1 if axis == self.axis and self.per_channel else 1 for axis in range(rank)]
        return self.scales.reshape(shape), self.zero_points.reshape(shape)

    @property
    def scale(self) -> float:
        if self.per_channel:
            raise UnsupportedError("a tensor has a scale for each channel, where only one scale is supported")
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        if self.blocks or (self.zero_points != self.zero_points[0]).any():
            raise UnsupportedError("a tensor has a zero point for each channel, where only one is supported")
        return int(self.zero_points[0])

    def same_as(self, other: Quantization | None) -> bool:
        return (
            other is not None
            and np.array_equal(self.scales, other.scales)
            and np.array_equal(self.zero_points, other.zero_points)
        )


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """What the file says of a tensor. The shape of a computed one may be stale, so lowerings infer their own."""

    name: str
    type: str
    shape: Shape
    shape_signature: Shape = ()
    quantization: Quantization | None = None
    is_variable: bool = False
    decode: Callable[[], Array] | None = field(default=None, repr=False)

    @property
    def source_dtype(self) -> DType:
        return numpy_dtype(self.type)

    @property
    def dtype(self) -> DType:
        """The type of its elements inside the graph; of each part, for a complex tensor."""
        dtype = self.source_dtype
        return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else signless(dtype)

    @property
    def in_blocks(self) -> bool:
        return self.quantization is not None and bool(self.quantization.blocks)

    @property
    def zero_point(self) -> int:
        """The element that stands for zero inside the graph."""
        if self.quantization is not None:
            return self.quantization.zero_point
        return self.raw_zero

    @property
    def raw_zero(self) -> int:
        """The element inside the graph for bytes that are zero in LiteRT."""
        return -UINT8_OFFSET if self.type == "uint8" else 0

    @cached_property
    def data(self) -> Array | None:
        """A constant's elements: dense, unpacked, and in the source dtype."""
        return None if self.decode is None else self.decode()


def numpy_dtype(type_name: str) -> DType:
    if type_name in _OPAQUE:
        raise UnsupportedError(f"tensors of type {type_name} are not supported")
    return np.dtype(_CARRIERS.get(type_name, type_name))


@dataclass(frozen=True, eq=False)
class Operator:
    """`name` is a builtin's or a custom op's. An absent optional input is -1."""

    name: str
    is_custom: bool
    version: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Any
    custom_options: bytes
    callees: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    tensors: list[TensorInfo]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: list[Operator]

    def layer_name(self, operator: Operator) -> str:
        """Converters name an op's first output after its layer."""
        named = operator.outputs or [index for index in operator.inputs if index >= 0]
        return self.tensors[named[0]].name if named else operator.name


@dataclass(frozen=True)
class SignatureDef:
    """An entry point. `inputs` and `outputs` give its names for tensors of the subgraph."""

    key: str
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class Model:
    subgraphs: list[Subgraph]
    signatures: list[SignatureDef]
    metadata: dict[int, Metadata]  # of the first subgraph's inputs and outputs, by tensor
