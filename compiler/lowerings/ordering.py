"""Sorting, and totals that run along an axis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core.sizes import varies
from tosakit.compiler.tosa.ops import extensions


def _falling(x: Tensor) -> Tensor:
    """Integers that fall where `x` rises. No float is below -inf, which a NaN has to be."""
    if x.dtype.kind != "f":
        return ~x
    bits = extensions.bitcast(x, f"i{x.dtype.itemsize}")
    limits = np.iinfo(bits.dtype)
    return tosa.select(tosa.equal(x, x), tosa.select(bits < 0, bits & limits.max, -bits), limits.min)


def top_k(x: Tensor, count: int, axis: int, largest: bool) -> list[Tensor]:
    """Equal elements keep their order, and NaN is the largest."""
    rows = tosa.move_axis(x, axis, -1)
    if largest:
        values, positions = extensions.top_k(rows, count)
    else:
        _, positions = extensions.top_k(_falling(rows), count)
        picked = tosa.gather(rows.reshape(-1, rows.shape[-1], 1), positions.reshape(-1, count))
        values = picked.reshape(positions.shape)
    return [tosa.move_axis(result, -1, axis) for result in (values, positions)]


def reversed_order(x: Tensor) -> Tensor:
    return -x if x.dtype.kind == "f" else ~x


def running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """Every prefix's total, in a logarithmic number of steps."""
    if varies(*x.shape):
        return lengths.causally(lambda data: running(combine, data, axis), x, axis)
    reach = 1
    while x.rank and reach < (size := x.shape[axis]):
        done, rest = tosa.split(x, [reach, size - reach], axis)
        x, reach = tosa.concat([done, combine(tosa.narrow(x, axis, 0, size - reach), rest)], axis), reach * 2
    return x
