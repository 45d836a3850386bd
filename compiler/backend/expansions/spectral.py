"""TOSA's Fourier transforms of two axes, as transforms of rows."""

from __future__ import annotations

from tosakit.compiler.backend.rules import expands
from tosakit.compiler.lowerings.fourier import SHORTEST_FFT, Complex, by_products, fft
from tosakit.compiler.tosa import Op, Tensor


@expands("tosa.fft2d", "tosa.rfft2d")
def along_each_axis(op: Op) -> list[Tensor]:
    """Along the rows, then along the columns. An inverse transform is the conjugate of that of the conjugate.

    Every output depends on every input, so `local_bound` asks for nothing more.
    """
    attrs, (_, height, bins) = dict(op.attrs), op.result.shape
    x = Complex(*op.operands)
    y = _of_rows(x.conjugate() if attrs.get("inverse") else x, bins)
    y = _of_rows(y.swapped(), height).swapped() if height > 1 else y
    return list((y.conjugate() if attrs.get("inverse") else y).parts)


def _of_rows(x: Complex, bins: int) -> Complex:
    *batch, length = x.real.shape
    if length < SHORTEST_FFT:
        return by_products(x, bins, length)
    return fft(x.map(lambda part: part.reshape(-1, length))).map(lambda part: part.reshape(*batch, bins))
