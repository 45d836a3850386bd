"""Reading at positions that tensors give. One that is out of range fails the call, as in torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import indexing
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import checks, extensions
from tosakit.runtime.base.errors import UnsupportedError


@dataclass(frozen=True)
class Selection:
    """Advanced indexing, as a choice of rows from the tensor with its indexed axes moved to the front."""

    order: list[int]  # the indexed axes, then the others
    count: int  # how many axes are indexed
    rows: Tensor  # flat positions in those axes
    place: int  # where the axes of `rows` go in the result

    @classmethod
    def of(cls, x: Tensor, indices: Sequence[Tensor | None]) -> Selection:
        by_axis = dict(enumerate(part for index in indices for part in _per_axis(index)))
        chosen = {axis: index for axis, index in by_axis.items() if index is not None}
        rows = None
        for axis, index in chosen.items():
            size = x.shape[axis]
            position = tosa.cast(tosa.clamp(checks.within(index, -size, size - 1), -size, size - 1), np.int32)
            position = tosa.select(position < 0, position + size, position)
            rows = position if rows is None else rows * size + position
        assert rows is not None
        axes = list(chosen)
        adjacent = axes[-1] - axes[0] == len(axes) - 1
        return cls(axes + [axis for axis in range(x.rank) if axis not in chosen], len(axes), rows, axes[0] * adjacent)

    def table(self, x: Tensor) -> Tensor:
        moved = x.transpose(self.order)
        return moved.reshape(-1, *moved.shape[self.count :])

    def result_order(self, rank: int) -> list[int]:
        """From the axes of `rows` followed by the others, to torch's order."""
        others = list(range(self.rows.rank, rank))
        return [*others[: self.place], *range(self.rows.rank), *others[self.place :]]


def _per_axis(index: Tensor | None) -> list[Tensor | None]:
    """A mask stands for one index on each of its axes."""
    if index is None or index.dtype.kind != "b":
        return [index]
    if index.constant is None or not index.rank:
        raise UnsupportedError("its mask depends on an input, so its shape does too; use torch.where")
    return [tosa.const(positions) for positions in np.nonzero(index.constant)]


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = Selection.of(x, indices)
    picked = tosa.take(selection.table(x), selection.rows)
    return picked.transpose(selection.result_order(picked.rank))


@lowers("take")
def take(call: Call, x: Tensor, positions: Tensor) -> Tensor:
    return index(call, x.reshape(-1), [positions])


@lowers("embedding")
def embedding(call: Call, table: Tensor, positions: Tensor, *gradient_options: Any) -> Tensor:
    return tosa.take(table, checks.positions(positions, table.shape[0]))


@lowers("index_select")
def index_select(call: Call, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    x = x if x.rank else x[None]
    return indexing.take(x, checks.positions(positions.reshape(-1), x.shape[axis]), axis)


@lowers("gather")
def gather(call: Call, x: Tensor, axis: int, positions: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, positions = (y if y.rank else y[None] for y in (x, positions))
    return indexing.take_along(x, checks.positions(positions, x.shape[axis]), axis)


@lowers("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = tosa.broadcast_to(mask, call.shape)
    ranks = extensions.cumsum(tosa.cast(mask, np.int32).reshape(-1), 0) - 1
    if source.size < mask.size:
        checks.expect(ranks[-1:] < source.size, f"the mask picks more than the {source.size} elements of the source")
    return tosa.select(mask, tosa.take(source.reshape(-1), ranks).reshape(call.shape), x)
