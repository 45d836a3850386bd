"""Reading small integer tensors as sums, to learn sizes that are fixed although positions are not.

In a loop, `x[i : i + 2]` starts somewhere new on every turn, but `(i + 2) - i` is always 2.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from tosakit.compiler.tosa import Op, Tensor, lengths
from tosakit.compiler.tosa.core.bounded import SizeTensor
from tosakit.compiler.tosa.core.evaluate import EVALUATORS
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime.base.errors import FileError

_MAX_DEPTH = 16
_MAX_SIZE = 64


@dataclass(frozen=True)
class Sum:
    """A number plus multiples of unknowns. An unknown is an element of a tensor."""

    offset: int
    terms: dict[tuple[Tensor, int], int] = field(default_factory=dict)

    @property
    def known(self) -> int | None:
        return None if self.terms else self.offset

    def __add__(self, other: Sum) -> Sum:
        terms = {key: self.terms.get(key, 0) + other.terms.get(key, 0) for key in self.terms | other.terms}
        return Sum(self.offset + other.offset, {key: count for key, count in terms.items() if count})

    def __sub__(self, other: Sum) -> Sum:
        return self + other.times(-1)

    def times(self, factor: int) -> Sum:
        return Sum(self.offset * factor, {key: count * factor for key, count in self.terms.items() if factor})


def sums(tensor: Tensor) -> list[Sum]:
    """Each element of a tensor of positions or sizes."""

    @cache
    def read(x: Tensor, depth: int) -> Array:
        if x.constant is not None or isinstance(x, SizeTensor):
            return np.array([Sum(value) for value in lengths.contents(x).reshape(-1).tolist()]).reshape(x.shape)
        op = x.producer
        if op is not None and depth < _MAX_DEPTH and all(_is_small(operand) for operand in op.operands):
            derived = _derive(op, lambda operand: read(operand, depth + 1))
            if derived is not None:
                return np.asarray(derived, object).reshape(x.shape)
        return np.array([Sum(0, {(x, position): 1}) for position in range(x.size)]).reshape(x.shape)

    if not _is_small(tensor):
        raise FileError(f"{tensor} cannot hold positions")
    return list(read(tensor, 0).reshape(-1))


def _is_small(x: Tensor) -> bool:
    return x.dtype.kind == "i" and x.size <= _MAX_SIZE


def _derive(op: Op, read: Callable[[Tensor], Array]) -> Any:
    match op:
        case Op("tosa.add" | "tosa.sub" | "tosa.concat", operands):
            return EVALUATORS[op.name.removeprefix("tosa.")](*map(read, operands), **op.attrs)
        case Op("tosa.reshape" | "tosa.slice", [x, *shapes]):
            return EVALUATORS[op.name.removeprefix("tosa.")](read(x), *(shape.numpy() for shape in shapes))
        case Op("tosa.cast", [x]) if op.result.dtype.itemsize >= 4:
            return read(x)
        case Op("tosa.pad", [x, amounts, value]) if value.constant is not None:
            return np.pad(read(x), amounts.numpy().reshape(-1, 2), constant_values=read(value).item())
        case Op("tosa.mul", [a, b, shift]) if not shift.numpy().any():
            x, factor = (a, b) if a.constant is None else (b, a)
            if factor.constant is not None:
                return np.frompyfunc(Sum.times, 2, 1)(read(x), factor.constant)
    return None
