"""Zero points, scales and tables that are given at run time, as EXT-DYNAMIC allows. They become plain arithmetic."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.backend.expansions.int48 import as_int64
from tosakit.compiler.backend.rules import expands
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.emit import scalar_operand
from tosakit.compiler.tosa.core.traits import PRODUCTS
from tosakit.compiler.tosa.core.types import DType, is_int48

_ZERO = np.zeros(1)  # `rebuild` gives it the type of the operand that it replaces


def _are_constant(*tensors: Tensor) -> bool:
    return all(x.constant is not None for x in tensors)


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    return tosa.cast(tosa.clamp(x, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@expands("tosa.rescale")
def rescale_in_int64(op: Op) -> Tensor | None:
    """Also for an int48, which the ops that made it are then left without a user of."""
    x, multiplier, shift, input_zp, output_zp = op.operands
    if _are_constant(*op.operands[1:]) and not is_int48(x.dtype):
        return None
    attrs, dtype = op.attrs, op.result.dtype

    def wide(value: Tensor, side: str = "") -> Tensor:
        is_unsigned = side and attrs[f"{side}_unsigned"] and value.dtype.itemsize < 8
        return as_int64(value) & (1 << 8 * value.dtype.itemsize) - 1 if is_unsigned else as_int64(value)

    value, bits = wide(x, "input") - wide(input_zp, "input"), wide(shift)
    bias = tosa.logical_left_shift(1, bits - 1)
    if attrs["rounding_mode"] == "DOUBLE_ROUND":
        nudge = tosa.cast(bits > 31, np.int64) << 30
        bias = tosa.select(value < 0, bias - nudge, bias + nudge)
    y = ((value * wide(multiplier) + bias) >> bits) + wide(output_zp, "output")
    return _saturated(y, np.dtype(f"u{dtype.itemsize}") if attrs["output_unsigned"] else dtype).reshape(x.shape)


@expands("tosa.mul")
def multiply_and_shift(op: Op) -> Tensor | None:
    """Only an int32 may be shifted."""
    a, b, shift = op.operands
    if _are_constant(shift):
        return None
    if a.dtype != np.int32:
        return tosa.rebuild(op, [a, b, _ZERO])
    bits = as_int64(shift.reshape(()))
    return tosa.cast((as_int64(a) * as_int64(b) + (tosa.logical_left_shift(1, bits) >> 1)) >> bits, a.dtype)


@expands("tosa.negate", "tosa.avg_pool2d")
def around_zero(op: Op) -> Tensor | None:
    """Only an int8 may have zero points."""
    x, input_zp, output_zp = op.operands
    if _are_constant(input_zp, output_zp):
        return None
    if x.dtype != np.int8:
        return tosa.rebuild(op, [x, _ZERO, _ZERO])
    centred, zero = (
        tosa.cast(x, np.int16) - tosa.cast(input_zp.reshape(()), np.int16),
        scalar_operand(0, np.dtype("i2")),
    )
    return _saturated(tosa.rebuild(op, [centred, zero, zero]) + tosa.cast(output_zp.reshape(()), np.int16), x.dtype)


@expands(*PRODUCTS)
def multiplied_out(op: Op) -> Tensor | None:
    """`(x - a) * (w - b)` as four products without zero points. Padding is zero in each."""
    x, weight, *bias, input_zp, weight_zp = op.operands
    if _are_constant(input_zp, weight_zp):
        return None
    y = tosa.rebuild(op, [x, weight, *bias, _ZERO, _ZERO])
    no_bias = [tosa.full(each.shape, 0, each.dtype) for each in bias]

    def factors(data: Tensor, zero_point: Tensor) -> list[tuple[Tensor, Tensor]]:
        ones = tosa.full(data.shape, 1, data.dtype), -tosa.cast(zero_point.reshape(()), np.int32)
        return [(data, tosa.const(1)), ones] if data.dtype == np.int8 else [(data, tosa.const(1))]

    pairs = [(left, right) for left in factors(x, input_zp) for right in factors(weight, weight_zp)]
    for (left, a), (right, b) in pairs[1:]:
        y = y + tosa.rebuild(op, [left, right, *no_bias, _ZERO, _ZERO]) * tosa.cast(a * b, y.dtype)
    return y


@expands("tosa.table")
def table_as_gather(op: Op) -> Tensor | None:
    x, table = op.operands
    if _are_constant(table):
        return None
    wide = tosa.cast(x, np.int32)
    if x.dtype == np.int8:
        return tosa.take(table, wide + 128)
    base, following = (tosa.take(tosa.cast(table, np.int32), (wide >> 7) + offset) for offset in (256, 257))
    return (base << 7) + (following - base) * (wide & 127)


@expands("tosa.pad")
def pad_as_concat(op: Op) -> Tensor | None:
    x, amounts, value = op.operands
    if _are_constant(value):
        return None
    for axis, sides in enumerate(amounts.numpy().reshape(-1, 2).tolist()):
        before, after = (tosa.broadcast_to(value, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sides)
        x = tosa.concat([before, x, after], axis)
    return x
