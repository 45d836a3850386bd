"""Integer logic as arithmetic, for devices that have no bitwise ops, comparisons or `select`."""

from __future__ import annotations

import numpy as np

from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.accelerators.rescales import with_number
from tosakit.passes.matching import before_reshapes, made_by, uniform_value

_INT32 = np.iinfo(np.int32)


@rule("tosa.bitwise_xor")
def xor_to_rescale(op: Op) -> Tensor:
    """Turn the flip of the top bit, which converts between uint8 and int8, into a rescale."""
    flip = with_number(op.result, op.name) if op.result.dtype == np.int8 else None
    if flip is None or flip[1] != -128:
        return decline("it does not flip the top bit of bytes")
    x = flip[0]
    # Both give the same bits. The one that matches the model's own uint8 is the one that a compiler can fuse.
    if before_reshapes(x).producer is None:
        return tosa.rescale(x, 1 << 30, 30, np.int8, input_zp=128, input_unsigned=True)
    return tosa.rescale(x, 1 << 30, 30, np.int8, output_zp=128, output_unsigned=True)


@rule("tosa.bitwise_and")
def bitwise_to_arithmetic(op: Op) -> Tensor:
    """Turn a mask of an int32's low bits into shifts.

    x & (2**k - 1)  ->  x - ((x >> k) << k)
    """
    masked = with_number(op.result, op.name) if op.result.dtype == np.int32 else None
    if masked is None or masked[1] < 0 or masked[1] & masked[1] + 1:
        return decline("it does not keep the low bits of an int32")
    x, bits = masked[0], masked[1].bit_length()
    return x - ((x >> bits) << bits)


@rule("tosa.select")
def select_to_arithmetic(op: Op) -> Tensor:
    """Turn a choice between int32 values, by a comparison of two more, into a sum of products.

    select(x > 5, a, b)  ->  f * a + (1 - f) * b, where f = clamp(x, 5, 6) - 5
    """
    condition, chosen, otherwise = op.operands
    test = made_by(condition, "tosa.greater", "tosa.greater_equal", "tosa.equal")
    if test is None or not op.result.dtype == test.operands[0].dtype == np.int32:
        return decline("it does not choose int32 values by comparing int32 values")
    left, right = test.operands
    flag = _at_least(left, right, int(test.name == "tosa.greater"))
    if test.name == "tosa.equal":
        flag = flag * _at_least(right, left, 0)
    return flag * chosen + (1 - flag) * otherwise


def _at_least(left: Tensor, right: Tensor, margin: int) -> Tensor:
    """1 where `left >= right + margin`, and else 0, with no overflow on the way."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    if left.shape == shape and (number := uniform_value(right)) is not None:
        edge = int(number) + margin
        if _INT32.min < edge <= _INT32.max:
            return tosa.clamp(left, edge - 1, edge) - (edge - 1)
    if right.shape == shape and (number := uniform_value(left)) is not None:
        edge = int(number) - margin
        if _INT32.min <= edge < _INT32.max:
            return (edge + 1) - tosa.clamp(right, edge, edge + 1)
    if sum(max(map(abs, value_range(x))) for x in (left, right)) > _INT32.max:
        return decline("the difference of the compared values may overflow")
    return tosa.clamp(left - right, margin - 1, margin) + (1 - margin)
