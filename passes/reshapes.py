"""Removing reshapes."""

from __future__ import annotations

import math

from tosakit.compiler.tosa.core.traits import ELEMENTWISE, REDUCTIONS
from tosakit.passes import Op, Tensor, decline, group, rule, tosa
from tosakit.passes.matching import (
    before_reshapes,
    is_per_channel,
    made_by,
    reshaped,
    split_operands,
)

Shape = tuple[int, ...]
_CONVOLUTION_RANK = 4


@rule("tosa.reshape")
def _merge_reshapes(op: Op) -> Tensor:
    x, shape = op.operands[0], op.result.shape
    if x.shape != shape and not made_by(x, "tosa.reshape"):
        return decline("it changes the shape, and its operand is not a reshape")
    return reshaped(x, shape)


@rule(*ELEMENTWISE)
def _reshape_after_elementwise(op: Op) -> Tensor:
    data, parameters = split_operands(op)
    outer = op.result.shape
    variables = [x for x in data if x.constant is None]
    sources = [before_reshapes(x).shape for x in variables if x.shape == outer]
    inner = max((shape for shape in sources if shape != outer), key=len, default=None)
    if inner is None:
        return decline("no operand of the result's size is a reshape")
    if is_per_channel(op) and inner[-1:] != outer[-1:]:
        return decline("the reshape changes the axis of the scales")
    shapes = [_broadcast_shape(x.shape, outer, inner) for x in data]
    # A residual branch is worth a new reshape, since the sum stays with its convolution. The rank only
    # grows that way, so two reshapes cannot push each other back and forth.
    joins_convolution = len(inner) == _CONVOLUTION_RANK > len(outer)
    for x, shape in zip(data, shapes, strict=True):
        if x.constant is None and before_reshapes(x).shape != shape and not (joins_convolution and x.shape == outer):
            return decline("the operands come from different shapes")
    return tosa.rebuild(op, [*map(reshaped, data, shapes), *parameters]).reshape(outer)


@rule(*REDUCTIONS)
def _reshape_after_reduction(op: Op) -> Tensor:
    x, axis = op.operands[0], op.attrs["axis"]
    source = before_reshapes(x)
    if source.shape == x.shape:
        return decline("the operand is not a reshape")
    for position, size in enumerate(source.shape):
        if size == x.shape[axis] and math.prod(source.shape[:position]) == math.prod(x.shape[:axis]):
            return tosa.rebuild(op, [source], axis=position).reshape(op.result.shape)
    return decline("the reshape splits or merges the reduced axis")


fold_reshapes = group(
    "fold-reshapes",
    _merge_reshapes,
    _reshape_after_elementwise,
    _reshape_after_reduction,
    doc="""Remove and merge reshapes, and move them past elementwise ops and reductions so that they cancel.

        reshape(relu(reshape(x)))  ->  relu(x)
    """,
)


def _broadcast_shape(shape: Shape, outer: Shape, inner: Shape) -> Shape:
    """The shape that broadcasts to `inner` as `shape` does to `outer`, where `outer` is a reshape of `inner`."""
    if shape == outer:
        return inner
    varying = _spans(outer, [size > 1 for size in shape])
    kept = [any(start <= math.prod(inner[:axis]) < end for start, end in varying) for axis in range(len(inner))]
    if len(shape) != len(outer) or _spans(inner, kept) != varying:
        return decline("an operand broadcasts along an axis that the reshape splits or merges")
    return tuple(size if keep else 1 for size, keep in zip(inner, kept, strict=True))


def _spans(shape: Shape, chosen: list[bool]) -> list[tuple[int, int]]:
    """Each run of chosen axes, as the product of the sizes before it and the product up to its end."""
    spans: list[tuple[int, int]] = []
    before = 1
    for size, is_chosen in zip(shape, chosen, strict=False):
        if is_chosen and size > 1:
            start = spans.pop()[0] if spans and spans[-1][1] == before else before
            spans.append((start, before * size))
        before *= size
    return spans
