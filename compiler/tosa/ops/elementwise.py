"""TOSA's elementwise ops, with NumPy's broadcasting and with numbers or arrays as operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.emit import as_tensor, const, emit, scalar_operand
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.core.sizes import broadcast_shapes
from tosakit.compiler.tosa.core.types import Shape
from tosakit.compiler.tosa.ops.layout import reshape
from tosakit.runtime.base.errors import BuildError

_BOOL, _INT8, _INT32 = np.dtype(np.bool_), np.dtype(np.int8), np.dtype(np.int32)
_KINDS = {"b": "bool", "i": "integer", "f": "float"}


def require_kind(name: str, x: Tensor, kinds: str) -> None:
    if x.dtype.kind not in kinds:
        raise BuildError(f"tosa.{name} takes {' or '.join(_KINDS[kind] for kind in kinds)} tensors, not {x}")


def pair(name: str, a: TensorLike, b: TensorLike) -> tuple[Tensor, Tensor]:
    """Two operands of one dtype: a number or an array takes the dtype of the tensor beside it."""
    left = as_tensor(a, b.dtype if isinstance(b, Tensor) else None)
    right = as_tensor(b, left.dtype)
    if left.dtype != right.dtype:
        raise BuildError(f"tosa.{name} needs operands of one type, not {left} and {right}; cast one of them")
    return left, right


def widened(x: Tensor) -> Tensor:
    """TOSA adds and compares integers only as int32."""
    return cast(x, _INT32) if x.dtype.kind != "f" and x.dtype.itemsize < 4 else x


def _aligned(name: str, *operands: Tensor) -> tuple[list[Tensor], Shape]:
    """TOSA broadcasts sizes but not ranks."""
    try:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise BuildError(f"tosa.{name} cannot broadcast {' with '.join(map(repr, operands))}") from None
    return [reshape(x, (1,) * (len(shape) - x.rank) + x.shape) for x in operands], shape


def _unary(name: str, kinds: str, *, widen: bool = False) -> Callable[[TensorLike], Tensor]:
    def build(x: TensorLike) -> Tensor:
        x = as_tensor(x)
        require_kind(name, x, kinds)
        operand = widened(x) if widen else x
        return cast(emit(name, [operand], x.shape, operand.dtype), x.dtype)

    build.__name__ = name
    return build


def _binary(
    name: str, kinds: str, *, widen: bool = False, compares: bool = False
) -> Callable[[TensorLike, TensorLike], Tensor]:
    def build(a: TensorLike, b: TensorLike) -> Tensor:
        a, b = pair(name, a, b)
        require_kind(name, a, kinds)
        operands, shape = _aligned(name, *(widened(x) if widen else x for x in (a, b)))
        if compares:
            return emit(name, operands, shape, _BOOL)
        return cast(emit(name, operands, shape, operands[0].dtype), a.dtype)

    build.__name__ = name
    return build


abs = _unary("abs", "if", widen=True)
bitwise_not = _unary("bitwise_not", "i")
ceil = _unary("ceil", "f")
clz = _unary("clz", "i")
cos = _unary("cos", "f")
erf = _unary("erf", "f")
exp = _unary("exp", "f")
floor = _unary("floor", "f")
identity = _unary("identity", "bif")
log = _unary("log", "f")
logical_not = _unary("logical_not", "b")
reciprocal = _unary("reciprocal", "f")
rsqrt = _unary("rsqrt", "f")
sigmoid = _unary("sigmoid", "f")
sin = _unary("sin", "f")
tanh = _unary("tanh", "f")

add = _binary("add", "if", widen=True)
sub = _binary("sub", "if", widen=True)
maximum = _binary("maximum", "bif", widen=True)
minimum = _binary("minimum", "bif", widen=True)
intdiv = _binary("intdiv", "i", widen=True)
pow = _binary("pow", "f")
bitwise_and = _binary("bitwise_and", "i")
bitwise_or = _binary("bitwise_or", "i")
bitwise_xor = _binary("bitwise_xor", "i")
logical_and = _binary("logical_and", "b")
logical_or = _binary("logical_or", "b")
logical_xor = _binary("logical_xor", "b")
logical_left_shift = _binary("logical_left_shift", "i")
logical_right_shift = _binary("logical_right_shift", "i")
equal = _binary("equal", "bif", widen=True, compares=True)
greater = _binary("greater", "bif", widen=True, compares=True)
greater_equal = _binary("greater_equal", "bif", widen=True, compares=True)


def mul(a: TensorLike, b: TensorLike, *, shift: int = 0) -> Tensor:
    """`a * b` in the operands' type. With `shift`, the 64-bit product of two int32 is rounded and shifted right."""
    a, b = pair("mul", a, b)
    require_kind("mul", a, "if")
    operands, shape = _aligned("mul", widened(a), widened(b))
    return cast(emit("mul", [*operands, scalar_operand(shift, _INT8)], shape, operands[0].dtype), a.dtype)


def arithmetic_right_shift(x: TensorLike, bits: TensorLike, *, round: bool = False) -> Tensor:
    x, bits = pair("arithmetic_right_shift", x, bits)
    require_kind("arithmetic_right_shift", x, "i")
    operands, shape = _aligned("arithmetic_right_shift", x, bits)
    return emit("arithmetic_right_shift", operands, shape, x.dtype, round=round)


def negate(x: Tensor, *, input_zp: int = 0, output_zp: int = 0) -> Tensor:
    require_kind("negate", x, "if")
    return emit("negate", [x, scalar_operand(input_zp, x.dtype), scalar_operand(output_zp, x.dtype)], x.shape, x.dtype)


def select(condition: TensorLike, on_true: TensorLike, on_false: TensorLike) -> Tensor:
    condition = as_tensor(condition)
    require_kind("select", condition, "b")
    operands, shape = _aligned("select", condition, *pair("select", on_true, on_false))
    return emit("select", operands, shape, operands[1].dtype)


@follows_lengths
def clamp(x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    """Limit `x` to `[low, high]`. A bound that cannot bite is left out, and with both the op is."""
    require_kind("clamp", x, "if")
    least, most = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    low = least if low is None else min(max(low, least), most)
    high = most if high is None else max(min(high, most), least)
    if low > high:
        raise BuildError(f"tosa.clamp needs low <= high, not {low} and {high}")
    if (low, high) == (least, most):
        return x
    if x.dtype.kind == "i" and x.dtype.itemsize > 2:  # TOSA clamps only int8 and int16
        x = x if low == least else maximum(x, low)
        return x if high == most else minimum(x, high)
    return emit("clamp", [x], x.shape, x.dtype, min_val=x.dtype.type(low).item(), max_val=x.dtype.type(high).item())


def cast(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """TOSA's conversion: a float rounds to the nearest even integer and saturates; an integer wraps."""
    x, dtype = as_tensor(x), types.signless(dtype)
    if types.element_name(x.dtype) == types.element_name(dtype):
        return x
    if x.dtype.kind == "f" and dtype.kind == "b":
        return logical_not(equal(x, 0))
    if x.dtype.kind == "b" and dtype.kind == "f":  # TOSA converts bool only to and from integers
        x = cast(x, _INT32)
    return emit("cast", [x], x.shape, dtype)


def table(x: Tensor, entries: TensorLike) -> Tensor:
    """Look int8 up in 256 entries, or interpolate int16 in 513 to give int32 with 7 fraction bits."""
    entries = as_tensor(entries, x.dtype)
    if (x.dtype.name, entries.shape) not in (("int8", (256,)), ("int16", (513,))):
        raise BuildError(f"tosa.table takes int8 with 256 entries or int16 with 513, not {x} with {entries}")
    return emit("table", [x, entries], x.shape, _INT8 if x.dtype == _INT8 else _INT32)


def _numbers(value: ArrayLike | Tensor) -> types.Array:
    """A rule passes on another op's operands, which are constant tensors."""
    return np.ravel(value.numpy() if isinstance(value, Tensor) else value)


def rescale(
    x: Tensor,
    multiplier: ArrayLike | Tensor,
    shift: ArrayLike | Tensor,
    dtype: DTypeLike,
    *,
    input_zp: int | Tensor = 0,
    output_zp: int | Tensor = 0,
    rounding: Literal["SINGLE_ROUND", "DOUBLE_ROUND"] = "SINGLE_ROUND",
    input_unsigned: bool = False,
    output_unsigned: bool = False,
) -> Tensor:
    """`((x - input_zp) * multiplier >> shift) + output_zp`, rounded and saturated to `dtype`.

    `multiplier` and `shift` are numbers, or one for each channel of the last axis. The multiplier
    has 32 bits, or 16 for an INT48 input.
    """
    require_kind("rescale", x, "i")
    dtype, scale32 = types.signless(dtype), not types.is_int48(x.dtype)
    multipliers, shifts = np.broadcast_arrays(_numbers(multiplier), _numbers(shift))
    if shifts.size > 1 and x.shape[-1:] != shifts.shape:
        raise BuildError(f"tosa.rescale has {shifts.size} scales for the last axis of {x}")
    if not 2 <= shifts.min() <= shifts.max() <= 62:
        raise BuildError(f"tosa.rescale shifts by 2 to 62 bits, not by {shifts.min()} to {shifts.max()}")
    if not 0 <= multipliers.min() <= multipliers.max() < 1 << (31 if scale32 else 15):
        raise BuildError(f"tosa.rescale cannot multiply {x} by {multipliers.min()} to {multipliers.max()}")
    # TOSA requires an input below 2^(shift - 1) even where it is multiplied by zero, as a dead channel's large bias is.
    shifts = np.where(multipliers == 0, np.maximum(shifts, 32), shifts)
    zero_points = [const(_numbers(zp).astype(kind), kind) for zp, kind in ((input_zp, x.dtype), (output_zp, dtype))]
    operands = [x, const(multipliers, np.int32 if scale32 else np.int16), const(shifts, _INT8), *zero_points]
    attrs: dict[str, Any] = {"scale32": scale32, "rounding_mode": rounding, "per_channel": shifts.size > 1}
    attrs |= {"input_unsigned": input_unsigned, "output_unsigned": output_unsigned}
    return emit("rescale", operands, x.shape, dtype, **attrs)
