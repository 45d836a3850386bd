"""An image file as a model's input."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tosakit.inputs.data.pixels import scaled
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
MAGICS = (b"\x89PNG", b"\xff\xd8\xff")  # downloads often have another extension, or none

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE = 255
_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 258, 262  # tags of EXIF and TIFF
# Pillow's `exif_transpose` also writes the other tags back, and fails on one of an unusual type.
_UPRIGHT = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)


def read_image(path: Path, spec: TensorSpec, normalize: str | None) -> tuple[NDArray[Any], str]:
    """The image resized and scaled to suit `spec`, and what was done to it, in words."""
    height, width, channels, channels_first = _layout(spec)
    values, scaling = scaled(_pixels(path, channels, (width, height)), spec, normalize)
    array = (values.transpose(2, 0, 1) if channels_first else values).reshape(spec.shape)
    return array, f"resized to {width}x{height} {'grey' if channels == 1 else _MODES[channels]}, pixels {scaling}"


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


def _pixels(path: Path, channels: int, size: tuple[int, int]) -> NDArray[np.float32]:
    """What a viewer shows, from 0 to 255, with the channels last."""
    from PIL import Image  # a device that only runs models need not have Pillow

    try:
        with warnings.catch_warnings(action="ignore"):  # of tags that are not needed
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=FORMATS) as file:
                file.load()
                image = _deep_grey(file) if file.mode[0] in "IF" else _in_mode(file, _MODES[channels])
                if turn := _UPRIGHT.get(file.getexif().get(_ORIENTATION, 1)):
                    image = image.transpose(Image.Transpose[turn])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise FileError(f"cannot read the image {path}: {error}") from None
    pixels = np.asarray(image.resize(size, Image.Resampling.BICUBIC), np.float32).clip(0, _WHITE)
    if pixels.ndim == 3:
        return pixels
    return np.dstack([pixels] * min(channels, 3) + [np.full_like(pixels, _WHITE)] * (channels == 4))


def _in_mode(image: Image, mode: str) -> Image:
    """Where the model takes no alpha, a white ground shows through."""
    from PIL.Image import alpha_composite, new

    if image.has_transparency_data and mode != "RGBA":
        image = alpha_composite(new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _deep_grey(image: Image) -> Image:
    """More than 8 bits, as floats. Pillow's own conversion would clip them to 255."""
    from PIL.Image import fromarray

    if not image.mode.startswith("I;16") and (image.mode, image.format) not in (("I", "PPM"), ("I", "PNG")):
        raise ValueError("its signed, float or 32-bit pixels have no fixed range; give it as a .npy")
    tags, stored = getattr(image, "tag_v2", {}), np.asarray(image)
    levels = stored * (_WHITE / (2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1))
    levels = _WHITE - levels if tags.get(_PHOTOMETRIC) == 0 else levels
    return fromarray(np.where(stored == image.info.get("transparency"), _WHITE, levels).astype(np.float32))
