"""Fourier transforms. A last axis of two holds the parts of a complex number."""

from __future__ import annotations

from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.onnx.reading import dtype_of
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, number, shape_in
from tosakit.compiler.frontends.onnx.values import Value
from tosakit.compiler.lowerings import indexing
from tosakit.compiler.lowerings.fourier import Complex, fourier
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.runtime.base import limits


def _complex(x: Tensor) -> Complex:
    require(x.shape[-1] in (1, 2), f"{x} is neither real nor complex")
    return Complex(x[..., 0], x[..., 1] if x.shape[-1] == 2 else None)


@lowers("DFT")
def dft(
    node: Node, x: Tensor, length: Tensor | None = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    along = normalize_axis((-2 if node.opset >= 20 else 1) if axis is None else number(axis, "axis"), x.rank)
    z, size = _complex(tosa.move_axis(x, along, -2)), x.shape[along]
    (count,) = shape_in([2 * (size - 1) if inverse and onesided else size] if length is None else length)
    limits.check_table(count)
    if not inverse:
        parts = list(fourier(z, count // 2 + 1 if onesided else count, count).parts)
    elif onesided:  # the frequencies that are left out mirror the inner ones, which therefore count twice
        bins = np.arange(min(size, count // 2 + 1))
        weights = np.where((bins == 0) | (2 * bins == count), 1, 2) / count
        parts = [fourier(z.conjugate().map(lambda part: part[..., : bins.size] * weights), count, count).real]
    else:
        parts = [part / count for part in fourier(z.conjugate(), count, count).conjugate().parts]
    return tosa.move_axis(tosa.stack(parts, -1), -2, along)


@lowers("STFT")
def stft(
    node: Node,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    size = number(length, "frame length") if length is not None else x.shape[1] if window is None else window.size
    hop, signal = number(step, "frame step"), _complex(x if x.rank == 3 else x[..., None])
    require(hop > 0 and size > 0, "its frames must have a positive length and step")
    positions = (arange((x.shape[1] - size) // hop + 1) * hop)[:, None] + arange(size)
    frames = signal.map(lambda part: indexing.take(part, positions, 1))
    frames = frames if window is None else frames.map(window.__mul__)
    return tosa.stack(fourier(frames, size // 2 + 1 if onesided else size).parts, -1)


@lowers("MelWeightMatrix")
def mel_weight_matrix(node: Node, *inputs: Tensor, output_datatype: int = 1) -> Value:
    """Triangles whose corners are evenly spaced in mel, and then moved down to whole bins."""
    count, length, rate, low, high = (number(each, "inputs") for each in inputs)
    limits.check_table(count * length)
    mels = np.linspace(2595 * np.log10(1 + low / 700), 2595 * np.log10(1 + high / 700), count + 2, endpoint=False)
    corners = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    bins, left, centre, right = np.arange(length // 2 + 1)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return Value.constant(np.where(bins == centre, 1, np.maximum(slopes, 0)).astype(dtype_of(output_datatype)))
