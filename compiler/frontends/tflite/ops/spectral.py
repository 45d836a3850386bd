"""Fourier transforms, and the ops on their complex results."""

from __future__ import annotations

from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Complex
from tosakit.compiler.lowerings import fourier
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import real
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError


def spectrum(x: fourier.Complex, length: int, bins: int) -> fourier.Complex:
    """LiteRT takes only powers of two, but the converter writes any length."""
    require(length > 0, f"the length of a Fourier transform must be positive, not {length}")
    limits.check_table(length)
    return fourier.fourier(x, bins, length)


@lowering("RFFT2D", types="any")
def rfft2d(node: Node) -> Complex:
    height, width = node.ints(1, "lengths", 2)
    rows = spectrum(fourier.Complex(node.rows(0, 2, kinds="f")), width, width // 2 + 1)
    if height == 1:
        return Complex(*rows.map(lambda part: part[..., :1, :]).parts)
    return Complex(*spectrum(rows.swapped(), height, height).swapped().parts)


@lowering("REAL", "IMAG", "COMPLEX_ABS", types="any")
def complex_part(node: Node) -> Tensor:
    z = node.value(0)
    if not isinstance(z, Complex):
        raise FileError("its input is not complex")
    if node.name != "COMPLEX_ABS":
        return z.real if node.name == "REAL" else z.imag
    return real.hypot(z.real, z.imag)
