"""Ops that put new elements around, or between, a tensor's own."""

from __future__ import annotations

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, check_shape, require
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.runtime.base.errors import FileError


def _amounts(node: Node) -> list[list[int]]:
    rank = node.input(0).rank
    amounts = np.array(node.ints(1, "padding", 2 * rank), object).reshape(rank, 2)
    if not all(sizes.assume_at_most(0, amount, "a padding is negative") for amount in amounts.flat):
        raise FileError(f"its padding {amounts.tolist()} is negative")
    check_shape([size + sum(pair) for size, pair in zip(node.input(0).shape, amounts, strict=True)])
    return list(amounts.tolist())


def pad_with(x: Tensor, amounts: list[list[int]], value: Tensor) -> Tensor:
    require((value.size, value.dtype) == (1, x.dtype), f"it cannot pad {x} with {value}")
    if value.constant is not None:
        return tosa.pad(x, amounts, value.constant.item())
    inside = tosa.pad(tosa.full(x.shape, 1, np.int8), amounts) > 0  # TOSA's pad value has to be a constant
    return tosa.select(inside, tosa.pad(x, amounts), value.reshape(()))


@lowering("PAD", "PADV2", types="moved")
def pad(node: Node) -> Tensor:
    x, value = node.input(0), node.optional(2)
    if value is None:
        return tosa.pad(x, _amounts(node), node.output.zero_point)
    return pad_with(x, _amounts(node), value)


@lowering("MIRROR_PAD", types="moved")
def mirror_pad(node: Node) -> Tensor:
    x: Tensor = node.input(0)
    edge = int(node.options.mode == schema.MirrorPadMode.REFLECT)  # REFLECT does not repeat the edge itself
    for axis, (before, after) in enumerate(_amounts(node)):
        size = x.shape[axis]
        if not before and not after:
            continue
        if not sizes.assume_at_most(most := sizes.maximum(before, after), size - edge):
            raise FileError(f"it cannot mirror {most} elements of an axis of {size}")
        head, tail = tosa.narrow(x, axis, edge, before), tosa.narrow(x, axis, size - edge - after, after)
        x = tosa.concat([tosa.reverse(head, axis), x, tosa.reverse(tail, axis)], axis)
    return x


def spread(x: Tensor, gaps: list[int], value: Tensor) -> Tensor:
    """Put `gaps[axis]` copies of `value` between neighbours."""
    check_shape([size * (gap + 1) for size, gap in zip(x.shape, gaps, strict=True)])
    for axis, gap in enumerate(gaps):
        if gap < 0:
            raise FileError(f"it cannot put {gap} elements between neighbours")
        if gap:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            grouped = pad_with(x.reshape(math.prod(before) * size, 1, -1), [[0, 0], [0, gap], [0, 0]], value)
            x = tosa.narrow(grouped.reshape(*before, -1, *after), axis, 0, size * (gap + 1) - gap)
    return x


@lowering("DILATE", types="moved")
def dilate(node: Node) -> Tensor:
    return spread(
        node.input(0), [factor - 1 for factor in node.ints(1, "dilations", node.input(0).rank)], node.input(2)
    )


@lowering("STABLEHLO_PAD", types="moved")
def stablehlo_pad(node: Node) -> Tensor:
    x: Tensor = node.input(0)
    low, high, gaps = (
        node.listed(name, x.rank) for name in ("edge_padding_low", "edge_padding_high", "interior_padding")
    )
    value = node.input(1)
    x = spread(x, gaps, value)
    amounts = [list(pair) for pair in zip(low, high, strict=True)]
    check_shape([size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)])
    return pad_with(x, amounts, value)
