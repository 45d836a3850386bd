"""Rounding the input of a dense layer to int8 as the model runs."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.tosa.patterns import compact, dynamic_range
from tosakit.passes import Op, Tensor

BLOCK = 32  # a few huge channels, as language models have, then coarsen only their own blocks
LONG_BLOCK = 64
_LEAST_SIDE = 128  # of a matrix whose product takes much longer than rounding its input


def can_round_input(op: Op) -> bool:
    """Whether it is a dense layer, in either spelling, that does not round its input already."""
    if op.name not in ("tosa.conv2d", "tosa.matmul"):
        return False
    x, weights = op.operands[:2]
    if x.dtype != np.float32 or compact.is_constant(x) or dynamic_range.match(x):
        return False
    if op.name == "tosa.matmul":
        return weights.shape[0] == 1
    return weights.shape[1:3] == op.attrs["stride"] == (1, 1) and not any(op.attrs["pad"])


def gains_speed(op: Op) -> bool:
    """Whether a layer whose weights are still to be rounded is faster so than in floats."""
    if not can_round_input(op) or ((stored := compact.match(op.operands[1])) and stored.bits <= 8):
        return False
    depth = op.operands[0].shape[-1]
    return depth % BLOCK == 0 and min(depth, op.result.shape[-1]) >= _LEAST_SIDE


def rounded(x: Tensor, block: int = BLOCK) -> Tensor:
    """Each block of the last axis, or else each row, on the int8 grid that just holds it."""
    depth = x.shape[-1]
    blocks = x if depth % block else x.reshape(*x.shape[:-1], depth // block, block)
    return dynamic_range.quantize_rows(blocks, symmetric=True).tensor().reshape(x.shape)
