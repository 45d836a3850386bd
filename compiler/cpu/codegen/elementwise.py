"""TOSA's elementwise ops on vectors. Each rule takes the operands, then the attributes and the result's `dtype`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tosakit.compiler.cpu.codegen import functions
from tosakit.compiler.cpu.codegen.value import BOOL, F32, I32, I64, Value
from tosakit.compiler.tosa.types import DType

Rule = Callable[..., Value]


def _op(name: str) -> Rule:
    return lambda first, *others, **_: first.apply(name, *others)


def _intrinsic(name: str, *flags: bool) -> Rule:
    return lambda x, **_: x.call(name, flags=[x.code.constant(flag, BOOL) for flag in flags])


def _plain(function: Rule) -> Rule:
    return lambda *operands, **_: function(*operands)


def maximum(a: Value, b: Value, *, nan_mode: str = "PROPAGATE", **_: Any) -> Value:
    return _with_nans(a.at_least(b), a, b, nan_mode)


def minimum(a: Value, b: Value, *, nan_mode: str = "PROPAGATE", **_: Any) -> Value:
    return _with_nans(a.at_most(b), a, b, nan_mode)


def _with_nans(result: Value, a: Value, b: Value, nan_mode: str) -> Value:
    """`result` already has the NaNs of `a` and lacks those of `b`."""
    if a.dtype.kind != "f":
        return result
    decisive = a if nan_mode == "IGNORE" else b
    return decisive.compare("uno", decisive).select(b, result)


def _clamp(x: Value, *, min_val: float, max_val: float, nan_mode: str = "PROPAGATE", **_: Any) -> Value:
    if nan_mode == "IGNORE":
        return x.like(min_val).at_least(x).at_most(max_val)
    x = x if min_val == -np.inf else x.at_least(min_val)
    return x if max_val == np.inf else x.at_most(max_val)


def _cast(x: Value, *, dtype: DType, input_unsigned: bool = False, **_: Any) -> Value:
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.convert(dtype, unsigned=input_unsigned)
    if dtype.kind == "b":
        return x.compare("une", 0)
    limits = np.iinfo(dtype)
    highest = np.nextafter(F32.type(limits.max), F32.type(0)) if dtype.itemsize > 2 else limits.max
    bounded = x.like(limits.min).at_least(x).at_most(float(highest))
    y = bounded.call("roundeven").convert(I64 if dtype == I64 else I32).convert(dtype)
    return (x > float(highest)).select(y.like(limits.max), y) if dtype.itemsize > 2 else y


def _mul(a: Value, b: Value, *, dtype: DType, shift: int, **_: Any) -> Value:
    if not shift:
        return a.convert(dtype) * b.convert(dtype)
    return ((a.convert(I64) * b.convert(I64) + (1 << (shift - 1))) >> shift).convert(dtype)


def _negate(x: Value, *, dtype: DType, input_zp: int, output_zp: int, **_: Any) -> Value:
    if dtype.kind == "f":
        return x.apply("fneg")
    if dtype.itemsize > 2:
        return 0 - x
    limits = np.iinfo(dtype)
    return (input_zp + output_zp - x.convert(I32)).at_least(limits.min).at_most(limits.max).convert(dtype)


def _shift_right(x: Value, bits: Value, *, round: bool, **_: Any) -> Value:
    if not round:
        return x >> bits
    return (x >> bits) + (bits > 0).select((x >> (bits - 1).at_least(0)) & 1, 0)


def _intdiv(a: Value, b: Value, **_: Any) -> Value:
    """TOSA leaves these two cases undefined, and the CPU would trap on them."""
    traps = b.equals(0) | b.equals(-1)
    return traps.select(a * b, a.apply("sdiv", traps.select(b.like(1), b)))


def _abs(x: Value, **_: Any) -> Value:
    return x.call("fabs") if x.dtype.kind == "f" else x.at_least(0 - x)


RULES: dict[str, Rule] = {
    "tosa.abs": _abs,
    "tosa.add": _plain(lambda a, b: a + b),
    "tosa.arithmetic_right_shift": _shift_right,
    "tosa.bitwise_and": _op("and"),
    "tosa.bitwise_not": _plain(lambda x: x ^ -1),
    "tosa.bitwise_or": _op("or"),
    "tosa.bitwise_xor": _op("xor"),
    "tosa.cast": _cast,
    "tosa.ceil": _intrinsic("ceil"),
    "tosa.clamp": _clamp,
    "tosa.clz": _intrinsic("ctlz", False),
    "tosa.equal": _plain(Value.equals),
    "tosa.erf": _plain(functions.erf),
    "tosa.exp": _plain(functions.exp),
    "tosa.floor": _intrinsic("floor"),
    "tosa.greater": _plain(lambda a, b: a > b),
    "tosa.greater_equal": _plain(lambda a, b: a >= b),
    "tosa.intdiv": _intdiv,
    "tosa.log": _plain(functions.log),
    "tosa.logical_and": _op("and"),
    "tosa.logical_left_shift": _op("shl"),
    "tosa.logical_not": _plain(lambda x: x ^ 1),
    "tosa.logical_or": _op("or"),
    "tosa.logical_right_shift": _op("lshr"),
    "tosa.logical_xor": _op("xor"),
    "tosa.maximum": maximum,
    "tosa.minimum": minimum,
    "tosa.mul": _mul,
    "tosa.negate": _negate,
    "tosa.pow": _plain(lambda x, _: x.call("sqrt")),  # only a square root gets here
    "tosa.reciprocal": _plain(lambda x: x.like(1) / x),
    "tosa.rsqrt": _plain(lambda x: x.like(1) / x.call("sqrt")),
    "tosa.select": _plain(Value.select),
    "tosa.sigmoid": _plain(functions.sigmoid),
    "tosa.sub": _plain(lambda a, b: a - b),
    "tosa.tanh": _plain(functions.tanh),
}

# Instructions for one vector, where that is far from one.
COSTS = {
    "tosa.erf": 30,
    "tosa.exp": 25,
    "tosa.intdiv": 100,
    "tosa.log": 30,
    "tosa.reciprocal": 6,
    "tosa.rescale": 10,
    "tosa.rsqrt": 12,
    "tosa.sigmoid": 30,
    "tosa.table": 12,
    "tosa.tanh": 22,
}

# How each reduction combines two values.
REDUCTIONS: dict[str, Rule] = {
    "tosa.reduce_all": RULES["tosa.logical_and"],
    "tosa.reduce_any": RULES["tosa.logical_or"],
    "tosa.reduce_max": maximum,
    "tosa.reduce_min": minimum,
    "tosa.reduce_product": _plain(lambda a, b: a * b),
    "tosa.reduce_sum": RULES["tosa.add"],
}
