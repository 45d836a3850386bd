"""Smooth functions of a fraction in int32 arithmetic, which needs no extension of TOSA as an int16 table does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tosakit.passes import Tensor, tosa
from tosakit.passes.quantization.grids import Array

FRACTION = 15  # bits


def fitted(function: Callable[[Array], Array], degree: int, start: float = 0) -> list[float]:
    """The coefficients on [start, 1], from the constant on."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, (start, 1))
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def polynomial(x: Tensor, coefficients: Sequence[float], bits: int) -> Tensor:
    """Of a fraction `x`. The result has `bits` fraction bits."""
    *lower, y = (tosa.const(round(c * 2**bits)) for c in coefficients)
    for coefficient in reversed(lower):
        y = tosa.mul(x, y, shift=FRACTION) + coefficient
    return y
