"""Integer sums and averages as convolutions with weights of one, which read int8 and need no int32 copy."""

from __future__ import annotations

import math

import numpy as np

from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.accelerators.rescales import with_number
from tosakit.passes.matching import before_reshapes, made_by, only_user


@rule("tosa.reduce_sum")
def sum_to_conv2d(op: Op) -> dict[Op, Tensor]:
    """Turn the sum in a quantized mean into a convolution.

    reduce_sum(cast(x), rows and columns) - offset  ->  depthwise_conv2d(x, ones, -offset)
    """
    cast = made_by(op.operands[0], "tosa.cast")
    if cast is None or cast.operands[0].dtype not in (np.int8, np.int16) or op.result.dtype != np.int32:
        return decline("it does not add up int8 or int16 values as int32")
    x, last, axes = cast.operands[0], op, [op.attrs["axis"]]
    while (user := only_user(last.result)) and user.name == "tosa.reduce_sum":
        last, axes = user, [*axes, user.attrs["axis"]]
    first, end = min(axes), max(axes) + 1
    if any(size > 1 and axis not in axes for axis, size in enumerate(x.shape[first:end], first)):
        return decline("the summed axes are not next to one another")
    before, summed, after = (math.prod(sizes) for sizes in (x.shape[:first], x.shape[first:end], x.shape[end:]))
    if summed << 8 * x.dtype.itemsize >= 1 << 31:
        return decline("the sum may overflow an int32")
    offset, y = 0, last.result
    while (user := only_user(y)) and user.name == "tosa.reshape":
        y = user.result
    if user and user.name == "tosa.sub" and (subtracted := with_number(user.result, user.name)):
        last, offset = user, subtracted[1]
    if after == 1:
        total = tosa.conv2d(x.reshape(1, before, 1, summed), np.ones((1, 1, 1, summed), np.int8), -offset)
    else:
        rows = x.shape[first]
        ones = np.ones((rows, summed // rows, after, 1), np.int8)
        total = tosa.depthwise_conv2d(x.reshape(before, rows, -1, after), ones, -offset)
    total = total if x.dtype == np.int8 else tosa.rescale(total, 1 << 14, 14, np.int32)
    scaling = _scaling_after(last)
    if scaling is None:
        return {last: total.reshape(last.result.shape)}
    scaled = tosa.rebuild(scaling, [total, *(x.numpy() for x in scaling.operands[1:])])
    return {scaling: scaled.reshape(scaling.result.shape)}


def _scaling_after(op: Op) -> Op | None:
    """The rescale that alone reads the result. It is kept next to the convolution, so that the two are fused."""
    user = only_user(op.result)
    while user and user.name == "tosa.reshape":
        user = only_user(user.result)
    fits = user and user.name == "tosa.rescale" and not user.attrs["per_channel"]
    return user if user and fits and before_reshapes(user.operands[0]) == op.result else None


@rule("tosa.avg_pool2d")
def avg_pool_to_conv2d(op: Op) -> Tensor:
    """Turn an int8 average pool with no padding into a depthwise convolution and a rescale that round alike."""
    x, input_zp, output_zp = op.operands
    if x.dtype != np.int8:
        return decline("it does not average int8 values")
    if any(op.attrs["pad"]):
        return decline("with padding, the divisor changes from place to place")
    count = math.prod(op.attrs["kernel"])
    ones = np.ones((*op.attrs["kernel"], x.shape[3], 1), np.int8)
    total = tosa.depthwise_conv2d(x, ones, stride=op.attrs["stride"], input_zp=input_zp.numpy().item())
    bits = (count - 1).bit_length()  # TOSA's own reciprocal of the count
    multiplier = (((1 << 30) + 1) << bits) // count
    return tosa.rescale(total, multiplier, 30 + bits, np.int8, output_zp=output_zp.numpy().item())
