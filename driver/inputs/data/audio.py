"""A recording as the input of a model that takes samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UsageError

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
USUAL_RATE = 16000  # of speech models; a model's file does not say what it was trained on


def is_wav(head: bytes) -> bool:
    return head.startswith(b"RIFF") and head[8:12] == b"WAVE"


def is_recording(path: Path, head: bytes) -> bool:
    return is_wav(head) or path.suffix.lower() in SUFFIXES


def read_start(path: Path, spec: TensorSpec, rate: int) -> tuple[NDArray[Any], str]:
    """As much of the recording as one call takes, and what was done to it, in words."""
    first, *more = itertools.islice(frames(path, spec, rate), 2)
    _, length, _ = _layout(spec)
    rest = "; --dataset takes all of it" if more else ", with silence after the recording if it is shorter"
    return first, f"the first {length} samples{rest}"


def frames(path: Path, spec: TensorSpec, rate: int) -> Iterator[NDArray[Any]]:
    """Consecutive stretches of the recording, each shaped like `spec`. Silence fills up the last."""
    import soundfile  # a device that only runs models need not have it

    channels, length, channels_first = _layout(spec)
    try:
        with soundfile.SoundFile(path) as recording:
            _check(path, recording, spec, channels, rate)
            for frame in recording.blocks(length, always_2d=True, fill_value=0):
                yield _scaled(frame.T if channels_first else frame, spec).reshape(spec.shape)
    except soundfile.SoundFileError as error:
        raise FileError(f"cannot read the recording {path}: {getattr(error, 'error_string', error)}") from None


def _layout(spec: TensorSpec) -> tuple[int, int, bool]:
    """Channels, samples, and whether the channels come first."""
    match [size for size in spec.shape if size != 1]:
        case [length]:
            return 1, length, False
        case [length, 2]:
            return 2, length, False
        case [2, length]:
            return 2, length, True
    raise UsageError(f"the input {spec} is not shaped like samples of sound; compute its features, and give a .npy")


def _check(path: Path, recording: Any, spec: TensorSpec, channels: int, rate: int) -> None:
    if not recording.frames:
        raise FileError(f"{path} holds no samples")
    convert = f"convert it, as with `ffmpeg -i IN -ar {rate} -ac {channels} OUT.wav`"
    if (found := recording.channels) != channels:
        raise UsageError(f"{path} has {found} channel(s), and the input {spec} takes {channels}; {convert}")
    if (found := recording.samplerate) != rate:
        raise UsageError(
            f"{path} is sampled at {found} Hz, not {rate}; {convert}, or give --sample-rate {found} if the model "
            "takes that rate"
        )


def _scaled(samples: NDArray[np.float64], spec: TensorSpec) -> NDArray[Any]:
    if spec.dtype.kind == "f":
        return samples.astype(spec.dtype)
    if spec.scale:
        return spec.quantize(samples)
    if spec.dtype == np.int16:
        return np.clip(np.rint(samples * 2**15), -(2**15), 2**15 - 1).astype(np.int16)
    raise UsageError(f"the input {spec} is neither float, quantized nor int16, so it cannot hold samples of sound")
