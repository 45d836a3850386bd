"""What the integers of a tensor stand for, and the ops that move between grids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tosakit.passes import Tensor, tosa

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
INT8, INT16, INT32 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Grid:
    """An integer `q` stands for `(q - zero_point) * scale / gains`, where `gains` lie along the last axis."""

    scale: float
    zero_point: int
    dtype: DType
    gains: Array | None = None

    @classmethod
    def spanning(cls, low: float, high: float, dtype: DType, gains: Array | None = None) -> Grid:
        """Zero is always on the grid, and TOSA gives only int8 a zero point."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low) / 255 if dtype == INT8 else max(high, -low) / np.iinfo(dtype).max
        scale = float(np.float32(max(scale, 1e-30) if scale else 1 / np.iinfo(dtype).max))
        return cls(scale, round(-128 - low / scale) if dtype == INT8 else 0, dtype, gains)

    @property
    def steps(self) -> Array:
        """The real size of one step, in each channel if they differ."""
        return np.asarray(self.scale if self.gains is None else self.scale / self.gains)

    @property
    def reach(self) -> int:
        """The most steps that a value can lie from zero."""
        limits = np.iinfo(self.dtype)
        return max(limits.max - self.zero_point, self.zero_point - limits.min)

    def is_like(self, other: Grid) -> bool:
        """As near as a float32 and its reciprocal come."""
        is_same_kind = (self.zero_point, self.dtype) == (other.zero_point, other.dtype)
        return is_same_kind and np.allclose(self.steps, other.steps, rtol=1e-6, atol=0)

    def integers(self, real: ArrayLike) -> Array:
        limits = np.iinfo(self.dtype)
        steps = np.rint(np.asarray(real) / self.steps) + self.zero_point
        return np.asarray(np.clip(steps, limits.min, limits.max), self.dtype)

    def real(self, integers: ArrayLike) -> Array:
        return np.asarray((np.asarray(integers, np.float64) - self.zero_point) * self.steps)

    def bound(self, real: float) -> int:
        """Where a clamp's bound or a pad's value falls, in a channel that has no gain."""
        return int(Grid(self.scale, self.zero_point, self.dtype).integers(real))


class Quantized(NamedTuple):
    values: Tensor
    grid: Grid


def quantize(x: Tensor, grid: Grid) -> Tensor:
    """The sum comes first: some back ends would fuse a product and a sum after it, and round to other integers."""
    shifted = x + np.float32(grid.zero_point * grid.steps) if grid.zero_point else x
    return tosa.cast(shifted * np.float32(1 / grid.steps), grid.dtype)


def dequantize(q: Tensor, grid: Grid) -> Tensor:
    steps = tosa.cast(q, np.float32)
    return (steps - grid.zero_point if grid.zero_point else steps) * np.float32(grid.steps)


def rescale(x: Tensor, factor: ArrayLike, dtype: DType, *, input_zp: int = 0, output_zp: int = 0) -> Tensor:
    """`x` times a real number, or one for each channel."""
    bits = 15 if x.dtype.itemsize > 4 else 31
    factor = np.clip(np.asarray(factor, np.float64), 0, 2.0 ** (bits - 3))
    shift = np.minimum(bits - np.frexp(factor)[1], 62)
    multiplier = np.minimum(np.rint(np.ldexp(factor, shift)), 2**bits - 1).astype(np.int64)
    return tosa.rescale(x, multiplier, shift, dtype, input_zp=input_zp, output_zp=output_zp)


def onto(total: Tensor, unit: ArrayLike, target: Grid) -> Tensor:
    """An accumulator that counts in `unit`, on the grid `target`. Gains are the caller's to mind."""
    return rescale(total, np.divide(unit, target.scale), target.dtype, output_zp=target.zero_point)


def in_units(x: Quantized, unit: float) -> Tensor:
    """As an int32 that counts in `unit` from zero."""
    return rescale(x.values, x.grid.scale / unit, INT32, input_zp=x.grid.zero_point)


def requantize(x: Quantized, target: Grid) -> Tensor:
    if x.grid.is_like(target):
        return x.values
    factor = x.grid.steps / target.steps
    return rescale(x.values, factor, target.dtype, input_zp=x.grid.zero_point, output_zp=target.zero_point)
