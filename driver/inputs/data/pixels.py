"""Pixels from 0 to 255 as the numbers that a model was trained on: as the user or the model says, never by a guess."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import UsageError


class Normalization(NamedTuple):
    """A value is `(pixel - mean) / deviation`. Each has one number, or one for each channel."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    words: str

    @property
    def channels(self) -> int:
        return max(len(self.mean), len(self.deviation))

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return (pixels.astype(np.float32) - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)


NORMALIZATIONS = {
    "signed": Normalization((127.5,), (127.5,), "scaled to -1..1"),
    "unit": Normalization((0,), (255,), "scaled to 0..1"),
    "imagenet": Normalization(
        (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), "standardized with ImageNet's mean and deviation"
    ),
    "none": Normalization((0,), (1,), "left at 0..255"),
}
# The steps in a unit, and the lowest value, of the 8-bit grids on which each step is one level of a pixel.
_PIXEL_GRIDS = ((1, 0), (1, -128), (255, 0), (256, 0), (127.5, -1), (128, -1))


def normalization_of(spec: TensorSpec, normalize: str | None) -> Normalization | None:
    """The user's, or else the model's own."""
    if normalize:
        return NORMALIZATIONS[normalize]
    mean, deviation = spec.metadata.mean, spec.metadata.deviation
    if not mean or not deviation:
        return None
    less, over = ("/".join(f"{x:g}" for x in part) for part in (mean, deviation))
    return Normalization(mean, deviation, f"less {less}, over {over}, as the model's metadata says")


def scaled(pixels: NDArray[Any], spec: TensorSpec, normalize: str | None) -> tuple[NDArray[Any], str]:
    """Pixels with their channels last in the dtype of `spec`, and what was done to them, in words."""
    normalization = normalization_of(spec, normalize)
    if normalization and {len(normalization.mean), len(normalization.deviation)} - {1, pixels.shape[-1]}:
        raise UsageError(f"pixels {normalization.words} have {normalization.channels} channels, unlike {spec}")
    if not normalize and _takes_levels(spec, normalization):
        is_signed = spec.dtype == np.int8
        words = "shifted to -128..127" if is_signed else NORMALIZATIONS["none"].words
        return (np.rint(pixels) - 128 * is_signed).astype(spec.dtype), words
    if normalization is None:
        raise UsageError(
            f"the model does not say how pixels are scaled for its input {spec}. Give the scaling that it was trained "
            "with: --normalize signed (-1..1), unit (0..1), imagenet or none (0..255), or in Python "
            "tosakit.DataSet(..., normalize=...)"
        )
    values = normalization.apply(pixels)
    if spec.dtype.kind == "f":
        return values.astype(spec.dtype), normalization.words
    if spec.scale:
        return spec.quantize(values), f"{normalization.words}, then quantized"
    if normalize != "none" or spec.dtype.name in ("int8", "bool"):
        raise UsageError(f"the input {spec} is not quantized, so it cannot hold pixels {normalization.words}")
    return np.rint(values).astype(spec.dtype), normalization.words


def scaled_array(pixels: NDArray[np.uint8], spec: TensorSpec, normalize: str | None) -> NDArray[Any]:
    """An array of bytes that has the shape of `spec` already, scaled as an image file's would be."""
    normalization = normalization_of(spec, normalize)
    channels = normalization.channels if normalization else 1
    axis = -3 if spec.shape[-3:-2] == (channels,) and spec.shape[-1] != channels else -1
    return np.moveaxis(scaled(np.moveaxis(pixels, axis, -1).astype(np.float32), spec, normalize)[0], -1, axis)


def _takes_levels(spec: TensorSpec, normalization: Normalization | None) -> bool:
    """Whether the input's integers are the 256 levels themselves."""
    if spec.dtype.kind not in "iu" or not spec.scale:
        return spec.dtype.kind in "iu"
    if spec.dtype.itemsize > 1:
        return False
    lowest, scale = np.iinfo(spec.dtype).min, spec.scale
    if normalization:  # scaling and quantizing again would only move some of them by a step
        levels = np.arange(256)[:, None]
        return bool((np.abs(spec.quantize(normalization.apply(levels)) - (levels + lowest)) <= 1).all())
    return any(
        math.isclose(scale * steps, 1, rel_tol=2e-3) and abs(lowest - spec.zero_point - low * steps) <= 1
        for steps, low in _PIXEL_GRIDS
    )
