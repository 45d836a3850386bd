"""Choosing a tensor's grid."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tosakit.passes.quantization.grids import INT8, Array, DType, Grid
from tosakit.passes.quantization.statistics import Statistics

_BINS = 2048
_SHARES = np.geomspace(1, 1 / 64, 97)  # of each extreme, that are tried
# Clipping counts for more than rounding: its errors have one sign, and fall on the values that say the most.
_CLIPPING_WEIGHT = 4
_HEADROOM = 2  # of int16, over the extremes that were seen


def whole_range(seen: Statistics, dtype: DType, gains: Array | None = None) -> Grid:
    low, high = _extremes(seen, gains)
    factor = 1 if dtype == INT8 else _HEADROOM
    return Grid.spanning(low * factor, high * factor, dtype, gains)


def least_error(seen: Statistics, gains: Array | None, function: Callable[[Array], Array] = np.asarray) -> Grid:
    """The int8 grid whose clipping and rounding change `function` of the tensor the least."""
    low, high = _extremes(seen, gains)
    whole = Grid.spanning(low, high, INT8, gains)
    if high - low < 1e-25:
        return whole
    rows, factors = seen.rows, np.float32(1) if gains is None else gains
    values = (rows * factors).ravel().astype(np.float64)
    counts, edges = np.histogram(values[values != 0], _BINS, (low, high))
    # The sample may have missed the rarest values, but each channel's extremes are known.
    counts = counts + np.histogram([seen.low * factors, seen.high * factors], edges)[0] * seen.share
    centres = (edges[1:] + edges[:-1]) / 2
    with np.errstate(all="ignore"):
        results = np.nan_to_num(function(centres).astype(np.float64), posinf=0, neginf=0)
    sensitivity = counts @ np.square(np.gradient(results, centres))

    def clipping(bounds: Array, beyond: np.ufunc) -> Array:
        errors = np.square(results - np.interp(bounds, centres, results)[:, None]) * beyond(centres, bounds[:, None])
        return np.asarray(errors @ counts * _CLIPPING_WEIGHT)

    lows, highs = low * _SHARES, high * _SHARES
    rounding = np.square((highs - lows[:, None]) / 255) / 12 * sensitivity
    errors = rounding + clipping(lows, np.less)[:, None] + clipping(highs, np.greater)
    at_low, at_high = np.unravel_index(errors.argmin(), errors.shape)
    chosen = Grid.spanning(float(lows[at_low]), float(highs[at_high]), INT8, gains)
    # Pixels already lie on a grid, which a narrower range would only blur.
    is_on_grid = np.abs(whole.real(whole.integers(rows)) - rows).max() < whole.steps.min() / 100
    return whole if is_on_grid and seen.calls > 1 else chosen


def _extremes(seen: Statistics, gains: Array | None) -> tuple[float, float]:
    factors = 1 if gains is None else gains
    return min(float((seen.low * factors).min()), 0.0), max(float((seen.high * factors).max()), 0.0)
