"""Recognising attention in TOSA: a product, elementwise steps such as a scale and a mask, a softmax, and a product.

Either product may have its factors the other way round, with transposes to make up for it.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Expression, data_operands, is_elementwise
from tosakit.compiler.cpu.codegen.value import F32
from tosakit.compiler.cpu.codegen.views import ALIASES, View
from tosakit.compiler.cpu.kernels.attention import LEAST_KEYS, Operands
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.graph import made_by
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.compiler.tosa.ops.formulas import softmax_ending_in
from tosakit.compiler.tosa.patterns import compact

_MOST_STEPS = 8  # between the first product and the softmax
_MOVES = (*ALIASES, "tosa.transpose")
_SWAP = (0, 2, 1)


def find_attention(last: Op) -> tuple[list[Op], Operands] | None:
    """The ops that end in the product `last`, in order, if nothing else needs what passes between them."""
    return _ending_in(last, is_swapped=False) or _ending_in(last, is_swapped=True)


def _ending_in(last: Op, *, is_swapped: bool) -> tuple[list[Op], Operands] | None:
    after, weights = _through_moves(last.operands[is_swapped])
    softmax = _softmax(weights) if weights.dtype == F32 and weights.shape[-1:] >= (LEAST_KEYS,) else None
    found = softmax and _steps_from_product(softmax[0].operands[0], _MOST_STEPS)
    if not softmax or not found:
        return None
    (first, *before), steps = found
    ops = [first, *before, *steps, *softmax, *after, last]
    if any(user not in ops for op in ops[:-1] for user in op.result.users):
        return None
    if any(op.mlir.block != last.mlir.block for op in ops) or any(map(compact.is_constant, first.operands[:2])):
        return None
    values = View.of(last.operands[not is_swapped])
    values = values.transpose(_SWAP) if is_swapped else values
    heads, length = values.shape[:2]
    shape = (heads, weights.size // heads // length, length)
    scores = Expression(steps, softmax[0].operands[0], weights.shape, [first, *before][-1].result)
    if not scores.fits(weights.shape) or any(view.base.producer in ops for view in (values, *scores.views)):
        return None
    for swaps_first in (False, True):
        left, right = (View.of(operand) for operand in first.operands[:2])
        queries, keys = (right.transpose(_SWAP), left.transpose(_SWAP)) if swaps_first else (left, right)
        if (*queries.shape[:2], keys.shape[2]) == shape and length == weights.shape[-1]:
            order = _row_order(shape, weights.shape, before, after, (swaps_first, is_swapped))
            if order is not None:
                return ops, Operands(queries, _as_stored(keys), _as_stored(values), scores, order, is_swapped)
    return None


def _as_stored(view: View) -> View:
    """The kernel widens a float16 cache itself, and only as far as it is filled."""
    cast = made_by(view.base, "tosa.cast")
    return replace(view, base=cast.operands[0]) if cast and cast.operands[0].dtype == np.float16 else view


def _row_order(
    shape: Shape, scores: Shape, before: list[Op], after: list[Op], swaps: tuple[bool, bool]
) -> Shape | None:
    """The leading axes of the scores, in the order in which they count the heads and rows of `shape`.

    None unless each score goes through its own row's softmax, and reaches the same place in the second product.
    """
    if all(op.name in ALIASES for op in (*before, *after)):
        return None if any(swaps) else tuple(range(len(scores) - 1))
    numbers = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    moved = _moved(numbers.transpose(_SWAP) if swaps[0] else numbers, before).reshape(scores)
    steps = [moved.take(min(size - 1, 1), axis).flat[0] for axis, size in enumerate(scores[:-1])]
    order = tuple(np.argsort(steps)[::-1].tolist())
    is_right = np.array_equal(moved.transpose(*order, -1).ravel(), numbers.ravel())
    return (
        order
        if is_right and np.array_equal(_moved(moved, after), numbers.transpose(_SWAP) if swaps[1] else numbers)
        else None
    )


def _moved(array: Array, moves: list[Op]) -> Array:
    for op in moves:
        array = array.reshape(op.result.shape) if op.name in ALIASES else array.transpose(op.attrs["perms"])
    return array


def _through_moves(x: Tensor) -> tuple[list[Op], Tensor]:
    ops: list[Op] = []
    while (op := x.producer) and op.name in _MOVES:
        ops, x = [op, *ops], op.operands[0]
    return ops, x


def _softmax(y: Tensor) -> list[Op] | None:
    """Its ops, along the last axis. The first takes its input."""
    product = made_by(y, "tosa.mul")
    ops = product and softmax_ending_in(product)
    return ops if ops and ops[0].attrs["axis"] == y.rank - 1 else None


def _steps_from_product(x: Tensor, most: int) -> tuple[list[Op], list[Op]] | None:
    """A matmul with the moves after it, and the ops that take their result to `x` element by element."""
    moves, source = _through_moves(x)
    if product := made_by(source, "tosa.matmul"):
        return [product, *moves], []
    op = x.producer
    if op is None or not most or not (op.name in ALIASES or is_elementwise(op)):
        return None
    for operand in data_operands(op):
        if operand.size == x.size and operand.dtype == F32 and (found := _steps_from_product(operand, most - 1)):
            return found[0], [*found[1], op]
    return None
