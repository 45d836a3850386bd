"""IREE adds every term to one running total, whose error grows with the count. So long sums are taken in blocks."""

from __future__ import annotations

import math

from tosakit.compiler import tosa
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor

_LONGEST_SUM, _LONGEST_PRODUCT = 256, 4096


def _in_blocks(x: Tensor, axis: int, longest: int) -> Tensor:
    """The axis as two, the second of about half `longest`, with zeros at the end if no such size divides it."""
    size = x.shape[axis]
    block = min(range(longest // 2, longest // 8, -1), key=lambda block: -size % block)
    padded = tosa.pad(x, [(0, -size % block * (i == axis)) for i in range(x.rank)])
    return padded.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])


@legalizes("tosa.reduce_sum")
def sum_in_blocks(op: Op) -> Tensor | None:
    (x,), axis = op.operands, op.attrs["axis"]
    if x.dtype.kind != "f" or x.shape[axis] <= _LONGEST_SUM:
        return None
    blocks = _in_blocks(x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1), 1, _LONGEST_SUM)
    return tosa.reduce_sum(tosa.reduce_sum(blocks, 2), 1).reshape(op.result.shape)


@legalizes("tosa.matmul")
def product_in_blocks(op: Op) -> Tensor | None:
    a, b = op.operands[:2]
    if a.dtype.kind != "f" or a.shape[2] <= _LONGEST_PRODUCT:
        return None
    left, right = _in_blocks(a, 2, _LONGEST_PRODUCT), _in_blocks(b, 1, _LONGEST_PRODUCT)
    return tosa.reduce_sum(left.transpose(0, 2, 1, 3) @ right, 1)


@legalizes("tosa.avg_pool2d")
def pool_by_axis(op: Op) -> Tensor | None:
    """The rows and then the columns, since the pixels that a window counts are a rectangle."""
    x, attrs = op.operands[0], op.attrs
    if x.dtype.kind != "f" or math.prod(attrs["kernel"]) <= _LONGEST_SUM:
        return None
    (height, width), (down, across), (top, bottom, left, right) = attrs["kernel"], attrs["stride"], attrs["pad"]
    if height > 1 and width > 1:
        rows = tosa.rebuild(op, kernel=(1, width), stride=(1, across), pad=(0, 0, left, right))
        return tosa.rebuild(op, [rows, *op.operands[1:]], kernel=(height, 1), stride=(down, 1), pad=(top, bottom, 0, 0))
    axis = 1 if height > 1 else 2
    is_whole = x.shape[axis] == height * width and not any(attrs["pad"])
    return tosa.mean(x, axis, keepdims=True)[:, ::down, ::across] if is_whole else None
