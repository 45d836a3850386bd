"""A WAV file as the input of a model that takes samples."""

from __future__ import annotations

import itertools
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import open_file

USUAL_RATE = 16000  # of speech models; a model's file does not say what it was trained on


def is_wav(head: bytes) -> bool:
    return head.startswith(b"RIFF") and head[8:12] == b"WAVE"


def read_start(path: Path, spec: TensorSpec, rate: int) -> tuple[NDArray[Any], str]:
    """As much of the recording as one call takes, and what was done to it, in words."""
    first, *more = itertools.islice(frames(path, spec, rate), 2)
    _, length, _ = _layout(spec)
    rest = "; --dataset takes all of it" if more else ", with silence after the recording if it is shorter"
    return first, f"the first {length} samples{rest}"


def frames(path: Path, spec: TensorSpec, rate: int) -> Iterator[NDArray[Any]]:
    """Consecutive stretches of the recording, each shaped like `spec`. Silence fills up the last."""
    channels, length, channels_first = _layout(spec)
    try:
        with open_file(path) as file, wave.open(file) as recording:
            _check(path, recording, spec, channels, rate)
            while data := recording.readframes(length):
                samples = np.zeros(length * channels)
                values = _decoded(data, recording.getsampwidth())
                samples[: len(values)] = values
                frame = samples.reshape(length, channels)
                yield _scaled(frame.T if channels_first else frame, spec).reshape(spec.shape)
            if not recording.tell():
                raise FileError(f"{path} holds no samples")
    except (wave.Error, EOFError, RuntimeError, ValueError) as error:
        raise FileError(
            f"cannot read the recording {path} ({str(error) or 'it is cut short'}); "
            f"save it as integer PCM, as with `ffmpeg -i IN -ar {rate} -ac {channels} OUT.wav`"
        ) from None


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


def _check(path: Path, recording: wave.Wave_read, spec: TensorSpec, channels: int, rate: int) -> None:
    convert = f"convert it, as with `ffmpeg -i IN -ar {rate} -ac {channels} OUT.wav`"
    if (found := recording.getnchannels()) != channels:
        raise UsageError(f"{path} has {found} channel(s), and the input {spec} takes {channels}; {convert}")
    if (found := recording.getframerate()) != rate:
        raise UsageError(
            f"{path} is sampled at {found} Hz, not {rate}; {convert}, or give --sample-rate {found} if the model "
            "takes that rate"
        )


def _decoded(data: bytes, width: int) -> NDArray[np.float64]:
    """From -1 to 1. Samples of one byte are unsigned, and wider ones signed."""
    samples = np.frombuffer(data, np.uint8).reshape(-1, width)
    words = np.zeros((len(samples), 4), np.uint8)
    words[:, 4 - width :] = samples ^ 0x80 if width == 1 else samples
    return words.view("<i4").reshape(-1) / 2**31


def _scaled(samples: NDArray[np.float64], spec: TensorSpec) -> NDArray[Any]:
    if spec.dtype.kind == "f":
        return samples.astype(spec.dtype)
    if spec.scale:
        return spec.quantize(samples)
    if spec.dtype == np.int16:
        return np.floor(samples * 2**15).astype(np.int16)
    raise UsageError(f"the input {spec} is neither float, quantized nor int16, so it cannot hold samples of sound")
