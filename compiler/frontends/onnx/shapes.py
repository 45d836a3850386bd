"""Operands that decide a shape: constants, sizes that follow a length, and integers that the model computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import MOST_COMPUTED, require
from tosakit.compiler.tosa import Op, Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import SizeTensor, current_scope
from tosakit.compiler.tosa.core.graph import made_by
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError


def is_known(x: Tensor) -> bool:
    return x.constant is not None or isinstance(x, SizeTensor)


def entries(x: Any) -> list[Any]:
    """Of an attribute, or of the input that later opsets have in its place. One that is computed is a tensor."""
    if not isinstance(x, Tensor) or is_known(x):
        given = lengths.contents(x) if isinstance(x, Tensor) else () if x is None else x
        limits.check_table(np.size(given))
        return list(np.ravel(np.array(given, object)).tolist())
    require(x.size <= 2 * limits.MAX_RANK, f"{x} is too long for a list of sizes")
    match x.producer:
        case Op("tosa.concat", parts) if x.rank == 1:
            return [entry for part in parts for entry in entries(part)]
        case Op("tosa.reshape", [source, _]):
            return entries(source)
    return [x] if x.size == 1 else [x.reshape(-1)[place] for place in range(x.size)]


def numbers(x: Any, what: str) -> list[Any]:
    found = entries(x)
    if any(isinstance(entry, Tensor) for entry in found):
        raise UnsupportedError(f"its {what} must be known at compile time; export the model with a constant there")
    return found


def number(x: Any, what: str) -> Any:
    (value,) = numbers(x, what)
    return value


def sizes_in(x: Any, what: str) -> list[Any]:
    """As `numbers`, but that a computed one becomes a size if the graph bounds it."""
    found = current_scope().found
    listed = entries(x)
    for entry in listed:
        if isinstance(entry, Tensor) and entry.dtype.kind == "i" and ("size", entry) not in found:
            least, most = value_range(entry)
            if least >= 0 and most <= MOST_COMPUTED:
                found["size", entry] = lengths.size_from(entry, most, least)
    return [number(found.get(("size", entry), entry) if isinstance(entry, Tensor) else entry, what) for entry in listed]


def shape_in(x: Tensor | Sequence[int]) -> list[int]:
    shape = sizes_in(x, "shape")
    require(all(sizes.high(size) >= 0 for size in shape), f"it cannot make a tensor of the shape {shape}")
    limits.check_shape(sizes.bounds(shape))
    return shape


def arange(count: int) -> Tensor:
    limits.check_table(sizes.high(count))
    return tosa.arange(count)


def likely_distance(start: Tensor, end: Tensor) -> float | None:
    """The most that `end - start` seems to be, as in `x[i : i + 1]`. Casts are ignored, so a call has to check it."""
    (first, before), (last, after) = _offset(start), _offset(end)
    if least := made_by(last, "tosa.minimum"):
        found = [distance for each in least.operands if (distance := likely_distance(start, each)) is not None]
        return min(found) + after if found else None
    return after - before if first == last else None


def _offset(x: Tensor) -> tuple[Tensor, float]:
    """As another tensor plus a number."""
    total = 0.0
    while op := made_by(x, "tosa.add", "tosa.cast", "tosa.reshape", "tosa.select", "tosa.floor"):
        operands = op.operands
        if op.name == "tosa.add":
            x, term = operands if operands[1].constant is not None else operands[::-1]
            if term.constant is None or term.size != 1:
                return op.result, total
            total += term.constant.item()
        elif op.name == "tosa.select" and not made_by(operands[2], "tosa.floor"):  # else it is a truncation
            break
        else:
            x = operands[2 if op.name == "tosa.select" else 0]
    return x, total
