"""What a node of the graph stands for during import, and torch's dtypes in TOSA.

A value that no input affects is a real torch tensor or a Python number. Any other is `Traced`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from tosakit.compiler import tosa
from tosakit.compiler.lowerings.fourier import Complex
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.sizes import bounds
from tosakit.compiler.tosa.core.types import DType, Shape
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import UnsupportedError

_NAMES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float16", "float32", "float64")
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
# TOSA has no unsigned arithmetic, and torch computes float16 in float32 and rounds once for each op.
_WORKING_DTYPES = {"uint8": np.int32, "uint16": np.int32, "uint32": np.int64, "float16": np.float32}


@dataclass(frozen=True)
class Traced:
    """A tensor that is computed at run time. `fake` has torch's view of its shape, dtype and strides.

    TOSA has no complex numbers. For those `tensor` is the real part, and `imag` the other unless it is zero.
    """

    tensor: Tensor
    fake: torch.Tensor
    imag: Tensor | None = None


class Compact(Traced):
    """Weights that are small in the model, and that the module widens or scales. No input affects them."""

    def evaluated(self) -> torch.Tensor:
        return torch.from_numpy(np.array(compact.value_of(self.tensor)))


class Unknown:
    """The result of an unsupported op whose shape is not known either, and of every op that uses it."""


class Evaluator(Protocol):
    """The interpreter, for the ops that are made of others."""

    def traced(self, tensor: Tensor, like: torch.Tensor) -> Traced: ...

    def apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def run(self, graph: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]: ...


def numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype.is_complex:
        raise UnsupportedError("TOSA has no complex tensors; use torch.view_as_real and torch.view_as_complex here")
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of {dtype} are not supported; use bool, an integer type or float16, 32 or 64")
    return _DTYPES[dtype]


def working_dtype(dtype: torch.dtype) -> DType:
    """What lowerings compute in."""
    stored = numpy_dtype(dtype)
    return np.dtype(_WORKING_DTYPES.get(stored.name, stored))


def part_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def is_complex(value: Any) -> bool:
    view = torch_view(value)
    return isinstance(view, complex) or (isinstance(view, torch.Tensor) and view.is_complex())


def torch_view(value: Any) -> Any:
    return value.fake if isinstance(value, Traced) else value


def shape_of(value: Traced | torch.Tensor) -> Shape:
    return value.tensor.shape if isinstance(value, Traced) else tuple(value.shape)


def spec_of(name: str, value: Traced | torch.Tensor) -> TensorSpec:
    tensor = torch_view(value)
    try:
        if 0 in (shape := shape_of(value)):
            raise UnsupportedError(f"its shape is {list(shape)}, and TOSA has no empty tensors")
        return TensorSpec(name, bounds(shape), numpy_dtype(tensor.dtype))
    except UnsupportedError as error:
        raise UnsupportedError(f"the model cannot take or return {name!r}: {error}") from None


def stored(value: Traced | torch.Tensor) -> Tensor:
    """As it travels between ops: unsigned integers as the same bits. A constant shares torch's memory."""
    numpy_dtype(torch_view(value).dtype)
    return value.tensor if isinstance(value, Traced) else tosa.const(value.detach().resolve_neg().numpy())


def as_complex(value: Traced | torch.Tensor) -> Complex:
    if isinstance(value, Traced):
        return Complex(value.tensor, value.imag)
    return Complex(stored(value.real), stored(value.imag) if value.is_complex() else None)


def widened(value: Traced | torch.Tensor) -> Any:
    """In its working dtype, as a `Tensor` or a `Complex`."""
    if is_complex(value):
        return as_complex(value)
    dtype = torch_view(value).dtype
    if (
        dtype == torch.float16
        and isinstance(value, torch.Tensor)
        and value.ndim == 2
        and value.stride(1) > value.stride(0)
    ):
        return widened(value.T).transpose(1, 0)  # as it is stored, so that a tied weight stays one constant
    wide, original = tosa.cast(stored(value), working_dtype(dtype)), numpy_dtype(dtype)
    return wide & np.iinfo(original).max if original.kind == "u" else wide
