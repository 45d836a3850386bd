"""Resizing images at LiteRT's sample positions: as `tosa.resize` where that samples the same, else by gathers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic.fixed_point import rounding_shift
from tosakit.compiler.frontends.tflite.arithmetic.scaling import centred, round_half_away
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.ops import real

_UNIT_BITS = 10  # of LiteRT's integer sample positions
_UNIT = 1 << _UNIT_BITS


@dataclass(frozen=True)
class Grid:
    """Output `i` of `count` samples the `size` inputs at `(i * step + offset) / unit`."""

    size: int
    count: int
    unit: int
    step: int
    offset: int

    @property
    def numerators(self) -> Array:
        return np.arange(self.count) * self.step + self.offset

    @property
    def fits_tosa(self) -> bool:
        border = self.numerators[-1] - (self.size - 1) * self.unit
        ratios = 0 < self.step < 16 * self.unit and self.unit <= min(2048, 256 * self.step)
        edges = -self.unit <= self.offset < 16 * self.unit and -16 * self.unit <= border < self.unit
        return bool(ratios and edges and max(self.size, self.count) < 16384)


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a resize."""

    size: int
    count: int
    align_corners: bool
    half_pixel: bool

    @property
    def ratio(self) -> tuple[int, int]:
        return (self.size - 1, self.count - 1) if self.align_corners and self.count > 1 else (self.size, self.count)

    @property
    def centres(self) -> Array:
        """In float32, as LiteRT computes them."""
        step, unit = np.array(self.ratio, np.float32)
        return np.asarray((np.arange(self.count, dtype=np.float32) + 0.5 * self.half_pixel) * (step / unit))

    @property
    def positions(self) -> Array:
        return self.centres - 0.5 * self.half_pixel

    @property
    def varies(self) -> bool:
        return sizes.varies(self.size, self.count)

    def centres_in_call(self) -> Tensor:
        """As `centres`, for sizes that are known only then."""
        shrunk = sizes.is_positive(self.count - 1) * self.align_corners
        step, unit = (tosa.const(n - shrunk, np.float32) for n in (self.size, self.count))
        ratio = real.exact_quotient(step, unit)
        return (tosa.cast(tosa.arange(self.count), np.float32) + 0.5 * self.half_pixel) * ratio

    def grid(self, *, back_half: bool) -> Grid:
        """The exact centres, moved back by half a pixel if asked."""
        step, unit = self.ratio
        return _simplest(Grid(self.size, self.count, 2 * unit, 2 * step, step * self.half_pixel - unit * back_half))

    def integer_grid(self) -> Grid:
        numerator, denominator = self.ratio
        step = (_UNIT * numerator + denominator // 2) // denominator
        return Grid(self.size, self.count, _UNIT, step, (step // 2 - _UNIT // 2) * self.half_pixel)


def _simplest(grid: Grid) -> Grid:
    step = grid.step if grid.count > 1 else grid.unit
    divisor = math.gcd(grid.unit, step, grid.offset)
    return Grid(grid.size, grid.count, grid.unit // divisor, step // divisor, grid.offset // divisor)


def _resize(x: Tensor, rows: Grid, columns: Grid, mode: Literal["BILINEAR", "NEAREST_NEIGHBOR"]) -> Tensor:
    scale = (rows.unit, rows.step, columns.unit, columns.step)
    return tosa.resize(x, (rows.count, columns.count), scale, (rows.offset, columns.offset), mode=mode)


def _pick(x: Tensor, indices: Array, axis: int) -> Tensor:
    return x if np.array_equal(indices, np.arange(x.shape[axis])) else tosa.take(x, indices.astype(np.int32), axis)


def nearest(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    if any(axis.varies for axis in axes):
        for index, axis in enumerate(axes, 1):
            below = tosa.floor(centres := axis.centres_in_call())
            sources = tosa.select(centres - below >= 0.5, below + 1, below) if axis.align_corners else below
            x = tosa.take(x, tosa.cast(sources, np.int32), index)
        return x
    grids = [axis.grid(back_half=not axis.align_corners) for axis in axes]
    wanted = [
        np.minimum((round_half_away if axis.align_corners else np.floor)(axis.centres), axis.size - 1) for axis in axes
    ]
    sampled = [np.clip((2 * grid.numerators + grid.unit) // (2 * grid.unit), 0, grid.size - 1) for grid in grids]
    legal = x.dtype.name in ("float32", "int8", "int16") and all(grid.fits_tosa for grid in grids)
    if legal and all(map(np.array_equal, wanted, sampled)):
        return _resize(x, grids[0], grids[1], "NEAREST_NEIGHBOR")
    return _pick(_pick(x, wanted[0], 1), wanted[1], 2)


def _neighbours(x: Tensor, positions: Array, axis: int) -> tuple[Tensor, Tensor, Array]:
    """The samples before and after each position, and the weight of the latter."""
    before, after = (np.clip(nearby(positions), 0, x.shape[axis] - 1) for nearby in (np.floor, np.ceil))
    return _pick(x, before, axis), _pick(x, after, axis), (positions - before).reshape(-1, *[1] * (3 - axis))


def bilinear_float(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    if any(axis.varies for axis in axes):
        for index, axis in enumerate(axes, 1):
            positions = axis.centres_in_call() - 0.5 * axis.half_pixel
            before, after = (tosa.take(x, tosa.cast(to(positions), np.int32), index) for to in (tosa.floor, tosa.ceil))
            share = tosa.cast(positions - tosa.floor(positions), x.dtype).reshape(-1, *[1] * (3 - index))
            x = before * (1 - share) + after * share
        return x
    rows, columns = (axis.grid(back_half=axis.half_pixel) for axis in axes)
    if rows.fits_tosa and columns.fits_tosa:
        return _resize(x, rows, columns, "BILINEAR")
    for index, axis in enumerate(axes, 1):
        before, after, weight = _neighbours(x, axis.positions, index)
        x = before * (1 - weight) + after * weight
    return x


def bilinear_signed(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """LiteRT's int8 and int16 kernel: positions with 10 fraction bits, and ties rounded away from zero."""
    rows, columns = (_simplest(axis.integer_grid()) for axis in axes)
    if x.dtype == np.int8 and rows.fits_tosa and columns.fits_tosa:
        bits = (rows.unit * columns.unit).bit_length() - 1
        return tosa.cast(rounding_shift(_resize(x, rows, columns, "BILINEAR"), bits), x.dtype)
    above, below, down = _neighbours(x, rows.numerators / rows.unit, 1)
    left, right, across = _neighbours(_blend(above, below, down), columns.numerators / columns.unit, 2)
    # The sum has 20 fraction bits, too many beside int16, so its lowest ten are blended apart.
    high = _blend(left >> _UNIT_BITS, right >> _UNIT_BITS, across)
    low = _blend(left & _UNIT - 1, right & _UNIT - 1, across)
    negative = (high + (low >> _UNIT_BITS)) >> 31
    return tosa.cast(tosa.arithmetic_right_shift(high + ((low + negative) >> _UNIT_BITS), 10, round=True), x.dtype)


def _blend(before: Tensor, after: Tensor, weight: Array) -> Tensor:
    steps = (np.clip(weight, 0, 1) * _UNIT).astype(np.int32)
    return centred(before, 0) * (_UNIT - steps) + centred(after, 0) * steps


def bilinear_unsigned(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """LiteRT's uint8 kernel, on values shifted to int8. It blends in float32, and rounds ties up."""
    rows, columns = (axis.grid(back_half=axis.half_pixel) for axis in axes)
    units = rows.unit * columns.unit
    if rows.fits_tosa and columns.fits_tosa and units.bit_count() == 1 and units <= 1 << 14:  # float32 is exact
        total = _resize(x, rows, columns, "BILINEAR")
        return tosa.cast(tosa.arithmetic_right_shift(total, units.bit_length() - 1, round=True), np.int8)
    above, below, down = _neighbours(x, axes[0].positions, 1)
    (top_left, top_right, across), (bottom_left, bottom_right, _) = (
        _neighbours((tosa.cast(row, np.float32) + 128) * weight, axes[1].positions, 2)
        for row, weight in ((above, 1 - down), (below, down))
    )
    products = top_left * (1 - across), bottom_left * (1 - across), top_right * across, bottom_right * across
    # The clamp never bites. It keeps each product from being fused into the sum, which would round otherwise.
    first, second, third, fourth = (tosa.clamp(product, -1024, 1024) for product in products)
    return tosa.cast(tosa.floor(first + second + third + fourth + 0.5) - 128, np.int8)
