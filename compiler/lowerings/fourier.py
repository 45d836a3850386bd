"""The discrete Fourier transform, of any length.

TOSA's FFT ops take only powers of two, and IREE computes a sine for every term of them. Matrix products
are far quicker.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime.base import limits

# Up to this length one matrix product beats the transposes of a factored transform, and its matrix is small.
_DIRECT_LENGTH = 512
_FOLDED_LENGTH = 128  # from here on, halving the matrices is worth a pass over the signal


@dataclass(frozen=True)
class Complex:
    """`imag` is None where it is known to be zero, which halves the work."""

    real: Tensor
    imag: Tensor | None = None

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.real, tosa.full(self.real.shape, 0, self.real.dtype) if self.imag is None else self.imag

    def map(self, linear: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(linear(self.real), None if self.imag is None else linear(self.imag))

    def swapped(self) -> Complex:
        """With the last two axes exchanged."""
        return self.map(lambda part: tosa.move_axis(part, -1, -2))

    def conjugate(self) -> Complex:
        return self if self.imag is None else Complex(self.real, -self.imag)

    def times(self, real: TensorLike, imag: TensorLike, product: Callable[..., Tensor]) -> Complex:
        """`product` is `tosa.mul` or `tosa.matmul`."""
        a, b = product(self.real, real), product(self.real, imag)
        return (
            Complex(a, b) if self.imag is None else Complex(a - product(self.imag, imag), b + product(self.imag, real))
        )


def fourier(x: Complex, bins: int, length: int | None = None) -> Complex:
    """The first `bins` frequencies of the last axis, which is cut or padded to `length`."""
    *batch, size = x.real.shape
    length = length or size
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if x.imag is None and _FOLDED_LENGTH <= length <= min(size, _DIRECT_LENGTH):
        return _of_real(x.real[..., :length], bins)
    if length <= _DIRECT_LENGTH or rows == 1:  # zeros add nothing, so the padding is left out
        return x.map(lambda part: part[..., :length]).times(*_roots(min(size, length), bins, length), tosa.matmul)

    # One step of Cooley-Tukey: transform the columns of a grid, twiddle, and transform its rows.
    padded = x.map(lambda part: tosa.pad(part.reshape(-1, size), [(0, 0), (0, length - size)]))
    grid = padded.map(lambda part: part.reshape(-1, rows, length // rows)).swapped()
    twiddled = fourier(grid, rows).times(*_roots(length // rows, rows, length), tosa.mul)
    spectrum = fourier(twiddled.swapped(), -(-bins // rows))
    return spectrum.swapped().map(lambda part: part.reshape(*batch, -1)[..., :bins])


def _of_real(x: Tensor, bins: int) -> Complex:
    """Samples that lie equally far from the two ends share a cosine, and a sine but for its sign."""
    length = x.shape[-1]
    pairs = (length - 1) // 2
    cosines, sines = _roots(pairs + 2, bins, length)
    early, late = x[..., 1 : pairs + 1], x[..., : -pairs - 1 : -1]
    real = (early + late) @ cosines[1:-1] + x[..., :1]
    if length % 2 == 0:
        real += x[..., pairs + 1 : pairs + 2] * cosines[-1]
    return Complex(real, (early - late) @ sines[1:-1])


def _roots(rows: int, columns: int, length: int) -> tuple[Array, Array]:
    limits.check_table(rows * columns)
    angles = -2 * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % length) / length
    real, imag = (np.where(np.abs(part) < 1e-15, 0, part) for part in (np.cos(angles), np.sin(angles)))
    return real, imag  # a quarter turn's zero is exact, though π is not
