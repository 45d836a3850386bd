"""The audio front end of keyword spotters: two custom ops that LiteRT ships."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.ops.spectral import spectrum
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.fourier import Complex
from tosakit.compiler.tosa.types import Array
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError

_LEAST_ENERGY = 1e-12


@lowering("AudioSpectrogram", custom=True)
def spectrogram(node: Node) -> Tensor:
    samples, width, stride = node.input(0), int(node.attributes["window_size"]), int(node.attributes["stride"])
    if not 2 <= width <= samples.shape[0] or stride < 1:
        raise FileError(f"windows of {width} samples, {stride} apart, do not fit {samples}")
    starts, length = np.arange(0, samples.shape[0] - width + 1, stride), 1 << (width - 1).bit_length()
    limits.check_table(starts.size * width)
    frames = tosa.take(samples.transpose(1, 0), tosa.const(starts[:, None] + np.arange(width), np.int32), 1)
    real, imag = spectrum(Complex(frames * np.hanning(width + 1)[:-1]), length, length // 2 + 1).parts
    power = real * real + imag * imag
    return power if node.attributes.get("magnitude_squared") else tosa.sqrt(power)


def _mel_filters(bins: int, sample_rate: int, low: int, high: int, count: int) -> Array:
    """`[bins, count]`: overlapping triangles, evenly spaced in pitch."""
    bin_width = sample_rate / 2 / (bins - 1)
    first, last = int(low / bin_width + 1.5), int(high / bin_width)
    if not 0 <= low < high or last >= bins:
        raise FileError(f"the band from {low} to {high} Hz does not fit a sample rate of {sample_rate}")
    pitches, (lowest, highest) = np.log1p(np.arange(bins) * bin_width / 700), np.log1p(np.array([low, high]) / 700)
    positions = (pitches - lowest) / (highest - lowest) * (count + 1)
    filters = np.maximum(1 - np.abs(positions[:, None] - np.arange(1, count + 1)), 0)
    filters[:first] = filters[last + 1 :] = 0
    return np.asarray(filters)


@lowering("Mfcc", custom=True, note="the sample rate must be constant")
def mfcc(node: Node) -> Tensor:
    power, (sample_rate,), options = node.input(0), node.ints(1, "sample rate"), node.attributes
    bands, coefficients = int(options["filterbank_channel_count"]), int(options["dct_coefficient_count"])
    limits.check_table(bands * max(power.shape[-1], coefficients))
    low, high = int(options["lower_frequency_limit"]), int(options["upper_frequency_limit"])
    energies = tosa.sqrt(power) @ _mel_filters(power.shape[-1], sample_rate, low, high, bands)
    cosines = np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(coefficients)))
    return tosa.log(tosa.clamp(energies, _LEAST_ENERGY)) @ (np.sqrt(2 / bands) * cosines)
