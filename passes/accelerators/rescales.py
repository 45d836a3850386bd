"""Widening, shifting and saturating as `rescale`, which accelerators fold into the op beside it."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.passes import Op, Tensor, approximate, decline, group, rule, tosa
from tosakit.passes.matching import before_reshapes, made_by, only_user, uniform_value

_ONE = 30  # a multiplier of 2**30 with this shift changes nothing
_NARROW = (np.int8, np.int16)


def shifted(x: Tensor, bits: int, dtype: DTypeLike, *, input_zp: int = 0, output_zp: int = 0) -> Tensor:
    """`(x - input_zp) * 2**bits + output_zp`, rounded and saturated. TOSA wants the product below `2**29`."""
    return tosa.rescale(x, 1 << _ONE, _ONE - bits, dtype, input_zp=input_zp, output_zp=output_zp)


def with_number(x: Tensor, name: str) -> tuple[Tensor, int] | None:
    """The operands of the op that made `x`, if it has that name and its second is one number."""
    op = made_by(x, name)
    number = uniform_value(op.operands[1]) if op and op.operands[0].shape == x.shape else None
    return None if op is None or number is None else (op.operands[0], int(number))


def before_saturation(cast: Op) -> Tensor | None:
    """The int32 that a narrowing cast limits to its type."""
    x = cast.operands[0]
    if x.dtype != np.int32 or cast.result.dtype not in _NARROW:
        return None
    limits, (least, most) = np.iinfo(cast.result.dtype), value_range(x)
    for name, limit in (("tosa.minimum", limits.max), ("tosa.maximum", limits.min)):
        if (bounded := with_number(x, name)) and bounded[1] == limit:
            x = bounded[0]
    return x if limits.min <= least and most <= limits.max else None


@rule("tosa.maximum", "tosa.minimum")
def _drop_idle_bound(op: Op) -> Tensor:
    if op.result.dtype.kind != "i" or not (bounded := with_number(op.result, op.name)):
        return decline("it does not bound integers by a number")
    (x, limit), (least, most) = bounded, value_range(bounded[0])
    return x if (least >= limit if op.name == "tosa.maximum" else most <= limit) else decline("the bound can bite")


@rule("tosa.cast")
def _saturate(op: Op) -> Tensor:
    """cast(clamp((x >> 3) + zero_point))  ->  rescale(x)"""
    x, dtype = before_saturation(op), op.result.dtype
    if x is None:
        return decline("it does not narrow an int32 that is known to fit")
    bits = zero_point = 0
    if dtype == np.int8 and (offset := with_number(x, "tosa.add")) and -128 <= offset[1] <= 127:
        x, zero_point = offset
    if (scaled := made_by(before_reshapes(x), "tosa.rescale")) and _is_signed(scaled):
        source, multiplier, shift, input_zp, _ = scaled.operands
        options = {"input_zp": input_zp.numpy().item(), "output_zp": zero_point}
        rounding = scaled.attrs["rounding_mode"]
        y = tosa.rescale(source, multiplier.numpy(), shift.numpy(), dtype, rounding=rounding, **options)
        return y.reshape(op.result.shape)
    shifting = made_by(x, "tosa.arithmetic_right_shift")
    if shifting and shifting.attrs["round"] and (amount := with_number(x, shifting.name)):
        x, bits = amount[0], -amount[1]
    elif shifting and (half := with_number(x, shifting.name)) and (rounded := with_number(half[0], "tosa.add")):
        x, bits = (rounded[0], -half[1]) if 2 * rounded[1] == 1 << half[1] else (x, 0)
    if max(map(abs, value_range(x))) >= 1 << _ONE - 1 - bits:
        return decline("the input may be larger than a rescale allows")
    return shifted(x, bits, dtype, output_zp=zero_point)


@rule("tosa.add", "tosa.sub", "tosa.mul")
def _widen_operands(op: Op) -> Tensor:
    """cast(a) * cast(b)  ->  rescale(a) * rescale(b), which a device reads as they are. A lone cast is cheaper."""
    operands = op.operands
    makers = [maker for x in operands[:2] if (maker := made_by(x, "tosa.cast", "tosa.rescale"))]
    sources = [maker.operands[0].dtype for maker in makers if maker.result.dtype == np.int32]
    if sources not in ([np.int8] * 2, [np.int16] * 2) or all(maker.name == "tosa.rescale" for maker in makers):
        return decline("its operands are not both widened from one type, one of them by a cast")
    widened = [shifted(m.operands[0], 0, np.int32) if m.name == "tosa.cast" else m.result for m in makers]
    return tosa.rebuild(op, [*widened, *operands[2:]])


@rule("tosa.sub", "tosa.logical_left_shift")
def _join_widening(op: Op) -> Tensor:
    """(widen(x) - zero_point) << bits  ->  rescale(x)"""
    operands = with_number(op.result, op.name) if op.result.dtype == np.int32 else None
    if operands is None or not (widening := _as_widening(operands[0])):
        return decline("it does not subtract a number from a widened tensor, or shift one")
    (x, zero_point, bits), number = widening, operands[1]
    if op.name == "tosa.sub" and x.dtype == np.int8 and not bits and -128 <= zero_point + number <= 127:
        return shifted(x, 0, np.int32, input_zp=zero_point + number)
    if op.name != "tosa.sub" and 0 <= bits + number <= _ONE - 9 - 7 * (x.dtype == np.int16):
        return shifted(x, bits + number, np.int32, input_zp=zero_point)
    return decline("a rescale takes no such zero point or shift")


@rule("tosa.rescale")
def _join_addend(op: Op) -> Tensor:
    """rescale(widen(x) << bits)  ->  rescale(x), which rounds once where the addend of a sum was rounded twice"""
    source, multiplier, shift, *_ = op.operands
    shifting = with_number(source, "tosa.logical_left_shift") or (source, 0)
    if not (widening := _as_widening(shifting[0])) or op.attrs["per_channel"] or op.result.dtype != np.int32:
        return decline("it does not scale a widened tensor to int32")
    x, zero_point, bits = widening
    limits, bits = np.iinfo(x.dtype), bits + shifting[1]
    if shift.numpy().item() - bits < limits.bits + (x.dtype == np.int8):
        return decline("the input may be larger than a rescale allows")

    def joined(x: Tensor) -> Tensor:
        return tosa.rescale(x, multiplier.numpy(), shift.numpy() - bits, np.int32, input_zp=zero_point)

    every = np.arange(limits.min, limits.max + 1, dtype=np.int32)
    wanted = tosa.rebuild(op, [(every - zero_point) << bits, *op.operands[1:]]).numpy()
    if gap := np.abs(joined(tosa.const(every, x.dtype)).numpy() - wanted).max():
        total = only_user(op.result)
        output = only_user(total.result) if total and total.name in ("tosa.add", "tosa.sub") else None
        if output is None or output.name != "tosa.rescale":
            return decline("one rounding differs from two, and it is not a term of a sum that is scaled down")
        gain = (output.operands[1].numpy() / 2.0 ** output.operands[2].numpy()).max()
        approximate(op, "a sum of terms that are rounded once", math.ceil(2 * gap * gain))
    return joined(x)


def _is_signed(rescale: Op) -> bool:
    return not rescale.attrs["input_unsigned"] and not rescale.attrs["output_unsigned"]


def _as_widening(y: Tensor) -> tuple[Tensor, int, int] | None:
    """`x`, `zero_point` and `bits`, if `y` is `(x - zero_point) << bits` as an int32."""
    op = made_by(y, "tosa.cast", "tosa.rescale")
    if op is None or op.operands[0].dtype not in _NARROW or y.dtype != np.int32:
        return None
    if op.name == "tosa.cast":
        return op.operands[0], 0, 0
    if not _is_signed(op):
        return None
    multiplier, shift, zero_point = map(uniform_value, op.operands[1:4])
    if multiplier != 1 << _ONE or shift is None or shift > _ONE:
        return None
    return op.operands[0], int(zero_point), _ONE - int(shift)


plain_rescales = group(
    "plain-rescales",
    _drop_idle_bound,
    _saturate,
    _widen_operands,
    _join_widening,
    _join_addend,
    doc="Turn the casts, shifts and bounds around integer arithmetic into rescales.",
)
