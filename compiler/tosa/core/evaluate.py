"""TOSA ops in NumPy, for folding constants at compile time.

An evaluator takes the op's operands, its attributes and the result's `dtype`, and refuses an attribute that
it does not read. The caller converts and reshapes what it returns.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tosakit.compiler.tosa.core.strict import Strict
from tosakit.compiler.tosa.core.types import Array, DType

Evaluator = Callable[..., Any]


def _plain(function: Callable[..., Any]) -> Evaluator:
    return lambda *operands: function(*operands)


def _reduction(function: Callable[..., Any]) -> Evaluator:
    return lambda x, *, axis: function(x, axis=axis)


def _extremum(propagating: np.ufunc, ignoring: np.ufunc) -> Evaluator:
    return lambda a, b, *, nan_mode="PROPAGATE": (ignoring if nan_mode == "IGNORE" else propagating)(a, b)


def _reduced_extremum(propagating: np.ufunc, ignoring: np.ufunc) -> Evaluator:
    return lambda x, *, axis, nan_mode="PROPAGATE": (ignoring if nan_mode == "IGNORE" else propagating).reduce(x, axis)


def _clamp(x: Array, *, min_val: float, max_val: float, nan_mode: str = "PROPAGATE") -> Array:
    return np.asarray(np.clip(np.fmax(x, min_val) if nan_mode == "IGNORE" else x, min_val, max_val))


def _argmax(x: Array, *, axis: int, nan_mode: str = "PROPAGATE") -> Array:
    """With IGNORE a NaN loses even to -inf, and a row of NaNs gives 0."""
    return np.asarray(np.argmax(x == np.fmax.reduce(x, axis, keepdims=True) if nan_mode == "IGNORE" else x, axis))


def _wide(x: Array) -> Array:
    """NumPy keeps one running total along every axis but the last, which drifts in a narrow float."""
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def _clz(x: Array) -> Array:
    bits = 8 * x.itemsize
    return np.asarray(sum((_unsigned(x) >> shift) == 0 for shift in range(bits)))


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _cast(x: Array, *, dtype: DType, input_unsigned: bool = False) -> Array:
    if x.dtype.kind != "f" or dtype.kind != "i":
        return _unsigned(x) if input_unsigned else x
    limits, rounded = np.iinfo(dtype), np.rint(x.astype(np.float64))
    return np.where(rounded >= limits.max, limits.max, np.maximum(rounded, limits.min).astype(dtype))


def _mul(a: Array, b: Array, shift: Array, *, dtype: DType) -> Array:
    if dtype.kind == "f":
        return np.asarray(a * b)
    bits = int(shift.item())
    return np.asarray((a.astype(np.int64) * b + (1 << bits >> 1)) >> bits)


def _negate(x: Array, input_zp: Array, output_zp: Array, *, dtype: DType) -> Array:
    if dtype.kind == "f" or dtype.itemsize > 2:
        return -x
    return np.clip(input_zp.item() + output_zp.item() - x.astype(np.int32), np.iinfo(dtype).min, np.iinfo(dtype).max)


def _shift_right(x: Array, bits: Array, *, round: bool) -> Array:
    return np.asarray((x >> bits) + (round & (bits > 0) & ((x >> np.maximum(bits - 1, 0)) & 1)))


def _table(x: Array, table: Array) -> Array:
    wide, entries = x.astype(np.int32), table.astype(np.int32)
    if x.dtype == np.int8:
        return np.asarray(entries[wide + 128])
    position = (wide + 32768) >> 7
    return np.asarray((entries[position] << 7) + (entries[position + 1] - entries[position]) * (wide & 127))


def _rescale(
    x: Array,
    multiplier: Array,
    shift: Array,
    input_zp: Array,
    output_zp: Array,
    *,
    dtype: DType,
    input_unsigned: bool,
    output_unsigned: bool,
    rounding_mode: str,
    scale32: bool,
    per_channel: bool,
) -> Array:
    """The multiplier's type and size already say what `scale32` and `per_channel` do."""
    if input_unsigned:
        x, input_zp = _unsigned(x), _unsigned(input_zp)
    if output_unsigned:
        output_zp, dtype = _unsigned(output_zp), np.dtype(f"u{dtype.itemsize}")
    value, bits = x.astype(np.int64) - input_zp.item(), shift.astype(np.int64)
    bias = 1 << (bits - 1)
    if rounding_mode == "DOUBLE_ROUND":
        bias = bias + np.where(bits > 31, np.where(value >= 0, 1 << 30, -(1 << 30)), 0)
    scaled = ((value * multiplier + bias) >> bits) + output_zp.item()
    return np.asarray(np.clip(scaled, np.iinfo(dtype).min, np.iinfo(dtype).max))


def _matmul(a: Array, b: Array, a_zp: Array, b_zp: Array, *, dtype: DType) -> Array:
    return np.asarray((a.astype(dtype) - a_zp.item()) @ (b.astype(dtype) - b_zp.item()))


def _scatter(values: Array, rows: Array, updates: Array) -> Array:
    result = values.copy()
    result[np.arange(len(values))[:, None], np.clip(rows, 0, values.shape[1] - 1)] = updates
    return result


def _slice(x: Array, start: Array, size: Array) -> Array:
    return x[tuple(slice(first, first + count) for first, count in zip(start, size, strict=True))]


_EVALUATORS: dict[str, Evaluator] = {
    "abs": _plain(np.abs),
    "add": _plain(np.add),
    "argmax": _argmax,
    "arithmetic_right_shift": _shift_right,
    "bitwise_and": _plain(np.bitwise_and),
    "bitwise_not": _plain(np.invert),
    "bitwise_or": _plain(np.bitwise_or),
    "bitwise_xor": _plain(np.bitwise_xor),
    "cast": _cast,
    "ceil": _plain(np.ceil),
    "clamp": _clamp,
    "clz": _clz,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "cos": _plain(np.cos),
    "equal": _plain(np.equal),
    "erf": _plain(np.vectorize(math.erf, otypes=[np.float64])),
    "exp": _plain(np.exp),
    "floor": _plain(np.floor),
    "gather": _plain(lambda x, rows: np.take_along_axis(x, np.clip(rows, 0, x.shape[1] - 1)[..., None], 1)),
    "greater": _plain(np.greater),
    "greater_equal": _plain(np.greater_equal),
    "identity": _plain(np.asarray),
    "intdiv": _plain(lambda a, b: (a - np.fmod(a, b)) // b),
    "log": _plain(np.log),
    "logical_and": _plain(np.logical_and),
    "logical_left_shift": _plain(np.left_shift),
    "logical_not": _plain(np.logical_not),
    "logical_or": _plain(np.logical_or),
    "logical_right_shift": _plain(lambda x, bits: _unsigned(x) >> _unsigned(bits)),
    "logical_xor": _plain(np.logical_xor),
    "matmul": _matmul,
    "maximum": _extremum(np.maximum, np.fmax),
    "minimum": _extremum(np.minimum, np.fmin),
    "mul": _mul,
    "negate": _negate,
    "pad": _plain(lambda x, padding, value: np.pad(x, padding.reshape(-1, 2), constant_values=value.item())),
    "pow": lambda x, exponent: np.where(np.all(exponent == 0.5), np.sqrt(x), np.power(x, exponent)),
    "reciprocal": _plain(np.reciprocal),
    "reduce_all": _reduction(np.all),
    "reduce_any": _reduction(np.any),
    "reduce_max": _reduced_extremum(np.maximum, np.fmax),
    "reduce_min": _reduced_extremum(np.minimum, np.fmin),
    "reduce_product": lambda x, *, axis: _wide(x).prod(axis),
    "reduce_sum": lambda x, *, axis: _wide(x).sum(axis),
    "rescale": _rescale,
    "reshape": _plain(lambda x, shape: x),
    "reverse": _reduction(np.flip),
    "rsqrt": _plain(lambda x: 1 / np.sqrt(x.astype(np.float64))),
    "scatter": _plain(_scatter),
    "select": _plain(np.where),
    "sigmoid": _plain(lambda x: 1 / (1 + np.exp(-x.astype(np.float64)))),
    "sin": _plain(np.sin),
    "slice": _slice,
    "sub": _plain(np.subtract),
    "table": _table,
    "tanh": _plain(np.tanh),
    "tile": _plain(np.tile),
    "transpose": lambda x, *, perms: x.transpose(perms),
}
EVALUATORS = {name: Strict(f"tosa.{name}", evaluator) for name, evaluator in _EVALUATORS.items()}
