"""TOSA's Fourier transforms as matrix products."""

from __future__ import annotations

from tosakit.compiler.backend.rules import expands
from tosakit.compiler.lowerings.fourier import Complex, fourier
from tosakit.compiler.tosa import Op, Tensor


@expands("tosa.fft2d", "tosa.rfft2d")
def as_products(op: Op) -> list[Tensor]:
    """Along the rows, then along the columns. An inverse transform is the conjugate of that of the conjugate.

    Every output depends on every input, so `local_bound` asks for nothing more.
    """
    attrs, (_, height, bins) = dict(op.attrs), op.result.shape
    x = Complex(*op.operands)
    rows = fourier(x.conjugate() if attrs.get("inverse") else x, bins)
    y = fourier(rows.swapped(), height).swapped()
    return list((y.conjugate() if attrs.get("inverse") else y).parts)
