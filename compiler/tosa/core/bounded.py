"""Tensors whose shapes vary, as the builder sees them while a function is built. docs/lengths.md has the design.

The module holds only their `data`, which is static. `tosa.lengths` has the rule for each op.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core import notes
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.length_rules import RULES, Function
from tosakit.compiler.tosa.core.sizes import Size, Term, VaryingSize
from tosakit.compiler.tosa.core.types import Array, DType


class Extent(NamedTuple):
    """`size` positions at the start of `room`. The others hold anything, unless they are `zeroed`."""

    size: int
    room: int
    zeroed: bool = False


# The outermost first. A reshape leaves the unused positions where they are, so an axis may have gaps.
Axis: TypeAlias = tuple[Extent, ...]


class Bounded(Tensor):
    """A tensor that fills a part of `data`. Its shape has a `Size` in it."""

    counts = False  # whether it is an `arange`, whose values would differ in each piece of a batch that is split

    def __init__(self, data: Tensor, axes: Sequence[Axis]) -> None:
        self.data, self.axes = data, tuple(axes)
        self.shape = tuple(math.prod(extent.size for extent in axis) for axis in axes)
        self.dtype, self.constant, self._value = data.dtype, None, None

    @property
    def _quantization(self) -> notes.Quantization | None:
        return self.data._quantization

    def quantized_as(self, scale: float, zero_point: int = 0) -> Tensor:
        self.data.quantized_as(scale, zero_point)
        return self

    def numpy(self) -> Array:
        raise VaryingSize(*self.shape)

    @property
    def mlir(self) -> ir.Value:
        """Whatever has no rule ends here."""
        raise VaryingSize(*self.shape)


class SizeTensor(Tensor):
    """A few integers, of which some are sizes. Like a constant, it is folded until an op needs it."""

    def __init__(self, contents: Array, dtype: DType) -> None:
        self.contents, self.shape, self.dtype, self.constant, self._value = contents, contents.shape, dtype, None, None

    def numpy(self) -> Array:
        raise VaryingSize(*self.contents.flat)

    @property
    def mlir(self) -> ir.Value:
        return RULES["computed"](self).mlir


@dataclass
class Scope:
    """What the block that is being built has computed of the lengths. TOSA lets no inner block use it."""

    values: dict[Any, Tensor] = field(default_factory=dict)  # int32[1], for each term and each product of terms
    masks: dict[Any, Tensor] = field(default_factory=dict)
    found: dict[Any, Any] = field(default_factory=dict)  # so that one mask gives one length, however often it is used


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextmanager
def scope_with(values: dict[Term, Tensor]) -> Iterator[None]:
    token = _scope.set(Scope(dict(values)))
    try:
        yield
    finally:
        _scope.reset(token)


def current_scope() -> Scope:
    return _scope.get() or Scope()


def has_lengths() -> bool:
    return (scope := _scope.get()) is not None and bool(scope.values)


def holds_sizes(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_sizes, value))
    if isinstance(value, slice):
        return holds_sizes((value.start, value.stop))
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(holds_sizes, value.flat))
    return isinstance(value, Size | Bounded)


def follows_lengths(function: Function) -> Function:
    """For a function of the builder, whose rule in `tosa.lengths` takes over where an argument varies."""

    @wraps(function)
    def dispatch(*args: Any, **options: Any) -> Any:
        if has_lengths() and holds_sizes((*args, *options.values())):
            return RULES[function.__name__](*args, **options)
        return function(*args, **options)

    return cast(Function, dispatch)
