"""The audio front end of keyword spotters: two custom ops that LiteRT ships."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.ops.spectral import spectrum
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.lowerings.fourier import Complex
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import real
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError

_LEAST_ENERGY = 1e-12


@lowering("AudioSpectrogram", custom=True)
def spectrogram(node: Node) -> Tensor:
    samples, width, stride = node.input(0, 2, kinds="f"), int(node.number("window_size")), int(node.number("stride"))
    if not 2 <= width <= samples.shape[0] or stride < 1:
        raise FileError(f"windows of {width} samples, {stride} apart, do not fit {samples}")
    starts, length = np.arange(0, samples.shape[0] - width + 1, stride), 1 << (width - 1).bit_length()
    limits.check_table(starts.size * width)
    frames = tosa.take(samples.transpose(1, 0), tosa.const(starts[:, None] + np.arange(width), np.int32), 1)
    cosines, sines = spectrum(Complex(frames * np.hanning(width + 1)[:-1]), length, length // 2 + 1).parts
    return cosines * cosines + sines * sines if node.number("magnitude_squared", False) else real.hypot(cosines, sines)


def _mel_filters(bins: int, sample_rate: Tensor, low: int, high: int, count: int) -> Tensor:
    """`[bins, count]`: overlapping triangles, evenly spaced in pitch."""
    index, (lowest, highest) = np.arange(bins)[:, None], np.log1p(np.array([low, high]) / 700)
    pitches = real.log1p(sample_rate * (index / (2 * (bins - 1) * 700)))
    positions = (pitches - lowest) * ((count + 1) / (highest - lowest))
    filters = tosa.clamp(1 - abs(positions - np.arange(1, count + 1)), 0)
    return tosa.select(sample_rate * (2 * index - 1) > 4 * low * (bins - 1), filters, 0)  # half a bin above `low`


@lowering("Mfcc", custom=True)
def mfcc(node: Node) -> Tensor:
    power, rate = node.input(0, 3, kinds="f"), node.input(1, kinds="i").reshape(())
    bins, bands, coefficients = (
        power.shape[-1],
        *(int(node.number(f"{key}_count")) for key in ("filterbank_channel", "dct_coefficient")),
    )
    low, high = (int(node.number(f"{end}_frequency_limit")) for end in ("lower", "upper"))
    require(bins > 1 and 0 < coefficients <= bands, f"{bins} bins do not give {coefficients} of {bands} coefficients")
    covered = rate.constant is None or 2 * high * (bins - 1) < rate.constant.item() * bins
    require(0 <= low < high and covered, f"the band from {low} to {high} Hz does not fit the sample rate")
    limits.check_table(bands * max(bins, coefficients))
    filters = _mel_filters(bins, tosa.cast(rate, np.float32 if rate.constant is None else np.float64), low, high, bands)
    energies = tosa.sqrt(power) @ tosa.cast(filters, power.dtype)
    cosines = np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(coefficients)))
    return tosa.log(tosa.clamp(energies, _LEAST_ENERGY)) @ (np.sqrt(2 / bands) * cosines)
