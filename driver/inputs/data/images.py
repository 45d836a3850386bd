"""An image file as a model's input."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UsageError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
MAGICS = (b"\x89PNG", b"\xff\xd8\xff")  # downloads often have another extension, or none

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# A value is (pixel - mean) / deviation.
NORMALIZATIONS: dict[str, tuple[Any, Any, str]] = {
    "signed": (127.5, 127.5, "scaled to -1..1"),
    "unit": (0.0, 255.0, "scaled to 0..1"),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), "standardized with ImageNet's mean and deviation"),
    "none": (0.0, 1.0, "left at 0..255"),
}


def read_image(path: Path, spec: TensorSpec, normalize: str | None) -> tuple[NDArray[Any], str]:
    """The image resized and scaled to suit `spec`, and what was done to it, in words."""
    height, width, channels, channels_first = _layout(spec)
    pixels = _pixels(path, _MODES[channels], (width, height)).reshape(height, width, channels)
    values, scaling = _scaled(pixels, spec, normalize)
    array = (values.transpose(2, 0, 1) if channels_first else values).reshape(spec.shape)
    return array, f"resized to {width}x{height} {'grey' if channels == 1 else _MODES[channels]}, pixels {scaling}"


def scaled_pixels(pixels: NDArray[np.uint8], spec: TensorSpec, normalize: str) -> NDArray[Any]:
    """An array of bytes that has the shape of `spec` already, scaled as an image file's would be."""
    channels_first = normalize == "imagenet" and spec.shape[-3:-2] == (3,) and spec.shape[-1] != 3
    axis = -3 if channels_first else -1
    values, _ = _scaled(np.moveaxis(pixels, axis, -1).astype(np.float32), spec, normalize)
    return np.moveaxis(values, -1, axis)


def _layout(spec: TensorSpec) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    match spec.shape:
        case (1, height, width, channels) if channels in _MODES:
            return height, width, channels, False
        case (1, channels, height, width) if channels in _MODES:
            return height, width, channels, True
        case (1, height, width) | (height, width) if min(height, width) > 4:
            return height, width, 1, False
        case (height, width, channels) if channels in _MODES and height > 1:
            return height, width, channels, False
        case (channels, height, width) if channels in (3, 4):
            return height, width, channels, True
    raise UsageError(f"the input {spec} is not shaped like one image; give it as a .npy")


def _pixels(path: Path, mode: str, size: tuple[int, int]) -> NDArray[np.float32]:
    from PIL import Image, ImageOps  # a device that only runs models need not have Pillow

    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            with Image.open(path, formats=FORMATS) as file:
                image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # Pillow would clip these to 255
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("its 32-bit pixels have no fixed range; give it as a .npy")
            return np.asarray(image.convert(mode).resize(size, Image.Resampling.BICUBIC), np.float32)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise FileError(f"cannot read the image {path}: {error}") from None


def _scaled(pixels: NDArray[np.float32], spec: TensorSpec, normalize: str | None) -> tuple[NDArray[Any], str]:
    if normalize is None and spec.dtype == np.int8:
        return (pixels - 128).astype(np.int8), "shifted to -128..127"
    if normalize is None:
        normalize = "signed" if spec.dtype.kind == "f" or spec.dtype == np.int16 else "none"
        quantized = spec.dtype == np.int16
    else:
        quantized = bool(spec.scale)
    if normalize == "imagenet" and pixels.shape[-1] != 3:
        raise UsageError(f"ImageNet's normalization is for RGB, which the input {spec} is not")
    mean, deviation, words = NORMALIZATIONS[normalize]
    values = (pixels - np.asarray(mean, np.float32)) / np.asarray(deviation, np.float32)
    if quantized and spec.dtype.kind != "f":
        return spec.quantize(values), f"{words}, then quantized"
    if spec.dtype.kind != "f" and (normalize != "none" or spec.dtype.name in ("int8", "bool")):
        raise UsageError(f"the input {spec} is not quantized, so it cannot hold pixels {words}")
    return values.astype(spec.dtype), words
