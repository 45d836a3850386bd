"""The table of lowerings, and what each is told about its op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.values import part_dtype, working_dtype
from tosakit.compiler.tosa import Tensor, TensorLike
from tosakit.compiler.tosa.core.sizes import varies
from tosakit.compiler.tosa.core.types import DType, Shape

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

_LOWERINGS: dict[tuple[str, bool], Callable[..., Any]] = {}  # by name, and by whether the op is complex
_VARYING: dict[str, Callable[..., Any]] = {}
_KEEP_COMPACT: set[str] = set()


@dataclass(frozen=True)
class Call:
    """One use of an ATen op, as torch sees it. The tensors have shapes and dtypes, but may have no values."""

    operands: Sequence[Any]
    results: Sequence[Any]
    sources: Sequence[Any]  # the operands before they were widened
    shapes: Sequence[Shape]  # of the results, where no size in them is made by the op itself
    is_rounded_next: bool = False  # so an error in the last bit would become a whole step
    bound: int | None = None  # that the model states for a size which the op makes

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> DType:
        """The working dtype of the first result, or of its parts if it is complex."""
        return working_dtype(part_dtype(self.results[0].dtype))

    def promote(self, value: TensorLike) -> Tensor:
        """In the result's dtype."""
        return convert(value, self.dtype)


def convert(value: TensorLike, dtype: DType) -> Tensor:
    """As `Tensor.to` converts."""
    if isinstance(value, Tensor):
        return value.astype(dtype)
    if varies(value):
        return tosa.const(value, dtype)
    with np.errstate(all="ignore"):
        return tosa.const(np.asarray(value).astype(dtype))


def lowers(*names: str, keeps_compact: bool = False) -> Callable[[Lowering], Lowering]:
    """Register a function for ATen ops, named as `add` for every overload or as `max.dim` for one.

    It gets the `Call`, then the op's arguments with their defaults filled in. It returns a tensor or a
    list of them, which are reshaped and cast to what torch expects. It may return NotImplemented to have
    torch's decomposition used instead, or raise UnsupportedError with the reason.

    An op on constants is evaluated instead, unless it `keeps_compact` the weights that it expands.
    """
    _KEEP_COMPACT.update(map(_qualified, names if keeps_compact else ()))
    return partial(_register, names, False)


def lowers_complex(*names: str) -> Callable[[Lowering], Lowering]:
    """As `lowers`, for where an operand or the result is complex. Those come and go as `Complex`."""
    return partial(_register, names, True)


def lowers_varying(*names: str) -> Callable[[Lowering], Lowering]:
    """As `lowers`, for every overload, and tried first where a size varies."""

    def register(function: Lowering) -> Lowering:
        _VARYING.update(dict.fromkeys(map(_qualified, names), function))
        return function

    return register


def varying_lowering_for(op: torch._ops.OpOverload) -> Callable[..., Any] | None:
    return _VARYING.get(op._schema.name)


def _register(names: Sequence[str], is_complex: bool, function: Lowering) -> Lowering:
    _LOWERINGS.update({(_qualified(name), is_complex): function for name in names})
    return function


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def keeps_compact(op: torch._ops.OpOverload) -> bool:
    return op._schema.name in _KEEP_COMPACT


def lowering_for(op: torch._ops.OpOverload, is_complex: bool = False) -> Callable[..., Any] | None:
    name, overload = op._schema.name, op._schema.overload_name or "default"
    return _LOWERINGS.get((f"{name}.{overload}", is_complex)) or _LOWERINGS.get((name, is_complex))
