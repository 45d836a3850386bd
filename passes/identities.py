"""Algebraic identities that hold for every input, NaN, infinity and the sign of zero included."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tosakit.compiler.tosa.ops import checks
from tosakit.passes import Op, Tensor, decline, group, rule, tosa
from tosakit.passes.matching import made_by, uniform_value

# The operand that changes nothing, by dtype. -0.0 + 0.0 is 0.0, so it is -0.0 that add leaves alone.
_NEUTRAL: dict[str, Callable[[np.dtype[Any]], float]] = {
    "tosa.add": lambda _: -0.0,
    "tosa.mul": lambda _: 1,
    "tosa.bitwise_and": lambda _: -1,
    "tosa.bitwise_or": lambda _: 0,
    "tosa.bitwise_xor": lambda _: 0,
    "tosa.logical_and": lambda _: True,
    "tosa.logical_or": lambda _: False,
    "tosa.logical_xor": lambda _: False,
    "tosa.maximum": lambda dtype: -np.inf if dtype.kind == "f" else np.iinfo(dtype).min,
    "tosa.minimum": lambda dtype: np.inf if dtype.kind == "f" else np.iinfo(dtype).max,
}
_NEUTRAL_ON_THE_RIGHT = {
    "tosa.sub": 0,
    "tosa.intdiv": 1,
    "tosa.arithmetic_right_shift": 0,
    "tosa.logical_left_shift": 0,
    "tosa.logical_right_shift": 0,
}
_SELF_INVERSE = ("tosa.bitwise_not", "tosa.logical_not", "tosa.negate", "tosa.reverse")
_IDEMPOTENT = ("tosa.abs", "tosa.ceil", "tosa.floor")


@rule(*_NEUTRAL, *_NEUTRAL_ON_THE_RIGHT)
def _neutral_operand(op: Op) -> Tensor:
    left, right, *shift = op.operands
    for x, other in [(left, right), (right, left)] if op.name in _NEUTRAL else [(left, right)]:
        value = uniform_value(other)
        if value is None or (x.shape, x.dtype) != (op.result.shape, op.result.dtype):
            continue
        neutral = _NEUTRAL[op.name](x.dtype) if op.name in _NEUTRAL else _NEUTRAL_ON_THE_RIGHT[op.name]
        if value.tobytes() == np.array(neutral).astype(x.dtype).tobytes():
            if any(bits.numpy().any() for bits in shift) or op.attrs.get("nan_mode") == "IGNORE":
                return decline("it also shifts, or replaces NaN")
            return x
    return decline("neither operand leaves the other exactly as it is")


@rule(*_SELF_INVERSE)
def _inverse_pair(op: Op) -> Tensor:
    inner = made_by(op.operands[0], op.name)
    if not inner or inner.attrs != op.attrs:
        return decline("it does not follow its inverse")
    if op.name == "tosa.negate" and op.result.dtype in (np.int8, np.int16):
        return decline("the negation of a narrow integer saturates")
    return inner.operands[0]


@rule(*_IDEMPOTENT)
def _repeated(op: Op) -> Tensor:
    return op.operands[0] if made_by(op.operands[0], op.name) else decline("it does not follow the same op")


@rule("tosa.cast")
def _cast_and_back(op: Op) -> Tensor:
    between = op.operands[0]
    inner = made_by(between, "tosa.cast")
    if not inner or repr(x := inner.operands[0]) != repr(op.result):  # the dtypes of int48 and int64 are equal
        return decline("it does not undo a cast")
    is_wider = np.can_cast(x.dtype, between.dtype) and (
        x.dtype.kind == "b" or x.dtype.itemsize < between.dtype.itemsize
    )
    if not is_wider or inner.attrs.get("input_unsigned") or op.attrs.get("input_unsigned"):
        return decline(f"{between.dtype.name} cannot hold every {x.dtype.name}")
    return x


@rule("tosa.select")
def _decided_select(op: Op) -> Tensor:
    condition, on_true, on_false = op.operands
    choice = True if on_true == on_false else uniform_value(condition)
    if choice is None or (chosen := on_true if choice else on_false).shape != op.result.shape:
        return decline("the choice is open, or the chosen operand is broadcast")
    return chosen


@rule("tosa.identity", "tosa.concat", "tosa.pad", "tosa.slice", "tosa.tile")
def _copy(op: Op) -> Tensor:
    x = op.operands[0]
    return x if x.shape == op.result.shape else decline("it changes the shape")


@rule("tosa.slice")
def _slice_of_slice(op: Op) -> Tensor:
    if not (inner := made_by(op.operands[0], "tosa.slice")):
        return decline("the operand is not a slice")
    start = inner.operands[1].numpy() + op.operands[1].numpy()
    return tosa.slice(inner.operands[0], start.tolist(), op.result.shape)


@rule("tosa.custom")
def _proven_check(op: Op) -> Tensor:
    if checks.is_check(op) and checks.always_holds(op.operands[0]):
        return op.operands[1]
    return decline("it is no check that always passes")


simplify = group(
    "simplify",
    _neutral_operand,
    _inverse_pair,
    _repeated,
    _cast_and_back,
    _decided_select,
    _copy,
    _slice_of_slice,
    _proven_check,
    doc="""Apply the algebraic identities that are exact to the bit.

        x * 1  ->  x        -(-x)  ->  x        int8(int32(x))  ->  x

    For floats, `x * 0`, `x - x` and `x + 0.0` stay: NaN, infinity and -0.0 would change.
    """,
)
