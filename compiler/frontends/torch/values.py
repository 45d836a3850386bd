"""What a node of the graph stands for during import, and torch's dtypes in TOSA.

A value that no input affects is a real torch tensor or a Python number. Any other is `Traced`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tosakit.compiler import tosa
from tosakit.compiler.errors import UnsupportedError
from tosakit.compiler.signature import TensorSpec
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.types import DType

_NAMES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float16", "float32", "float64")
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
# TOSA has no unsigned arithmetic, and torch computes float16 in float32 and rounds once for each op.
_WORKING_DTYPES = {"uint8": np.int32, "uint16": np.int32, "uint32": np.int64, "float16": np.float32}


@dataclass(frozen=True)
class Traced:
    """A tensor that is computed at run time. `fake` has torch's view of its shape, dtype and strides."""

    tensor: Tensor
    fake: torch.Tensor


class Unknown:
    """The result of an unsupported op whose shape is not known either, and of every op that uses it."""


def numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of {dtype} are not supported; use bool, an integer type or float16, 32 or 64")
    return _DTYPES[dtype]


def working_dtype(dtype: torch.dtype) -> DType:
    """What lowerings compute in."""
    stored = numpy_dtype(dtype)
    return np.dtype(_WORKING_DTYPES.get(stored.name, stored))


def torch_view(value: Any) -> Any:
    return value.fake if isinstance(value, Traced) else value


def spec_of(name: str, value: Traced | torch.Tensor) -> TensorSpec:
    tensor = torch_view(value)
    try:
        if not tensor.numel():
            raise UnsupportedError(f"its shape is {list(tensor.shape)}, and TOSA has no empty tensors")
        return TensorSpec(name, tensor.shape, numpy_dtype(tensor.dtype))
    except UnsupportedError as error:
        raise UnsupportedError(f"the model cannot take or return {name!r}: {error}") from None


def stored(value: Traced | torch.Tensor) -> Tensor:
    """As it travels between ops: unsigned integers as the same bits. A constant shares torch's memory."""
    if isinstance(value, Traced):
        return value.tensor
    numpy_dtype(value.dtype)
    return tosa.const(value.detach().resolve_neg().numpy())


def widened(value: Traced | torch.Tensor) -> Tensor:
    """In its working dtype."""
    dtype = torch_view(value).dtype
    wide, original = tosa.cast(stored(value), working_dtype(dtype)), numpy_dtype(dtype)
    return wide & np.iinfo(original).max if original.kind == "u" else wide
