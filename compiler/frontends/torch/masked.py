"""`x[mask]`, whose length depends on the mask.

The rows are picked as late as can be. A use that ends in a fixed shape never picks them: `x[x < 0] *= 0.1` is a select.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.values import Evaluator, Traced, shape_of, torch_view
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core.bounded import Bounded, current_scope
from tosakit.compiler.tosa.core.sizes import assume_equal
from tosakit.runtime.base.errors import UnsupportedError

aten = torch.ops.aten

_MAY_FAIL = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}  # on integers, at a position that is not picked
_ELEMENTWISE = {aten._to_copy, aten.alias, aten.detach, aten.clone, aten.floor_divide}


@dataclass(frozen=True)
class Masked:
    """`rows` is the whole tensor, with the mask's axes made one. `before` counts the axes ahead of those."""

    rows: Traced | torch.Tensor
    mask: Traced
    before: int

    def picked(self, interpreter: Evaluator) -> Any:
        positions = _positions(interpreter, self.mask)
        return interpreter.apply(aten.index_select.default, [self.rows, self.before, positions], {})


def picked(interpreter: Evaluator, values: Any) -> Any:
    return pytree.tree_map_only(Masked, lambda x: x.picked(interpreter), values)


def _positions(interpreter: Evaluator, mask: Traced) -> Traced:
    """Flat. Masks that are computed alike give the same ones, and so the same length."""
    seen = current_scope().found.setdefault(_positions, [])
    if (first := next((other for other in seen if _same(other, mask.tensor)), None)) is None:
        seen.append(first := mask.tensor)
    return interpreter.traced(tosa.cast(lengths.chosen(first), np.int64), torch.empty(0, dtype=torch.int64))


def is_involved(op: Any, args: Sequence[Any], leaves: Sequence[Any]) -> bool:
    if any(isinstance(leaf, Masked) for leaf in leaves):
        return True
    if op is aten.index_put.default and _lone_mask(args[1]):  # the same value for each position is a select
        trailing = torch_view(args[0]).ndim - len(args[1]) + 1 - args[1][-1].fake.ndim
        return math.prod(shape_of(args[2])[: max(torch_view(args[2]).ndim - trailing, 0)]) != 1
    return op in (aten.index.Tensor, aten.index_put.default) and any(map(_is_mask, args[1]))


def apply(interpreter: Evaluator, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def run(op: Any, *args: Any) -> Any:
        return interpreter.apply(op, args, {})

    leaves = pytree.tree_leaves((args, kwargs))
    lazy = [leaf for leaf in leaves if isinstance(leaf, Masked)]
    if not lazy and op is aten.index.Tensor and _lone_mask(args[1]):
        (mask,), before, shape = _lone_mask(args[1]), len(args[1]) - 1, shape_of(args[0])
        covered = shape[before : before + mask.fake.ndim]
        if len(covered) != mask.fake.ndim or not all(map(assume_equal, covered, mask.tensor.shape)):
            raise UnsupportedError(f"its mask is {list(mask.tensor.shape)}, which does not fit {list(shape)}")
        return Masked(run(aten.flatten.using_ints, args[0], before, before + mask.fake.ndim - 1), mask, before)
    if not lazy:
        return run(op, args[0], [each for index in args[1] for each in _per_axis(interpreter, index)], *args[2:])
    first, packet = lazy[0], getattr(op, "overloadpacket", None)
    shape = shape_of(first.rows)
    trailing = len(shape) - first.before - 1
    if packet is aten.index_put and len(lazy) == 1 and first is args[2] and len(args[1]) == first.before + 1:
        x, masks, accumulate = args[0], _lone_mask(args[1]), any(args[3:])
        fits = masks and shape_of(x) == (
            *shape[: first.before],
            *masks[0].tensor.shape,
            *shape[first.before + 1 :],
        )
        if fits and _same(masks[0].tensor, first.mask.tensor):
            new = run(aten.reshape.default, first.rows, torch_view(x).shape)
            mask = run(aten.reshape.default, first.mask, [*first.mask.fake.shape, *[1] * trailing])
            return run(aten.where.self, mask, run(aten.add.Tensor, x, new) if accumulate else new, x)
    elif op in (aten.sum.default, aten.mean.default):
        mask = run(aten.reshape.default, first.mask, [-1, *[1] * trailing])
        kept = run(aten.masked_fill.Scalar, first.rows, run(aten.logical_not.default, mask), 0)
        total = interpreter.apply(aten.sum.default, [kept], kwargs)
        others = [size for axis, size in enumerate(torch_view(first.rows).shape) if axis != first.before]
        count = run(aten.mul.Tensor, run(aten.sum.default, mask), math.prod(others))
        return total if op is aten.sum.default else run(aten.div.Tensor, total, count)
    elif _is_harmless(op, leaves):
        shapes = [shape_of(leaf) for leaf in leaves if isinstance(leaf, Traced | torch.Tensor)]
        alike = all(x.before == first.before and torch_view(x.rows).ndim == len(shape) for x in lazy)
        broadcasts = all(len(s) <= trailing or (len(s) <= len(shape) and s[-trailing - 1] == 1) for s in shapes)
        if alike and broadcasts and all(_same(x.mask.tensor, first.mask.tensor) for x in lazy):
            whole = pytree.tree_map_only(Masked, lambda x: x.rows, (args, kwargs))
            return Masked(interpreter.apply(op, *whole), first.mask, first.before)
    return interpreter.apply(op, *picked(interpreter, (args, kwargs)))


def _is_harmless(op: Any, leaves: Sequence[Any]) -> bool:
    """Whether the op treats each position alone, and cannot fail at one."""
    packet, last = getattr(op, "overloadpacket", None), [x.rows if isinstance(x, Masked) else x for x in leaves[1:2]]
    if packet in _MAY_FAIL and any(isinstance(x, Traced) and not x.fake.is_floating_point() for x in last):
        return False
    return packet in _ELEMENTWISE or torch.Tag.pointwise in getattr(op, "tags", ())


def _is_mask(index: Any) -> bool:
    return isinstance(index, Traced) and index.fake.dtype == torch.bool and index.fake.ndim > 0


def _per_axis(interpreter: Evaluator, index: Any) -> list[Any]:
    """A mask stands for one index on each of its axes."""
    if not _is_mask(index):
        return [index]
    flat = _positions(interpreter, index)
    return [interpreter.traced(x, flat.fake) for x in lengths.unravel(flat.tensor, index.tensor.shape)]


def _lone_mask(indices: Sequence[Any]) -> list[Traced]:
    *skipped, last = indices
    return [last] if _is_mask(last) and all(index is None for index in skipped) else []


def _same(a: Tensor, b: Tensor, depth: int = 12) -> bool:
    """Computed in the same way, as the two masks of `x[x < 0] = -x[x < 0]` are."""
    if a == b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a == b
    if isinstance(a, Bounded) and isinstance(b, Bounded):
        return a.axes == b.axes and _same(a.data, b.data, depth)
    if a.constant is not None and b.constant is not None:
        return a.constant.tobytes() == b.constant.tobytes()
    left, right = a.producer, b.producer
    if not depth or not left or not right or len(left.results) > 1 or left.regions:
        return False
    alike = (left.name, left.attrs, len(left.operands)) == (right.name, right.attrs, len(right.operands))
    return alike and all(_same(x, y, depth - 1) for x, y in zip(left.operands, right.operands, strict=True))
