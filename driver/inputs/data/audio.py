"""A recording as the input of a model that takes samples."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import open_file
from tosakit.runtime.sizes import OpenSpec

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
_MP3_START = re.compile(rb"ID3|\xff[\xe0-\xff]")
_MP3_PADDING = 8  # frame starts, true or by chance, in what an encoder may add at the end
_USUAL_RATE = 16000  # of speech models, for one that does not say its own


def is_wav(head: bytes) -> bool:
    return head.startswith(b"RIFF") and head[8:12] == b"WAVE"


def is_recording(path: Path, head: bytes) -> bool:
    return is_wav(head) or path.suffix.lower() in SUFFIXES


def read_whole(path: Path, spec: TensorSpec, rate: int | None) -> tuple[NDArray[Any], str]:
    """The recording as one call's input, and what was done to it, in words."""
    samples, axis, rate = _read(path, spec, rate)
    length, words = _call_length(spec, axis, len(samples)), f"{len(samples)} samples at {rate} Hz"
    if len(samples) > length:
        raise UsageError(
            f"{path} has {len(samples)} samples, and a call takes {length}; "
            "give it as --dataset, which makes a call for each stretch"
        )
    return _stretch(samples, spec, axis, length), words + f", and silence up to {length}" * (len(samples) < length)


def stretches(path: Path, spec: TensorSpec, rate: int | None) -> Iterator[NDArray[Any]]:
    """The recording in pieces shaped like `spec`. Silence fills up the last, unless a call may be shorter."""
    samples, axis, _ = _read(path, spec, rate)
    length = spec.shape[axis]
    for start in range(0, len(samples), length):
        piece = samples[start : start + length]
        yield _stretch(piece, spec, axis, _call_length(spec, axis, len(piece)))


def _call_length(spec: TensorSpec, axis: int, count: int) -> int:
    """How many samples a call on `count` of them has."""
    if not isinstance(spec, OpenSpec):
        return spec.shape[axis]
    return next((length for length in spec.accepted(axis) if length >= count), spec.shape[axis])


def _stretch(samples: NDArray[np.float32], spec: TensorSpec, axis: int, length: int) -> NDArray[Any]:
    filled = np.pad(samples, [(0, length - len(samples)), (0, 0)])
    channels_first = 2 in spec.shape[:axis]
    return _scaled(filled.T if channels_first else filled, spec).reshape(_with_length(spec.shape, axis, length))


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _layout(spec: TensorSpec) -> tuple[int, int]:
    """The number of channels, and the axis of time."""
    match [(axis, size) for axis, size in enumerate(spec.shape) if size != 1]:
        case [(axis, _)]:
            return 1, axis
        case [(axis, _), (_, 2)] | [(_, 2), (axis, _)]:
            return 2, axis
    raise UsageError(f"the input {spec} is not shaped like samples of sound; compute its features, and give a .npy")


def _read(path: Path, spec: TensorSpec, rate: int | None) -> tuple[NDArray[np.float32], int, int]:
    """The samples, the axis of `spec` that they lie along, and their rate.

    They are decoded in one read: GSM cannot seek, and an MP3 loses its bit reservoir wherever it does.
    """
    import soundfile  # a device that only runs models need not have it

    channels, axis = _layout(spec)
    try:
        with open_file(path) as file:
            is_mp3 = _MP3_START.match(file.peek(3))
            with soundfile.SoundFile(file if is_mp3 else path) as recording:
                _check(path, recording, spec, channels, rate)
                samples = recording.read(recording.frames, "float32", always_2d=True)
            # The decoder stops at the length that the first frame states, or at a guess from its bit rate.
            rest = file.read() if is_mp3 else b""
        if _MP3_START.match(rest) and len(_MP3_START.findall(rest)) > _MP3_PADDING:
            raise FileError(f"{path} goes on past the length that it states; convert it with `ffmpeg -i IN OUT.wav`")
    except soundfile.SoundFileError as error:
        raise FileError(f"cannot read the recording {path}: {getattr(error, 'error_string', error)}") from None
    except (MemoryError, ValueError):
        raise FileError(f"{path} gives no length, or one too great for memory; save it again in parts") from None
    if not len(samples):
        raise FileError(f"{path} holds no samples")
    return samples, axis, recording.samplerate


def _check(path: Path, recording: Any, spec: TensorSpec, channels: int, given_rate: int | None) -> None:
    rate = given_rate or spec.metadata.sample_rate or _USUAL_RATE
    convert = f"convert it, as with `ffmpeg -i IN -ar {rate} -ac {channels} OUT.wav`"
    if (found := recording.channels) != channels:
        raise UsageError(f"{path} has {found} channel(s), and the input {spec} takes {channels}; {convert}")
    if (found := recording.samplerate) != rate:
        if rate == spec.metadata.sample_rate:
            raise UsageError(f"{path} is sampled at {found} Hz, and the model's metadata asks for {rate}; {convert}")
        raise UsageError(
            f"{path} is sampled at {found} Hz, not {rate}; {convert}, or give --sample-rate {found} if the model "
            "takes that rate"
        )


def _scaled(samples: NDArray[np.float32], spec: TensorSpec) -> NDArray[Any]:
    if spec.dtype.kind == "f":
        return samples.astype(spec.dtype)
    if spec.scale:
        return spec.quantize(samples)
    if spec.dtype == np.int16:
        return np.clip(np.rint(samples * 2**15), -(2**15), 2**15 - 1).astype(np.int16)
    raise UsageError(f"the input {spec} is neither float, quantized nor int16, so it cannot hold samples of sound")
