"""What flows between ops during import, and how the file's own types map to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.model import UINT8_OFFSET, Quantization, TensorInfo
from tosakit.compiler.frontends.tflite.symbolic import Sum
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.bounded import Bounded, SizeTensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns.compact import Weights


class Operand(Tensor):
    """An op's input: a tensor for the builder that also knows what the file says of it."""

    def __init__(self, tensor: Tensor, info: TensorInfo) -> None:
        super().__init__(tensor.mlir if tensor.constant is None else tensor.constant)
        self.info = info

    @staticmethod
    def of(tensor: Tensor, info: TensorInfo) -> Operand:
        """The builder tells by their classes which tensors vary, so an operand has that class too."""
        if isinstance(tensor, Dequantized):
            return tensor
        if not isinstance(tensor, Bounded | SizeTensor):
            return Operand(tensor, info)
        operand = object.__new__(_BoundedOperand if isinstance(tensor, Bounded) else _SizeOperand)
        vars(operand).update(vars(tensor), info=info)
        return operand

    @property
    def quantization(self) -> Quantization | None:
        return self.info.quantization


class _BoundedOperand(Bounded, Operand):
    pass


class _SizeOperand(SizeTensor, Operand):
    pass


class Dequantized(Operand):
    """Compact weights as floats. Like a constant, they are written where they are used, and so inside a loop too."""

    def __init__(self, weights: Weights, info: TensorInfo) -> None:
        super().__init__(tosa.full(weights.shape, 0, info.dtype), info)
        vars(self).update(shape=weights.shape, dtype=info.dtype, constant=None)  # so that the builder folds nothing
        self.weights = weights

    def numpy(self) -> Array:
        return self.weights.expanded().astype(self.dtype)

    @property
    def mlir(self) -> ir.Value:
        return tosa.cast(self.weights.tensor(), self.dtype).mlir


def is_fixed(x: Tensor) -> bool:
    """Whether it can be used anywhere, without being passed there."""
    return x.constant is not None or isinstance(x, Dequantized | SizeTensor)


@dataclass(frozen=True)
class Complex:
    """TOSA has no complex type, so the two parts travel side by side."""

    real: Tensor
    imag: Tensor


@dataclass(frozen=True)
class Resource:
    """The handle of a resource variable. It exists only during import."""

    name: str


@dataclass(frozen=True)
class Ragged:
    """A slice whose size is known only at run time. It is cut only when an op needs it, as a join may make it whole."""

    source: Tensor
    begin: Tensor
    starts: tuple[Sum, ...]
    sizes: tuple[Sum, ...]
    cut: Callable[[], Tensor]

    @cached_property
    def tensor(self) -> Tensor:
        return self.cut()


def settled(value: Value) -> Value:
    return value.tensor if isinstance(value, Ragged) else value


Value: TypeAlias = Tensor | Complex | Resource | Ragged


def constant(array: Array) -> Value:
    if array.dtype.kind == "c":
        return Complex(tosa.const(array.real), tosa.const(array.imag))
    return flip_unsigned(tosa.const(array)) if array.dtype == np.uint8 else tosa.const(array)


def flip_unsigned(x: Tensor) -> Tensor:
    """Between the bits of a uint8 and the int8 that stands for it in the graph, in either direction."""
    return x ^ -UINT8_OFFSET
