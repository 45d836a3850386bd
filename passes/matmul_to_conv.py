"""Dense layers as 1×1 convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.matching import (
    channel_values,
    is_constant,
    is_large_and_shared,
    only_user,
    other_operand,
    reshaped,
    weights_of,
)

_ACCUMULATORS = {"float32": "float32", "float16": "float16", "int8": "int32", "int16": "int64"}


@rule("tosa.matmul")
def matmul_to_conv2d(op: Op, *, max_batch: int = 16) -> dict[Op, Tensor]:
    """Turn a matmul with constant weights, and the bias added to it, into a 1×1 convolution.

        matmul(x, w) + b  ->  reshape(conv2d(reshape(x), w', b))

    The weights are rearranged at compile time. A batch of up to `max_batch` different matrices
    becomes one convolution for each.
    """
    x, matrices, x_zp, weight_zp = op.operands
    if not is_constant(matrices):
        return decline("the right operand is not a constant")
    if _ACCUMULATORS.get(x.dtype.name) != op.result.dtype.name:
        return decline(f"TOSA has no convolution from {x.dtype.name} to {op.result.dtype.name}")
    if is_large_and_shared(matrices):
        return decline("the weights are large and have other users, so they would be stored twice")
    weight_bkn = weights_of(matrices)
    if x.dtype == np.int16:
        if not -128 <= weight_bkn.min() <= weight_bkn.max() <= 127:
            return decline("an int16 convolution takes int8 weights, and these do not fit")
        weight_bkn = weight_bkn.astype(np.int8)
    if x.shape[0] != len(weight_bkn) != 1:
        return decline("the left operand is broadcast over the batch")
    if all(np.array_equal(matrix, weight_bkn[0]) for matrix in weight_bkn[1:]):
        weight_bkn = weight_bkn[:1]
    batch, depth, channels = weight_bkn.shape
    if batch > max(max_batch, 1):
        return decline(f"the batch has {batch} different matrices, and max_batch is {max_batch}")

    last, bias = _bias_after(op, channels)
    zero_points = {"input_zp": int(x_zp.numpy().item()), "weight_zp": int(weight_zp.numpy().item())}
    parts = tosa.split(reshaped(x, (batch, 1, -1, depth)), batch, axis=0)
    products = [
        tosa.conv2d(part, matrix.T[:, None, None, :], bias, **zero_points)
        for part, matrix in zip(parts, weight_bkn, strict=True)
    ]
    return {last: tosa.concat(products, axis=0).reshape(last.result.shape)}


def _bias_after(matmul: Op, channels: int) -> tuple[Op, NDArray[Any] | None]:
    """The add of a bias that alone reads the product, and that bias; or else the matmul itself."""
    y = matmul.result
    while (user := only_user(y)) and user.name == "tosa.reshape":
        y = user.result
    if user and user.name == "tosa.add" and user.result.shape == y.shape:
        bias = channel_values(other_operand(user, y), y, channels)
        if bias is not None:
            return user, bias
    return matmul, None
