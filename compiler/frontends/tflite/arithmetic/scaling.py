"""Multiplying integers by a real number, and moving between quantizations."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array, DType, is_int48
from tosakit.runtime.base.errors import UnsupportedError

Rounding = Literal["SINGLE_ROUND", "DOUBLE_ROUND"]

# RESCALE shifts by 2 to 62 bits, which is 31 less the exponent.
_MIN_EXPONENT, _MAX_EXPONENT = -31, 29


@dataclass(frozen=True)
class Affine:
    """One tensor's quantization: an integer `q` of `dtype` stands for `scale * (q - zero_point)`.

    The scale stays float32, so that a formula rounds where LiteRT's does.
    """

    scale: np.float32
    zero_point: int
    dtype: DType


def round_half_away(x: ArrayLike) -> Array:
    """C's `round`."""
    fraction, whole = np.modf(x)
    return np.asarray(whole + np.trunc(2 * fraction))


@dataclass(frozen=True)
class Multiplier:
    """`mantissa * 2 ** (exponent - 31)`: one number, or one for each channel."""

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, real: ArrayLike) -> Multiplier:
        """As in LiteRT, what is too small to move any int32 becomes zero. So does a division by a scale of zero."""
        real = np.nan_to_num(np.asarray(real, np.float64), nan=0, posinf=0, neginf=0)
        if (real < 0).any():
            raise UnsupportedError("a quantization scale is negative; convert the model again")
        fraction, exponent = np.frexp(real)
        mantissa = round_half_away(fraction * 2**31).astype(np.int64)
        carry = mantissa >> 31
        return cls(mantissa >> carry, exponent + carry).within_range()

    def within_range(self) -> Multiplier:
        vanishes = self.exponent < _MIN_EXPONENT
        exponent = np.where(vanishes, 0, np.minimum(self.exponent, _MAX_EXPONENT))
        return Multiplier(np.where(vanishes, 0, self.mantissa), exponent)

    def shifted(self, bits: int) -> Multiplier:
        """Times `2 ** bits`."""
        return replace(self, exponent=self.exponent + bits).within_range()

    @property
    def mantissa16(self) -> Array:
        """The top 16 bits, which are all that LiteRT applies to an accumulator wider than int32."""
        return np.asarray(np.minimum((self.mantissa + (1 << 15)) >> 16, 0x7FFF))


def centred(x: Tensor, zero_point: int) -> Tensor:
    """`x - zero_point` as int32."""
    wide = tosa.cast(x, np.int32)
    return wide - zero_point if zero_point else wide


def saturate(x: Tensor, dtype: DTypeLike, zero_point: int = 0) -> Tensor:
    """The int32 `x + zero_point`, limited to `dtype`."""
    limits = np.iinfo(np.dtype(dtype).name)
    return tosa.cast(tosa.clamp(x + zero_point if zero_point else x, limits.min, limits.max), dtype)


def multiply(
    x: Tensor,
    multiplier: Multiplier,
    dtype: DTypeLike = np.int32,
    *,
    input_zp: int = 0,
    output_zp: int = 0,
    rounding: Rounding = "DOUBLE_ROUND",
) -> Tensor:
    """LiteRT's fixed-point product `(x - input_zp) * multiplier + output_zp`, saturated to `dtype`."""
    if input_zp and not _rescale_takes(input_zp, x.dtype):
        x, input_zp = centred(x, input_zp), 0
    if output_zp and not _rescale_takes(output_zp, np.dtype(dtype)):
        return saturate(multiply(x, multiplier, input_zp=input_zp, rounding=rounding), dtype, output_zp)
    mantissa, shift = multiplier.mantissa, 31 - multiplier.exponent
    if is_int48(x.dtype):
        mantissa, shift, rounding = multiplier.mantissa16, np.maximum(shift - 16, 2), "SINGLE_ROUND"
    if shift.max() <= 31:  # the two roundings agree, and the single one needs no extension of TOSA
        rounding = "SINGLE_ROUND"
    if np.ptp(mantissa) == 0 and np.ptp(shift) == 0:
        mantissa, shift = np.max(mantissa), np.max(shift)
    return tosa.rescale(x, mantissa, shift, dtype, input_zp=input_zp, output_zp=output_zp, rounding=rounding)


def _rescale_takes(zero_point: int, dtype: DType) -> bool:
    return dtype == np.int8 and -128 <= zero_point <= 127


def requantize(x: Tensor, source: Affine, target: Affine) -> Tensor:
    """The same real numbers in another quantization."""
    if source == target:
        return x
    multiplier = Multiplier.of(np.float64(source.scale) / target.scale)
    return multiply(x, multiplier, target.dtype, input_zp=source.zero_point, output_zp=target.zero_point)


def clamp_real(x: Tensor, affine: Affine, low: float, high: float) -> Tensor:
    """Limit quantized `x` to what stands for `[low, high]`."""
    bounds = round_half_away(np.array([low, high], np.float32) / affine.scale)
    return tosa.clamp(x, *(np.nan_to_num(bounds, nan=0) + np.float64(affine.zero_point)).tolist())
