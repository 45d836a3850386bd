"""Complex tensors inside a model, as in rotary embeddings and spectrograms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers_complex
from tosakit.compiler.lowerings.fourier import Complex, fourier
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import real

Operand = Complex | Tensor | complex


def _promoted(call: Call, z: Operand) -> Complex:
    if isinstance(z, Complex):
        return z.map(call.promote)
    if isinstance(z, complex):
        return Complex(call.promote(z.real), call.promote(z.imag))
    return Complex(call.promote(z))


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * tosa.cos(angle), size * tosa.sin(angle))


lowers_complex("view_as_complex")(lambda call, x: Complex(x[..., 0], x[..., 1]))
lowers_complex("view_as_real")(lambda call, z: tosa.stack(z.parts, -1))
lowers_complex("complex")(lambda call, x, y: Complex(x, y))
lowers_complex("polar")(lambda call, size, angle: _polar(size, angle))
lowers_complex("real")(lambda call, z: z.real)
lowers_complex("imag")(lambda call, z: z.parts[1])
lowers_complex("abs")(lambda call, z: real.hypot(*z.parts))
lowers_complex("angle")(lambda call, z: real.atan2(*z.parts[::-1]))
lowers_complex("exp")(lambda call, z: _polar(tosa.exp(z.real), z.parts[1]))
lowers_complex("conj", "_conj", "conj_physical", "_conj_physical")(lambda call, z: z.conjugate())


@lowers_complex("_to_copy", "prims::convert_element_type")
def to(call: Call, z: Operand, dtype: Any = None) -> Complex | Tensor:
    if call.dtype.kind == "b" and isinstance(z, Complex):
        return tosa.cast(z.parts[0], bool) | tosa.cast(z.parts[1], bool)
    z = _promoted(call, z)
    return z if call.results[0].is_complex() else z.real


@lowers_complex("copy")
def overwrite(call: Call, z: Operand, source: Operand, non_blocking: bool) -> Complex | Tensor:
    return to(call, source)


@lowers_complex("mul")
def mul(call: Call, a: Operand, b: Operand) -> Complex:
    a, b = _promoted(call, a), _promoted(call, b)
    return a.map(b.real.__mul__) if b.imag is None else a.times(*b.parts, tosa.mul)


@lowers_complex("div.Tensor", "div.Scalar")
def div(call: Call, a: Operand, b: Operand) -> Complex:
    divisor = _promoted(call, b)
    if divisor.imag is None:
        return _promoted(call, a).map(divisor.real.__rtruediv__)
    size = real.hypot(*divisor.parts)  # its square could overflow
    return mul(call, a, divisor.conjugate().map(size.__rtruediv__)).map(size.__rtruediv__)


@lowers_complex("add")
def add(call: Call, a: Operand, b: Operand, alpha: complex = 1) -> Complex:
    addend = _promoted(call, b) if alpha == 1 else mul(call, b, alpha)
    return Complex(*map(tosa.add, _promoted(call, a).parts, addend.parts))


@lowers_complex("sub")
def sub(call: Call, a: Operand, b: Operand, alpha: complex = 1) -> Complex:
    return add(call, a, b, -alpha)


@lowers_complex("matmul", "mm", "bmm")
def matmul(call: Call, a: Complex, b: Complex) -> Complex:
    return a.times(*b.parts, tosa.matmul)


def _transform(z: Complex, axis: int, bins: int, normalization: int, *, forward: bool) -> Complex:
    """`normalization` is torch's code: 0 for none, 1 to divide by the root of the length, 2 by the length."""
    divisor = math.sqrt(z.real.shape[axis]) ** normalization
    rows = (z if forward else z.conjugate()).map(lambda part: tosa.move_axis(part, axis, -1))
    spectrum = fourier(rows, bins).map(lambda part: tosa.move_axis(part / divisor if normalization else part, -1, axis))
    return spectrum if forward else spectrum.conjugate()


@lowers_complex("_fft_c2c")
def fft(call: Call, z: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    for axis in reversed(axes):
        z = _transform(z, axis, call.shape[axis], normalization, forward=forward)
    return z


@lowers_complex("_fft_r2c")
def fft_of_real(call: Call, x: Tensor, axes: Sequence[int], normalization: int, one_sided: bool) -> Complex:
    return fft(call, Complex(x), axes, normalization, True)


@lowers_complex("_fft_c2r")
def inverse_fft_to_real(call: Call, z: Complex, axes: Sequence[int], normalization: int, length: int) -> Tensor:
    """The frequencies that are left out mirror the inner ones, so in the real part those count twice."""
    z, axis, bins = fft(call, z, axes[:-1], normalization, False), axes[-1], length // 2 + 1
    weights = call.promote(tosa.const([1 if 2 * k in (0, length) else 2 for k in range(bins)]))

    def extended(part: Tensor) -> Tensor:
        kept = tosa.move_axis(part, axis, -1)[..., :bins] * weights
        return tosa.move_axis(tosa.pad(kept, [*[(0, 0)] * (part.rank - 1), (0, length - bins)]), -1, axis)

    return _transform(z.map(extended), axis, length, normalization, forward=False).real
