"""Ops that make a size from the data. Its bound is the size of their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.bounded import current_scope
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.lengths.axes import compacted, data_of, filled
from tosakit.compiler.tosa.lengths.values import trusted_size
from tosakit.compiler.tosa.ops import extensions


class Unique(NamedTuple):
    """The distinct `values`, where each is `first` found, its `counts`, and for each element which of them it is."""

    values: Tensor
    first: Tensor
    inverse: Tensor
    counts: Tensor


def chosen(mask: Tensor) -> Tensor:
    """The flat positions at which `mask` is true."""
    if mask.constant is not None:
        return tosa.const(np.flatnonzero(mask.constant), np.int32)
    if mask not in (found := current_scope().found):
        flags = data_of(filled(compacted(mask.reshape(-1), [0]), 0, False))
        every, totals = tosa.arange(flags.size), extensions.cumsum(tosa.cast(flags, np.int32), 0)
        # The others follow in order, so that no position repeats, which TOSA's scatter forbids.
        targets = tosa.select(flags, totals - 1, totals[-1:] + every - totals)
        positions = tosa.scatter(tosa.full((1, flags.size, 1), 0, np.int32), targets[None], every[None, :, None])
        count = trusted_size(totals[-1:], flags.size)
        found[mask] = positions.reshape(-1)[:count]
    result: Tensor = found[mask]
    return result


def unravel(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """Flat positions as one for each axis."""
    columns = []
    for size in shape[:0:-1]:
        outer = tosa.intdiv(flat, size)
        columns.append(flat - outer * size)
        flat = outer
    return [flat, *columns[::-1]]


def nonzero(mask: Tensor) -> Tensor:
    """`int32[count, rank]`: the position of each element that is true or is not zero, in order."""
    flat = chosen(tosa.cast(mask, np.bool_))
    return tosa.stack(unravel(flat, mask.shape), 1) if mask.rank else tosa.full((flat.size, 0), 0, np.int32)


def compress(x: Tensor, mask: Tensor, axis: int = 0) -> Tensor:
    """The parts of `x` where `mask` is true. It covers the axes from `axis` on, which become one."""
    axis = normalize_axis(axis, x.rank) if x.rank else 0
    return tosa.take(x.reshape(*x.shape[:axis], -1, *x.shape[axis + mask.rank :]), chosen(mask), axis)


def unique(x: Tensor, order: Tensor | None = None) -> Unique:
    """Of a vector. `order` is a stable sort's positions; without it only neighbours that are equal become one."""
    ordered = x if order is None else tosa.take(x, order)
    every = tosa.arange(x.size)
    is_new = tosa.equal(every, 0) | ~tosa.equal(ordered, tosa.take(ordered, every - 1))
    starts, groups = chosen(is_new), extensions.cumsum(tosa.cast(is_new, np.int32), 0) - 1
    following = tosa.arange(starts.size) + 1
    counts = tosa.select(following < starts.size, tosa.take(starts, following), x.size) - starts
    if order is None:
        return Unique(tosa.take(x, starts), starts, groups, counts)
    inverse = extensions.scatter_reduce(tosa.full((x.size, 1), 0, np.int32), order, groups[:, None], "replace")
    return Unique(tosa.take(ordered, starts), tosa.take(order, starts), inverse.reshape(-1), counts)
