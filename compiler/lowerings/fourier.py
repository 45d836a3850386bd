"""The discrete Fourier transform, of any length.

| Length | Becomes |
|---|---|
| short | matrix products, which any device runs |
| a power of two | TOSA's own `rfft2d` or `fft2d` |
| of small prime factors | the custom op `fft`, since TOSA's take no other lengths |
| any other | Bluestein's convolution, by transforms of a power of two |
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.graph import Op, Tensor, TensorLike
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.lengths.axes import aligned, axes_of, axis_of, data_of, wrap
from tosakit.runtime.base import limits

SHORTEST_FFT = 512
_LARGEST_FACTOR = 13  # a butterfly's cost grows with its square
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

    @property
    def operands(self) -> list[Tensor]:
        return [self.real] if self.imag is None else [self.real, self.imag]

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
    length, dtype = int(length or size), x.real.dtype
    if length < SHORTEST_FFT or not x.real.size:
        return by_products(x, bins, length)
    limits.check_table(length)
    rows = x.map(lambda part: _fitted(tosa.cast(part, np.promote_types(dtype, np.float32)).reshape(-1, size), length))
    return _of_long_rows(rows, bins).map(lambda part: tosa.cast(part, dtype).reshape(*batch, bins))


def _fitted(rows: Tensor, length: int) -> Tensor:
    return tosa.pad(rows, [(0, 0), (0, length - rows.shape[1])])


def _of_long_rows(x: Complex, bins: int) -> Complex:
    length = x.real.shape[1]
    if all(part.constant is not None for part in x.operands):
        spectrum = np.fft.fft(x.real.numpy() + (0 if x.imag is None else 1j * x.imag.numpy()))[:, :bins]
        return Complex(tosa.const(spectrum.real, x.real.dtype), tosa.const(spectrum.imag, x.real.dtype))
    if pow(math.factorial(_LARGEST_FACTOR), length.bit_length(), length):  # it has a larger prime factor
        return _by_convolution(x, bins)
    # Rows do not mix, so those past a length that is known only at run time may be transformed too.
    parts = aligned(x.operands, [0] * len(x.operands))
    transform = _in_tosa if length.bit_count() == 1 and x.real.dtype == np.float32 else fft
    y = transform(Complex(*map(data_of, parts))).map(
        lambda part: wrap(part, [axes_of(parts[0])[0], axis_of(part.shape[1])])
    )
    if bins <= (known := y.real.shape[1]):
        return y.map(lambda part: part[:, :bins])
    mirrored = y.conjugate().map(lambda part: part[:, length - known : length - bins : -1])
    return Complex(*(tosa.concat(halves, 1) for halves in zip(y.parts, mirrored.parts, strict=True)))


def fft(x: Complex) -> Complex:
    """Of the rows of a matrix. Real ones give the frequencies up to the middle, as the rest mirror those."""
    count, length = x.real.shape
    kind = (count, length // 2 + 1 if x.imag is None else length), x.real.dtype
    return Complex(*tosa.custom("fft", x.operands, [kind, kind]))


def _in_tosa(x: Complex) -> Complex:
    count, length = x.real.shape
    images, kind = (
        [part[:, None] for part in x.operands],
        ((count, 1, length // 2 + 1 if x.imag is None else length), x.real.dtype),
    )
    op = (
        create("rfft2d", images, [kind, kind])
        if x.imag is None
        else create("fft2d", images, [kind, kind], inverse=False)
    )
    return Complex(*(part.reshape(count, -1) for part in op.results))


def _by_convolution(x: Complex, bins: int) -> Complex:
    """Since `2jk = j² + k² - (k - j)²`, the transform is a convolution with a chirp, between two products with it."""
    length = x.real.shape[1]
    size = 1 << (length + bins - 2).bit_length()
    real, imag = roots_of_unity(np.arange(length, dtype=np.int64) ** 2, 2 * length)
    lags, taps = np.arange(1 - length, bins), np.zeros(size, complex)
    taps[lags] = (real - 1j * imag)[abs(lags)]
    response = np.fft.fft(taps) / size
    spectrum = _of_long_rows(x.times(real, imag, tosa.mul).map(lambda part: _fitted(part, size)), size)
    convolved = _of_long_rows(spectrum.times(response.real, response.imag, tosa.mul).conjugate(), bins).conjugate()
    return convolved.times(real[:bins], imag[:bins], tosa.mul)


def as_products(op: Op) -> list[Tensor]:
    """The custom op `fft` in plain TOSA."""
    return list(by_products(Complex(*op.operands), op.result.shape[1], op.operands[0].shape[1]).parts)


def by_products(x: Complex, bins: int, length: int) -> Complex:
    """As `fourier`, in matrix products."""
    *batch, size = x.real.shape
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if x.imag is None and _FOLDED_LENGTH <= length <= min(size, _DIRECT_LENGTH):
        return _of_real(x.real[..., :length], bins)
    if length <= _DIRECT_LENGTH or rows == 1:  # zeros add nothing, so the padding is left out
        return x.map(lambda part: part[..., :length]).times(*_roots(min(size, length), bins, length), tosa.matmul)

    # One step of Cooley-Tukey: transform the columns of a grid, twiddle, and transform its rows.
    columns = length // rows
    grid = x.map(lambda part: _fitted(part.reshape(-1, size), length).reshape(-1, rows, columns)).swapped()
    twiddled = by_products(grid, rows, rows).times(*_roots(columns, rows, length), tosa.mul)
    spectrum = by_products(twiddled.swapped(), -(-bins // rows), columns)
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
    return roots_of_unity(np.outer(np.arange(rows), np.arange(columns)), length)


def roots_of_unity(powers: Array, length: int) -> tuple[Array, Array]:
    """The real and the imaginary part of `exp(-2πi * powers / length)`."""
    angles = -2 * np.pi * (powers % length) / length
    real, imag = (np.where(np.abs(part) < 1e-15, 0, part) for part in (np.cos(angles), np.sin(angles)))
    return real, imag  # a quarter turn's zero is exact, though π is not
