"""Cancelling transposes across a whole network.

Most ops work in any order of axes. Those that are connected form a region, which ends at the ops
that do not: convolutions, pools, matmuls, the function's inputs and outputs. Each region takes the
order in which the fewest elements have to be moved at its border.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tosakit.compiler.tosa.core.traits import AXIS_OPS, ELEMENTWISE, REDUCTIONS, VIEWS
from tosakit.passes import Module, Op, Tensor, decline, module_pass, rewrite, tosa
from tosakit.passes.duplicates import merge_equal
from tosakit.passes.matching import (
    blocks_of,
    is_constant,
    is_per_channel,
    long_axes,
    made_by,
    only_adds_or_drops_axes,
    reshaped,
    split_operands,
)

Axes = tuple[int, ...]
_ORDER_FREE = frozenset((*ELEMENTWISE, *REDUCTIONS, *AXIS_OPS))


@module_pass
def cancel_transposes(module: Module) -> None:
    """Cancel transposes, such as those between NCHW and NHWC, across branches and whole networks.

        transpose(relu(transpose(x) + transpose(y)))  ->  relu(x + y)

    It never adds to the data that is moved. A transpose that moves none becomes a reshape.
    """
    for block in blocks_of(module):
        ops = block.ops
        if not any(op.name == "tosa.transpose" for op in ops):
            continue
        for region in _regions(ops):
            if perms := _better_order(region):
                for op in region:
                    rewrite(op, partial(_in_order, perms=perms))
        for op in block.ops:
            if op.name == "tosa.transpose" and op.result.users:
                rewrite(op, _merge_transposes)
        merge_equal(op for op in block.ops if op.name == "tosa.transpose")


@dataclass(frozen=True)
class _View:
    """Another arrangement of a tensor's elements. `order` has that tensor's long axes as they lie in `tensor`."""

    tensor: Tensor
    order: Axes

    def through(self, op: Op, *, backwards: bool = False) -> _View:
        other = op.operands[0] if backwards else op.result
        if op.name == "tosa.reshape":
            return _View(other, self.order)
        perms = np.argsort(op.attrs["perms"]).tolist() if backwards else op.attrs["perms"]
        meaning = dict(zip(long_axes(self.tensor.shape), self.order, strict=True))
        return _View(other, tuple(meaning[axis] for axis in perms if axis in meaning))


def _is_view(op: Op) -> bool:
    return op.name == "tosa.transpose" or (op.name == "tosa.reshape" and only_adds_or_drops_axes(op))


def _source(x: Tensor) -> _View:
    """Where the elements of `x` were computed."""
    view = _View(x, tuple(long_axes(x.shape)))
    while (op := made_by(view.tensor, *VIEWS)) and _is_view(op):
        view = view.through(op, backwards=True)
    return view


def _readers(x: Tensor, region: set[Op]) -> Iterator[_View]:
    """The arrangements of `x` that ops outside the region read."""
    pending = [_View(x, tuple(long_axes(x.shape)))]
    while pending:
        view = pending.pop()
        for user in view.tensor.users:
            if _is_view(user):
                pending.append(view.through(user))
            elif user not in region:
                yield view


def _data(op: Op) -> list[Tensor]:
    if op.name in ELEMENTWISE:
        return split_operands(op)[0]
    return op.operands if op.name == "tosa.concat" else op.operands[:1]


def _tensors(op: Op) -> list[Tensor]:
    return [op.result, *(x for x in _data(op) if not is_constant(x))]


def _regions(ops: Sequence[Op]) -> list[list[Op]]:
    """The ops that work in any order of axes, grouped by the tensors that they share."""
    members = [op for op in ops if op.name in _ORDER_FREE and not is_per_channel(op)]
    parent: dict[Tensor, Tensor] = {}

    def leader(x: Tensor) -> Tensor:
        while (above := parent.setdefault(x, x)) != x:
            parent[x] = parent[above]
            x = above
        return x

    for op in members:
        result, *operands = _tensors(op)
        for x in operands:
            parent[leader(result)] = leader(x)
    regions = defaultdict(list)
    for op in members:
        regions[leader(op.result)].append(op)
    return list(regions.values())


def _better_order(region: Sequence[Op]) -> Axes | None:
    """The permutation of the region's axes that moves the least data, unless that is the present order."""
    members = set(region)
    inside = {op.result for op in region}
    border = []
    for x in dict.fromkeys(x for op in region for x in _tensors(op)):
        source, readers = None if x in inside else _source(x), list(_readers(x, members))
        if source or readers:
            border.append((x, source, readers))

    def moved(perms: Axes) -> int:
        total = 0
        for x, source, readers in border:
            order = tuple(axis for axis in perms if x.shape[axis] > 1)
            wanted = {order, *(reader.order for reader in readers)}
            total += x.size * len(wanted - {source.order if source else order})
        return total

    present = tuple(range(region[0].result.rank))
    others = [_perms(x, v.order, v.tensor.shape) for x, source, readers in border for v in (source, *readers) if v]
    best = min(dict.fromkeys([present, *others]), key=moved)
    return None if best == present else best


def _perms(x: Tensor, order: Axes, shape: Axes) -> Axes:
    """A transpose of `x` that puts its long axes in `order`, and gives `shape` if that is of the same rank."""
    shape = shape if len(shape) == x.rank else x.shape
    long, short = iter(order), (axis for axis, size in enumerate(x.shape) if size == 1)
    return tuple(next(long if size > 1 else short) for size in shape)


def _transposed(x: Tensor, perms: Axes) -> Tensor:
    """`x.transpose(perms)` straight from its source, as at most one transpose and one reshape."""
    source, shape = _source(x), tuple(x.shape[axis] for axis in perms)
    position = dict(zip(source.order, long_axes(source.tensor.shape), strict=True))
    order = tuple(position[axis] for axis in perms if axis in position)
    if list(order) == sorted(order):
        return source.tensor if source.tensor.shape == shape else reshaped(source.tensor, shape)
    return source.tensor.transpose(_perms(source.tensor, order, shape)).reshape(shape)


def _in_order(op: Op, perms: Axes) -> Tensor:
    """The op on transposed operands, transposed back. The next op of the region cancels that."""
    data = _data(op)
    parameters, attrs = op.operands[len(data) :], op.attrs
    if op.name in ("tosa.pad", "tosa.slice", "tosa.tile"):
        count = 2 if op.name == "tosa.slice" else 1
        for i, shape in enumerate(parameters[:count]):
            parameters[i] = tosa.const(shape.numpy().reshape(len(perms), -1)[list(perms)].ravel())
    changed = {"axis": perms.index(attrs["axis"])} if "axis" in attrs else {}
    operands = [*(_transposed(x, perms) for x in data), *parameters]
    y = tosa.rebuild(op, operands, **changed)
    return y.transpose(np.argsort(perms).tolist())


def _merge_transposes(op: Op) -> Tensor:
    x, y = op.operands[0], op.result
    if is_constant(x):
        return decline("it transposes a constant, which is for fold-constants")
    if _source(x).order == tuple(long_axes(x.shape)) and _source(y).order != tuple(long_axes(y.shape)):
        return decline("no other order of the ops around it moves less data")
    return _transposed(y, tuple(range(y.rank)))
