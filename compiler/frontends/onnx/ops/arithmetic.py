"""Arithmetic, comparisons, logic, and functions of one real number."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import number
from tosakit.compiler.lowerings import integers
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import real

_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": tosa.abs,
    "Acos": real.acos,
    "Acosh": real.acosh,
    "Add": tosa.add,
    "And": tosa.logical_and,
    "Asin": real.asin,
    "Asinh": real.asinh,
    "Atan": real.atan,
    "Atanh": real.atanh,
    "BitwiseAnd": tosa.bitwise_and,
    "BitwiseNot": tosa.bitwise_not,
    "BitwiseOr": tosa.bitwise_or,
    "BitwiseXor": tosa.bitwise_xor,
    "Ceil": tosa.ceil,
    "Cos": tosa.cos,
    "Cosh": real.cosh,
    "Erf": tosa.erf,
    "Exp": tosa.exp,
    "Expm1": real.expm1,
    "Floor": tosa.floor,
    "IsNaN": real.is_nan,
    "Log": tosa.log,
    "Log1p": real.log1p,
    "Mean": lambda *terms: reduce(tosa.add, terms) / len(terms),
    "Mul": tosa.mul,
    "Neg": tosa.negate,
    "Not": tosa.logical_not,
    "Or": tosa.logical_or,
    "Reciprocal": tosa.reciprocal,
    "Round": real.round_half_even,
    "Sin": tosa.sin,
    "Sinh": real.sinh,
    "Sqrt": tosa.sqrt,
    "Sub": tosa.sub,
    "Sum": lambda *terms: reduce(tosa.add, terms),
    "Tan": real.tan,
    "Xor": tosa.logical_xor,
}
_BY_ORDER: dict[str, Callable[..., Tensor]] = {
    "Equal": tosa.equal,
    "Greater": Tensor.__gt__,
    "GreaterOrEqual": Tensor.__ge__,
    "Less": Tensor.__lt__,
    "LessOrEqual": Tensor.__le__,
    "Max": lambda *terms: reduce(tosa.maximum, terms),
    "Min": lambda *terms: reduce(tosa.minimum, terms),
}


def _of_inputs(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda node, *inputs: function(*inputs)


for _name, _function in (_PLAIN | _BY_ORDER).items():
    lowers(_name, takes="elements" if _name in _BY_ORDER else "numbers")(_of_inputs(_function))
lowers("Where", takes="elements", like=1)(_of_inputs(tosa.select))


def _divmod(node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A uint64 may look negative, so half of it is divided, which leaves the quotient short by at most one."""
    if node.dtype() != np.uint64:
        return integers.truncating_divmod(a, b)
    top = np.iinfo(np.int64).min
    short = tosa.select(b < 0, 0, integers.truncating_divmod(tosa.logical_right_shift(a, 1), b)[0] << 1)
    quotient = short + tosa.cast((a - short * b) ^ top >= b ^ top, a.dtype)
    return quotient, a - quotient * b


@lowers("Div")
def div(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        return _divmod(node, a, b)[0]
    is_rounded_next = node.operator.outputs[0] in node.scope.graph.rounded
    return real.exact_quotient(a, b) if is_rounded_next and a.constant is None and b.constant is not None else a / b


@lowers("Mod")
def mod(node: Node, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if a.dtype.kind == "f":
        return real.remainder(a, b) if fmod else real.floor_remainder(a, b)
    return (_divmod(node, a, b) if fmod or node.dtype().kind == "u" else integers.flooring_divmod(a, b))[1]


@lowers("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.kind == "f":
        return base ** tosa.cast(exponent, base.dtype)
    if exponent.dtype.kind == "f":  # which may come out a hair below a whole result
        exact = tosa.cast(base, np.float64) ** tosa.cast(exponent, np.float64)
        return (exact * (1 + 2.0**-48)).astype(base.dtype)
    return integers.power(base, tosa.cast(exponent, base.dtype))


@lowers("Sign")
def sign(node: Node, x: Tensor) -> Tensor:
    return tosa.select(x > 0, 1, tosa.select(x < 0, tosa.const(1 if node.dtype().kind == "u" else -1, x.dtype), x))


@lowers("IsInf")
def is_inf(node: Node, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (tosa.equal(x, -math.inf) & bool(detect_negative)) | (tosa.equal(x, math.inf) & bool(detect_positive))


@lowers("BitShift")
def bit_shift(node: Node, x: Tensor, bits: Tensor, *, direction: str) -> Tensor:
    if direction == "LEFT":
        return integers.shift_left(x, bits)
    require(direction == "RIGHT", f"it cannot shift to the {direction}")
    if node.dtype() != np.uint64:
        return integers.shift_right(x, bits)
    return tosa.select((bits >= 0) & (bits < 64), tosa.logical_right_shift(x, bits & 63), 0)


@lowers("Clip", takes="elements")
def clip(node: Node, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if not any(isinstance(bound, Tensor) and bound.constant is None for bound in (min, max)):
        low, high = (None if bound is None else number(bound, "bound") for bound in (min, max))
        if low is None or high is None or low <= high:
            return tosa.clamp(x, low, high)
    x = x if min is None else tosa.maximum(x, tosa.reshape(min, ()))
    return x if max is None else tosa.minimum(x, tosa.reshape(max, ()))
