"""`x[mask]`, whose length depends on the mask, for the uses that end in a fixed shape again.

Every position is computed, and the mask picks among them at the end: `x[x < 0] *= 0.1` becomes a select.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from tosakit.compiler.frontends.torch.values import Traced, torch_view
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base.errors import UnsupportedError

if TYPE_CHECKING:
    from tosakit.compiler.frontends.torch.interpreter import Interpreter

aten = torch.ops.aten

VARYING_SHAPE = "a shape or a Python number depends on the values of an input; keep the shape fixed with torch.where"
_ELEMENTWISE = {aten._to_copy, aten.alias, aten.detach, aten.clone, aten.floor_divide}


@dataclass(frozen=True)
class Masked:
    """`rows` is the whole tensor, with the mask's axes made one. `before` counts the axes ahead of those."""

    rows: Traced | torch.Tensor
    mask: Traced
    before: int


def is_involved(op: Any, args: Sequence[Any], leaves: Sequence[Any]) -> bool:
    return any(isinstance(leaf, Masked) for leaf in leaves) or (op is aten.index.Tensor and bool(_lone_mask(args[1])))


def apply(interpreter: Interpreter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def run(op: Any, *args: Any) -> Any:
        return interpreter.apply(op, args, {})

    leaves = pytree.tree_leaves((args, kwargs))
    picked = [leaf for leaf in leaves if isinstance(leaf, Masked)]
    if not picked:
        (mask,), before, shape = _lone_mask(args[1]), len(args[1]) - 1, torch_view(args[0]).shape
        if shape[before : before + mask.fake.ndim] != mask.fake.shape:
            raise UnsupportedError(f"its mask is {list(mask.fake.shape)}, which does not fit {list(shape)}")
        flat = [*shape[:before], -1, *shape[before + mask.fake.ndim :]]
        return Masked(run(aten.reshape.default, args[0], flat), mask, before)
    first, packet = picked[0], getattr(op, "overloadpacket", None)
    shape = torch_view(first.rows).shape
    trailing = len(shape) - first.before - 1
    if packet is aten.index_put and len(picked) == 1 and first is args[2] and len(args[1]) == first.before + 1:
        x, masks, accumulate = args[0], _lone_mask(args[1]), any(args[3:])
        fits = masks and torch_view(x).shape == (
            *shape[: first.before],
            *masks[0].fake.shape,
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
        count = run(aten.mul.Tensor, run(aten.sum.default, mask), math.prod(shape) // shape[first.before])
        return total if op is aten.sum.default else run(aten.div.Tensor, total, count)
    elif packet in _ELEMENTWISE or torch.Tag.pointwise in getattr(op, "tags", ()):
        others = [torch_view(leaf).shape for leaf in leaves if isinstance(leaf, Traced | torch.Tensor)]
        alike = all(x.before == first.before and torch_view(x.rows).ndim == len(shape) for x in picked)
        broadcasts = all(len(s) <= trailing or (len(s) <= len(shape) and s[-trailing - 1] == 1) for s in others)
        if alike and broadcasts and all(_same(x.mask.tensor, first.mask.tensor) for x in picked):
            whole = pytree.tree_map_only(Masked, lambda x: x.rows, (args, kwargs))
            return Masked(interpreter.apply(op, *whole), first.mask, first.before)
    raise UnsupportedError(f"it uses the result of x[mask], so {VARYING_SHAPE}")


def _lone_mask(indices: Sequence[Any]) -> list[Traced]:
    *skipped, last = indices
    is_mask = isinstance(last, Traced) and last.fake.dtype == torch.bool and last.fake.ndim
    return [last] if is_mask and all(index is None for index in skipped) else []


def _same(a: Tensor, b: Tensor, depth: int = 12) -> bool:
    """Computed in the same way, as the two masks of `x[x < 0] = -x[x < 0]` are."""
    if a == b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a == b
    if a.constant is not None and b.constant is not None:
        return a.constant.tobytes() == b.constant.tobytes()
    left, right = a.producer, b.producer
    if not depth or not left or not right or len(left.results) > 1 or left.regions:
        return False
    alike = (left.name, left.attrs, len(left.operands)) == (right.name, right.attrs, len(right.operands))
    return alike and all(_same(x, y, depth - 1) for x, y in zip(left.operands, right.operands, strict=True))
