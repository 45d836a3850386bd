"""Fourier transforms, and the ops on their complex results."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tosakit.compiler import limits, tosa
from tosakit.compiler.errors import FileError
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Complex
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.types import Array

# Up to this length one matrix product beats the transposes of a factored transform, and its matrix is small.
_DIRECT_LENGTH = 512


def _roots(rows: int, columns: int, length: int) -> Array:
    return np.asarray(np.exp(-2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % length) / length))


def _rearranged(x: Tensor | Complex, move: Callable[[Tensor], Tensor]) -> Tensor | Complex:
    return Complex(move(x.real), move(x.imag)) if isinstance(x, Complex) else move(x)


def _times(x: Tensor | Complex, factor: Array, product: Callable[[Tensor, Array], Tensor]) -> Complex:
    if isinstance(x, Tensor):
        return Complex(product(x, factor.real), product(x, factor.imag))
    a, b = _times(x.real, factor, product), _times(x.imag, factor, product)
    return Complex(a.real - b.imag, a.imag + b.real)


def fourier(x: Tensor | Complex, length: int, bins: int) -> Complex:
    """The first `bins` frequencies of the last axis, cut or padded to `length`, which is a power of two.

    TOSA has FFT ops, but IREE computes a sine for every term of them. Matrix products are far quicker.
    """
    *batch, size = (x.real if isinstance(x, Complex) else x).shape
    if length < 1 or length & (length - 1):
        raise FileError(f"the length of a Fourier transform must be a power of two, not {length}")
    limits.check_table(length)
    if length <= _DIRECT_LENGTH:  # zeros add nothing, so the padding is left out
        return _times(
            _rearranged(x, lambda part: part[..., :length]), _roots(min(size, length), bins, length), tosa.matmul
        )

    def as_grid(part: Tensor) -> Tensor:
        padded = tosa.pad(part.reshape(-1, size), [(0, 0), (0, length - size)])
        return padded.reshape(-1, rows, columns).transpose(0, 2, 1)

    # One step of Cooley-Tukey: transform the columns of a grid, twiddle, and transform its rows.
    columns = 1 << length.bit_length() // 2
    rows = length // columns
    twiddled = _times(fourier(_rearranged(x, as_grid), rows, rows), _roots(columns, rows, length), tosa.mul)
    spectrum = fourier(_rearranged(twiddled, lambda part: part.transpose(0, 2, 1)), columns, -(-bins // rows))
    real, imag = (part.transpose(0, 2, 1).reshape(*batch, -1)[..., :bins] for part in (spectrum.real, spectrum.imag))
    return Complex(real, imag)


@lowering("RFFT2D", types="any")
def rfft2d(node: Node) -> Complex:
    height, width = node.ints(1, "lengths")
    rows = fourier(node.input(0), width, width // 2 + 1)
    if height == 1:
        return Complex(rows.real[..., :1, :], rows.imag[..., :1, :])
    columns = fourier(_rearranged(rows, lambda part: tosa.move_axis(part, -1, -2)), height, height)
    return Complex(tosa.move_axis(columns.real, -1, -2), tosa.move_axis(columns.imag, -1, -2))


@lowering("REAL", "IMAG", "COMPLEX_ABS", types="any")
def complex_part(node: Node) -> Tensor:
    z = node.values[0]
    if not isinstance(z, Complex):
        raise FileError("its input is not complex")
    if node.name != "COMPLEX_ABS":
        return z.real if node.name == "REAL" else z.imag
    return tosa.sqrt(z.real * z.real + z.imag * z.imag)
