"""Folding per-channel arithmetic into the convolution before it."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.tosa.core.traits import CONVOLUTIONS
from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.matching import (
    channel_values,
    is_constant,
    is_large_and_shared,
    only_user,
    other_operand,
    weights_of,
)


@rule(*CONVOLUTIONS)
def fold_batch_norm(op: Op) -> dict[Op, Tensor]:
    """Fold a run of mul, add and sub by per-channel constants into a convolution's weights and bias.

        (conv2d(x, w, b) - mean) * scale + offset  ->  conv2d(x, w * scale, (b - mean) * scale + offset)

    Floats change by rounding only. An integer convolution takes in additions alone, exactly.
    """
    x, weight, bias, *zero_points = op.operands
    y = op.result
    if y.dtype.name not in ("float32", "float64", "int32"):
        return decline(f"regrouping the arithmetic is safe in float32, float64 and int32, not in {y}")
    if not is_constant(bias):
        return decline("the bias is not a constant")
    can_scale = y.dtype.kind == "f" and is_constant(weight) and not is_large_and_shared(weight)
    channels = y.shape[-1]
    wide = np.float64 if y.dtype.kind == "f" else np.int64
    scale, offset = np.ones(channels, wide), np.broadcast_to(weights_of(bias), channels).astype(wide)

    last = op
    with np.errstate(all="ignore"):
        while (user := only_user(y)) and user.name in ("tosa.add", "tosa.sub", "tosa.mul"):
            operand = other_operand(user, y)
            values = channel_values(operand, y, channels)
            if values is None or user.result.shape != y.shape:
                break
            if user.name == "tosa.add":
                offset = offset + values
            elif user.name == "tosa.sub" and user.operands[0] == y:
                offset = offset - values
            # A single factor is no batch norm, and not worth another copy of the weights.
            elif user.name == "tosa.mul" and can_scale and operand.size == channels:
                scale, offset = scale * values, offset * values
            else:
                break
            last, y = user, user.result
        if last == op:
            return decline("its result is not read by per-channel arithmetic alone that it can take in")

        if (scale != 1).any():
            array = weights_of(weight)
            is_depthwise = op.name == "tosa.depthwise_conv2d"
            factors = scale.reshape(array.shape[2:] if is_depthwise else (-1, *[1] * (array.ndim - 1)))
            scaled = np.multiply(array, factors, out=np.empty(array.shape, array.dtype), casting="same_kind")
            if not np.isfinite(scaled).all():
                return decline("the scaled weights would not be finite")
            weight = tosa.const(scaled)
        folded = offset.astype(bias.dtype)
    if not np.isfinite(folded).all() or (y.dtype.kind == "i" and (folded != offset).any()):
        return decline("the new bias would overflow")
    return {last: tosa.rebuild(op, [x, weight, tosa.const(folded), *zero_points])}
