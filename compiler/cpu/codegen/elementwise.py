"""TOSA's elementwise ops on vectors. Each rule takes the operands, then by name the attributes that it reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler.cpu.codegen import functions
from tosakit.compiler.cpu.codegen.value import BOOL, F16, F32, I32, I64, Value
from tosakit.compiler.tosa.core.strict import Strict
from tosakit.compiler.tosa.core.types import DType

Rule = Callable[..., Value]


def _op(name: str) -> Rule:
    return lambda first, *others: first.apply(name, *others)


def _intrinsic(name: str, *flags: bool) -> Rule:
    return lambda x: x.call(name, flags=[x.code.constant(flag, BOOL) for flag in flags])


def maximum(a: Value, b: Value, *, nan_mode: str = "PROPAGATE") -> Value:
    return _with_nans(a.at_least(b), a, b, nan_mode)


def minimum(a: Value, b: Value, *, nan_mode: str = "PROPAGATE") -> Value:
    return _with_nans(a.at_most(b), a, b, nan_mode)


def _with_nans(result: Value, a: Value, b: Value, nan_mode: str) -> Value:
    """`result` already has the NaNs of `a` and lacks those of `b`."""
    if a.dtype.kind != "f":
        return result
    decisive = a if nan_mode == "IGNORE" else b
    return decisive.compare("uno", decisive).select(b, result)


def _clamp(x: Value, *, min_val: float, max_val: float, nan_mode: str = "PROPAGATE") -> Value:
    if nan_mode == "IGNORE":
        return x.like(min_val).at_least(x).at_most(max_val)
    x = x if min_val == -np.inf else x.at_least(min_val)
    return x if max_val == np.inf else x.at_most(max_val)


def _cast(x: Value, *, dtype: DType, input_unsigned: bool = False) -> Value:
    if x.dtype.kind != "f" or dtype.kind != "i":
        return x.convert(dtype, unsigned=input_unsigned)
    x, limits = x.convert(F32) if x.dtype == F16 else x, np.iinfo(dtype)
    highest = x.dtype.type(limits.max)
    highest = highest if int(highest) == limits.max else np.nextafter(highest, x.dtype.type(0))
    bounded = x.like(limits.min).at_least(x).at_most(float(highest))
    y = bounded.call("roundeven").convert(I64 if dtype == I64 else I32).convert(dtype)
    return (x > float(highest)).select(y.like(limits.max), y) if dtype.itemsize > 2 else y


def _mul(a: Value, b: Value, *, dtype: DType, shift: int) -> Value:
    if not shift:
        return a.convert(dtype) * b.convert(dtype)
    return ((a.convert(I64) * b.convert(I64) + (1 << (shift - 1))) >> shift).convert(dtype)


def _negate(x: Value, *, dtype: DType, input_zp: int, output_zp: int) -> Value:
    if dtype.kind == "f":
        return x.apply("fneg")
    if dtype.itemsize > 2:
        return 0 - x
    limits = np.iinfo(dtype)
    return (input_zp + output_zp - x.convert(I32)).at_least(limits.min).at_most(limits.max).convert(dtype)


def _logical_shift(instruction: str) -> Rule:
    """TOSA leaves a shift by the width or more undefined. In LLVM it would be poison, and spoil other results."""
    return lambda x, bits: bits.within(8 * x.dtype.itemsize).select(x.apply(instruction, bits), 0)


def _shift_right(x: Value, bits: Value, *, round: bool) -> Value:
    def shifted(count: Value) -> Value:
        return x >> count.call("umin", 8 * x.dtype.itemsize - 1)

    return shifted(bits) + (bits > 0).select(shifted(bits - 1) & 1, 0) if round else shifted(bits)


def _intdiv(a: Value, b: Value) -> Value:
    """TOSA leaves these two cases undefined, and the CPU would trap on them."""
    traps = b.equals(0) | b.equals(-1)
    return traps.select(a * b, a.apply("sdiv", traps.select(b.like(1), b)))


def _abs(x: Value) -> Value:
    return x.call("fabs") if x.dtype.kind == "f" else x.at_least(0 - x)


_RULES: dict[str, Rule] = {
    "tosa.abs": _abs,
    "tosa.add": lambda a, b: a + b,
    "tosa.arithmetic_right_shift": _shift_right,
    "tosa.bitwise_and": _op("and"),
    "tosa.bitwise_not": lambda x: x ^ -1,
    "tosa.bitwise_or": _op("or"),
    "tosa.bitwise_xor": _op("xor"),
    "tosa.cast": _cast,
    "tosa.ceil": _intrinsic("ceil"),
    "tosa.clamp": _clamp,
    "tosa.clz": _intrinsic("ctlz", False),
    "tosa.cos": lambda x: functions.sine(x, 0.5),
    "tosa.equal": Value.equals,
    "tosa.erf": functions.erf,
    "tosa.exp": functions.exp,
    "tosa.floor": _intrinsic("floor"),
    "tosa.greater": lambda a, b: a > b,
    "tosa.greater_equal": lambda a, b: a >= b,
    "tosa.intdiv": _intdiv,
    "tosa.log": functions.log,
    "tosa.logical_and": _op("and"),
    "tosa.logical_left_shift": _logical_shift("shl"),
    "tosa.logical_not": lambda x: x ^ 1,
    "tosa.logical_or": _op("or"),
    "tosa.logical_right_shift": _logical_shift("lshr"),
    "tosa.logical_xor": _op("xor"),
    "tosa.maximum": maximum,
    "tosa.minimum": minimum,
    "tosa.mul": _mul,
    "tosa.negate": _negate,
    "tosa.pow": functions.power,
    "tosa.reciprocal": lambda x: x.like(1) / x,
    "tosa.rsqrt": lambda x: x.like(1) / x.call("sqrt"),
    "tosa.select": Value.select,
    "tosa.sigmoid": functions.sigmoid,
    "tosa.sin": functions.sine,
    "tosa.sub": lambda a, b: a - b,
    "tosa.tanh": functions.tanh,
    "tosakit.bitcast": lambda x, *, dtype: x.bitcast(dtype),
    "tosakit.divide": lambda a, b: a / b,
    "tosakit.remainder": functions.remainder,
    "exp_of_negative": functions.exp_of_negative,
    "sqrt": lambda x, _: x.call("sqrt"),  # a power whose exponent is 1/2
}
RULES = {name: Strict(name, rule) for name, rule in _RULES.items()}

# These are written for float32. In float64 they are rewritten as series before they get here.
FLOAT32_ONLY = {f"tosa.{name}" for name in ("cos", "erf", "exp", "log", "pow", "sigmoid", "sin", "tanh")}

# Instructions for one vector, where that is far from one.
COSTS = {
    "exp_of_negative": 25,
    "tosa.cos": 40,
    "tosa.erf": 30,
    "tosa.exp": 25,
    "tosa.intdiv": 100,
    "tosa.log": 30,
    "tosa.pow": 90,
    "tosa.reciprocal": 6,
    "tosa.rescale": 10,
    "tosa.rsqrt": 12,
    "tosa.sigmoid": 30,
    "tosa.sin": 40,
    "tosa.table": 12,
    "tosa.tanh": 22,
    "tosakit.divide": 6,
    "tosakit.remainder": 100,
}

# How each reduction combines two values.
REDUCTIONS = {
    "tosa.reduce_all": RULES["tosa.logical_and"],
    "tosa.reduce_any": RULES["tosa.logical_or"],
    "tosa.reduce_max": RULES["tosa.maximum"],
    "tosa.reduce_min": RULES["tosa.minimum"],
    "tosa.reduce_product": Strict("tosa.reduce_product", lambda a, b: a * b),
    "tosa.reduce_sum": RULES["tosa.add"],
}


def combiner(name: str, attrs: Mapping[str, Any]) -> Callable[[Value, Value], Value]:
    """For a reduction with these attributes. The caller sees to the axis."""
    return partial(REDUCTIONS[name], **{key: value for key, value in attrs.items() if key != "axis"})
