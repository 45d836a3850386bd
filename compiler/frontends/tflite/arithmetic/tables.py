"""Functions of one quantized number, as tables."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic.fixed_point import rounding_shift
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Affine, centred, round_half_away
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array, DType
from tosakit.runtime.base.errors import UnsupportedError

Formula = Callable[[Tensor], Tensor]
RealFunction = Callable[[Array], Array]

_SEGMENTS = 512  # of an int16 table


def every_value(dtype: DType) -> Array:
    if dtype not in (np.int8, np.int16):
        raise UnsupportedError(f"quantized tensors have 8 or 16 bits here, and this one is {dtype.name}")
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype)


def look_up(x: Tensor, entries: Array) -> Tensor:
    """`entries` holds the result for each value of `x`'s type, in rising order."""
    if x.dtype == entries.dtype == np.int8:
        return tosa.table(x, entries)
    return tosa.take(entries, centred(x, np.iinfo(x.dtype).min))


def tabulated(x: Tensor, formula: Formula) -> Tensor:
    """`formula(x)`. For int8 it is evaluated now, on all 256 values."""
    return look_up(x, formula(tosa.const(every_value(x.dtype))).numpy()) if x.dtype == np.int8 else formula(x)


def dequantized_values(affine: Affine) -> Array:
    return np.asarray(affine.scale * (every_value(affine.dtype).astype(np.float32) - affine.zero_point))


def saturated(values: Array, dtype: DType) -> Array:
    return np.asarray(np.clip(np.nan_to_num(values), np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def in_float32(function: RealFunction) -> RealFunction:
    """Correctly rounded, as C's library nearly is. NumPy's own float32 functions are less so."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


def apply_real(x: Tensor, function: RealFunction, source: Affine, target: Affine) -> Tensor:
    """`function` between two quantizations: sampled at every int8 value, or interpolated for int16."""
    if x.dtype == np.int8:
        steps = round_half_away(function(dequantized_values(source)) * (1 / target.scale))
        return tosa.table(x, saturated(steps + target.zero_point, x.dtype))
    first, last = dequantized_values(source)[[0, -1]]
    steps_per_unit = 65536 / np.ptp(dequantized_values(target))
    return tosa.cast(interpolate(x, interpolation_table(function, first, last, steps_per_unit)), np.int16)


def interpolation_table(function: RealFunction, first: float, last: float, steps_per_unit: float) -> Array:
    """513 knots, each moved by half the error in the middle of its segment. Works in the precision of `first`."""
    width = (last - first) / _SEGMENTS
    knots = first + np.arange(_SEGMENTS + 1, dtype=np.result_type(first)) * width
    values, middles = function(knots) * steps_per_unit, function(knots[:-1] + width / 2) * steps_per_unit
    starts = round_half_away(values[:-1])
    error = round_half_away((values[1:] + starts) / 2) - round_half_away(middles)
    end = round_half_away(function(np.array([last])) * steps_per_unit)
    return saturated(np.append(starts - round_half_away(error / 2), end), np.dtype(np.int16))


def interpolate(x: Tensor, knots: Array) -> Tensor:
    """An int16 `x` through 513 knots, rounded to an int32."""
    slopes = np.diff(knots)  # a step that does not fit int16 wraps in LiteRT, and is illegal in TOSA
    if (slopes == np.diff(knots.astype(np.int32))).all():
        return tosa.arithmetic_right_shift(tosa.table(x, knots), 7, round=True)
    rises = (slopes[:, None] * np.arange(128) + 64) >> 7
    return tosa.cast(look_up(x, (knots[:-1, None] + rises).astype(np.int16).ravel()), np.int32)


def _sigmoid_knots() -> Array:
    """`65536 * sigmoid(i / 24)` for 256 values of `i`, placed as `interpolation_table` does, less 32768."""
    curve = 65536 / (1 + np.exp(-np.arange(513) / 48))
    starts, middles, ends = curve[:-1:2], curve[1::2], curve[2::2]
    knots = np.rint(starts + (middles - (starts + ends) / 2) / 2)[:255] - 32768
    return np.pad(knots, (0, _SEGMENTS + 1 - 255), constant_values=32767).astype(np.int16)


def _sigmoid_above_half(x: Tensor, fraction_bits: int, ceiling: int) -> Tensor:
    """`sigmoid(|x| / 24) - 1/2`, where `x` has `fraction_bits` and the result 16 more."""
    magnitude, knots = abs(x), _sigmoid_knots()
    segment = tosa.minimum(magnitude >> fraction_bits, 255)
    position = tosa.cast((segment << 7) - 32768, np.int16)  # exactly on a knot, so TOSA interpolates nothing
    start, slope = (tosa.table(position, entries) >> 7 for entries in (knots, np.append(np.diff(knots), np.int16(0))))
    rise = (start << fraction_bits) + slope * (magnitude & (1 << fraction_bits) - 1)
    return tosa.select(segment < 255, rise, ceiling << fraction_bits)


def _scaled_for_sigmoid(x: Tensor, scale: np.float32, exact_exponents: tuple[int, ...]) -> Tensor:
    """`x` in units of 1 / (3 * 4096)."""
    exponent = power_of_two(scale)
    if exponent in exact_exponents:
        return centred(x, 0) * (3 << exponent + 12)
    multiplier, shift = float(scale) * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    if not int(multiplier):  # LiteRT takes a multiplier of zero for "a power of two"
        return centred(x, 0) * np.int64(3 << shift).astype(np.int32)
    return tosa.mul(centred(x, 0), int(multiplier), shift=shift)


def logistic_int16(x: Tensor, scale: np.float32) -> Tensor:
    scaled = _scaled_for_sigmoid(x, scale, (-12,))
    above = _sigmoid_above_half(scaled, 9, 32766)
    return tosa.cast((tosa.select(scaled >= 0, above + 512, 511 - above) >> 10) + 16384, np.int16)


def tanh_int16(x: Tensor, scale: np.float32) -> Tensor:
    scaled = _scaled_for_sigmoid(x, scale, (-12, -11))
    magnitude = rounding_shift(_sigmoid_above_half(scaled, 8, 32767), 8)
    return tosa.cast(tosa.select(scaled >= 0, magnitude, -magnitude), np.int16)


def power_of_two(scale: np.float32) -> int | None:
    """The exponent, if `scale` is a power of two within LiteRT's tolerance."""
    log = float(np.log2(scale)) if scale > 0 else np.inf
    return round(log) if np.isfinite(log) and abs(log - round(log)) < 1e-3 else None
