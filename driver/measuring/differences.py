"""How far one array is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_RELATIVE_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-9}  # by the width of a float
_ABSOLUTE_SHARE = 1e-2  # of the relative tolerance, for values that are zero but for rounding


@dataclass(frozen=True)
class Difference:
    """`error` is the largest absolute one, and `extent` the largest finite magnitude that was expected."""

    error: float
    extent: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance

    @property
    def relative(self) -> float:
        return self.error / self.extent if self.extent else math.inf if self.error else 0.0


def difference(got: NDArray[Any], expected: NDArray[Any], tolerance: float | None = None) -> Difference:
    """Integers must be equal, and float32 within 1e-4 of the extent, unless `tolerance` gives another share of it.

    NaN agrees only with NaN, and an infinity only with itself. Another shape or dtype is an infinite error.
    """
    got, expected = np.asarray(got), np.asarray(expected)
    extent = float(np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0))
    if tolerance is not None:
        allowed = tolerance * extent
    elif expected.dtype.kind == "f":
        allowed = _RELATIVE_TOLERANCE[expected.dtype.itemsize] * (extent + _ABSOLUTE_SHARE)
    else:
        allowed = 0.0
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return Difference(math.inf, extent, allowed)
    unequal = (got != expected) & ((got == got) | (expected == expected))
    gaps = np.abs(got[unequal].astype(np.float64) - expected[unequal].astype(np.float64))
    if expected.dtype.kind != "f":
        gaps = np.maximum(gaps, 1)  # float64 cannot tell large neighbouring integers apart
    return Difference(float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0)), extent, allowed)
