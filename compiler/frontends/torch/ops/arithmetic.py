"""Arithmetic, comparisons, logic and conversions, with torch's promotion of dtypes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, convert, lowers
from tosakit.compiler.frontends.torch.values import numpy_dtype, working_dtype
from tosakit.compiler.lowerings import integers
from tosakit.compiler.tosa import Tensor, TensorLike
from tosakit.compiler.tosa.ops import real

Binary = Callable[[Tensor, Tensor], Tensor]


def _scaled(call: Call, x: TensorLike, alpha: float) -> Tensor:
    return call.promote(x) if alpha == 1 else _multiply(call.promote(x), call.promote(alpha))


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return a & b if a.dtype.kind == "b" else a * b


@lowers("add")
def add(call: Call, a: Tensor, b: TensorLike, alpha: float = 1) -> Tensor:
    a, b = call.promote(a), _scaled(call, b, alpha)
    return a | b if call.dtype.kind == "b" else a + b


@lowers("sub")
def sub(call: Call, a: Tensor, b: TensorLike, alpha: float = 1) -> Tensor:
    return call.promote(a) - _scaled(call, b, alpha)


@lowers("rsub")
def rsub(call: Call, a: Tensor, b: TensorLike, alpha: float = 1) -> Tensor:
    return call.promote(b) - _scaled(call, a, alpha)


def _flooring_divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.dtype.kind == "f":
        return real.floor_quotient(a, b), real.floor_remainder(a, b)
    return integers.flooring_divmod(a, b)


@lowers("div", "true_divide")
def div(call: Call, a: Tensor, b: TensorLike, *, rounding_mode: str | None = None) -> Tensor:
    exact = call.is_rounded_next or a.dtype.kind != "f"  # whole numbers are expected to divide evenly
    a, b = call.promote(a), call.promote(b)
    if rounding_mode == "floor":
        return _flooring_divmod(a, b)[0]
    if rounding_mode == "trunc":
        return tosa.trunc(real.exact_quotient(a, b)) if a.dtype.kind == "f" else integers.truncating_divmod(a, b)[0]
    return real.exact_quotient(a, b) if exact else a / b


@lowers("pow")
def power(call: Call, base: TensorLike, exponent: TensorLike) -> Tensor:
    base, exponent = call.promote(base), call.promote(exponent)
    if call.dtype.kind == "f" and exponent.constant is None:
        return tosa.select(tosa.equal(exponent, 0) | tosa.equal(base, 1), 1, base**exponent)  # TOSA has no 0 ** 0
    if call.dtype.kind == "f" or (exponent.size == 1 and exponent.constant is not None and 0 <= exponent.numpy() < 16):
        return base ** (exponent.reshape(()) if exponent.size == 1 else exponent)
    return integers.power(base, exponent)


_BINARY: dict[str, Binary] = {
    "mul": _multiply,
    "floor_divide": lambda a, b: _flooring_divmod(a, b)[0],
    "remainder": lambda a, b: _flooring_divmod(a, b)[1],
    "fmod": lambda a, b: real.remainder(a, b) if a.dtype.kind == "f" else integers.truncating_divmod(a, b)[1],
    "maximum": tosa.maximum,
    "minimum": tosa.minimum,
    "clamp_min": tosa.maximum,
    "clamp_max": tosa.minimum,
    "fmax": lambda a, b: tosa.select(real.is_nan(b) | (a > b), a, b),
    "fmin": lambda a, b: tosa.select(real.is_nan(b) | (a < b), a, b),
    "copysign": lambda a, b: real.negated_where(real.has_sign_bit(b), abs(a)),
    "hypot": real.hypot,
    "bitwise_and": Tensor.__and__,
    "bitwise_or": Tensor.__or__,
    "bitwise_xor": Tensor.__xor__,
    "bitwise_left_shift": integers.shift_left,
    "bitwise_right_shift": integers.shift_right,
    "__lshift__": integers.shift_left,
    "__rshift__": integers.shift_right,
    "logical_and": Tensor.__and__,
    "logical_or": Tensor.__or__,
    "logical_xor": Tensor.__xor__,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": tosa.abs,
    "neg": tosa.negate,
    "bitwise_not": Tensor.__invert__,
    "logical_not": Tensor.__invert__,
    "sign": lambda x: x if x.dtype.kind == "b" else tosa.cast(x > 0, x.dtype) - tosa.cast(x < 0, x.dtype),
    "relu": lambda x: tosa.clamp(x, 0),
    "relu6": lambda x: tosa.clamp(x, 0, 6),
}
_COMPARISONS: dict[str, Binary] = {
    "eq": tosa.equal,
    "ne": lambda a, b: ~tosa.equal(a, b),
    "gt": Tensor.__gt__,
    "ge": Tensor.__ge__,
    "lt": Tensor.__lt__,
    "le": Tensor.__le__,
}


def register_promoting(table: dict[str, Any]) -> None:
    """Ops whose operands are all converted to the result's dtype."""
    for name, function in table.items():
        lowers(name)(lambda call, *operands, function=function: function(*map(call.promote, operands)))


def _comparison(compare: Binary) -> Callable[..., Tensor]:
    def lower(call: Call, *operands: TensorLike) -> Tensor:
        common = torch.result_type(*call.operands)
        rounded = [x if isinstance(x, Tensor) else np.asarray(x).astype(numpy_dtype(common)) for x in operands]
        return compare(*(convert(x, working_dtype(common)) for x in rounded))

    return lower


register_promoting(_BINARY | _UNARY)
for _name, _compare in _COMPARISONS.items():
    lowers(_name)(_comparison(_compare))
lowers("isnan")(lambda call, x: real.is_nan(x))
lowers("signbit")(lambda call, x: real.has_sign_bit(x))


@lowers("clamp", "hardtanh")
def clamp(call: Call, x: Tensor, low: TensorLike | None, high: TensorLike | None) -> Tensor:
    x = call.promote(x)
    bounds: list[Any] = [low, high]
    if not any(isinstance(bound, Tensor) for bound in bounds) and (None in bounds or bounds[0] <= bounds[1]):
        return tosa.clamp(x, *bounds)
    x = x if low is None else tosa.maximum(x, call.promote(low))
    return x if high is None else tosa.minimum(x, call.promote(high))


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(call: Call, condition: Tensor, a: TensorLike, b: TensorLike) -> Tensor:
    return tosa.select(tosa.cast(condition, bool), call.promote(a), call.promote(b))


@lowers("masked_fill")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: TensorLike) -> Tensor:
    return where(call, mask, value, x)


@lowers("_to_copy", "prims::convert_element_type")
def to(call: Call, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return call.promote(x)


@lowers("copy", "fill")
def overwrite(call: Call, x: Tensor, source: TensorLike, non_blocking: bool = False) -> Tensor:
    return call.promote(source)
