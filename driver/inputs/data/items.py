"""The items of a data set as they are stored, one at a time: in a folder, a stack of arrays, a stream or Python."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tosakit.inputs.data import audio, images
from tosakit.inputs.data.array_files import RAW_SUFFIXES, explained, from_raw, npy_header
from tosakit.inputs.data.labels import classes_of_folders
from tosakit.runtime.abi.signature import Signature, TensorSpec
from tosakit.runtime.arguments import as_array, in_order
from tosakit.runtime.base import sniff
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import open_file
from tosakit.runtime.memory import byte_count
from tosakit.runtime.sizes import open_inputs

_SUFFIXES = (".npy", ".npz", *audio.SUFFIXES, *RAW_SUFFIXES, *images.SUFFIXES)
_UNREAD_MEDIA = (".heic", ".heif", ".avif", ".m4a")  # skipping these would lose data
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")


@dataclass(frozen=True)
class Item:
    """An array for each input, in the shape that it was stored in. A batch has several labels."""

    name: str
    arrays: list[NDArray[Any]]
    labels: tuple[int, ...] = ()


@dataclass(frozen=True)
class ItemReader:
    """`signature` decides the size of images, of stretches of sound and of raw frames."""

    signature: Signature
    normalize: str | None
    sample_rate: int | None
    label_names: Sequence[str] | None
    say: Callable[[str], None]

    def of_path(self, path: Path) -> tuple[Iterator[Item], int | None]:
        """The items, and how many there are if that is known."""
        if not path.is_file() and not path.is_dir():  # a pipe
            return self._raw_file(path, path.name), None
        if path.is_file():
            return self._file(path, path.name, stacked=True), None
        files = _files_in(path)
        folders = sorted({file.parts[0] for file in files if len(file.parts) > 1})
        classes = classes_of_folders(folders, self.label_names, self.signature.outputs)
        items = (
            replace(item, labels=(classes[file.parts[0]],)) if file.parts[0] in classes else item
            for file in files
            for item in self._file(path / file, file.as_posix(), stacked=False)
        )
        return items, len(files)

    def of_stream(self, stream: IO[bytes], name: str) -> Iterator[Item]:
        """Frames of raw little-endian values, each input's after the other's."""
        specs = self.signature.inputs
        counts = [byte_count(spec) for spec in specs]
        starts = list(itertools.accumulate(counts, initial=0))
        for index, frame in enumerate(iter(lambda: stream.read(starts[-1]), b"")):
            if index == 0 and (audio.is_wav(frame) or frame.startswith((npy.MAGIC_PREFIX, b"\x89PNG\r\n"))):
                raise UsageError(f"{name} starts with a file's header, not with raw values; give that file's path")
            if len(frame) < starts[-1]:
                raise UsageError(
                    f"{name} ends {len(frame)} bytes into frame {index}, and a frame of "
                    f"{'; '.join(map(str, specs))} has {starts[-1]} bytes"
                )
            arrays = [
                from_raw(frame[start:end], spec)
                for spec, (start, end) in zip(specs, itertools.pairwise(starts), strict=True)
            ]
            yield Item(f"{name}[{index}]", arrays)

    def of_values(self, values: Iterable[Any]) -> Iterator[Item]:
        for index, value in enumerate(values):
            inputs, label = self._split(value)
            if len(inputs) == 1 and isinstance(inputs[0], str | os.PathLike):
                items = self._file(Path(inputs[0]), os.fspath(inputs[0]), stacked=False)
                yield from (replace(item, labels=_labels(label) or item.labels) for item in items)
                continue
            try:
                arrays = [as_array(x, "an input") for x in in_order(self.signature.inputs, inputs, {})]
            except UsageError as error:
                raise UsageError(f"item {index} of the data set: {error}") from None
            yield Item(f"item {index}", [x.copy() for x in arrays], _labels(label))  # a generator may reuse its buffer

    def _split(self, value: Any) -> tuple[Sequence[Any], Any]:
        """One call's inputs, and the label that comes with them in a data loader's items."""
        names = [spec.name for spec in self.signature.inputs]
        if isinstance(value, Mapping):
            label = next((value[key] for key in _LABEL_KEYS if key in value and key not in names), None)
            rest = {key: x for key, x in value.items() if key in names or key not in _LABEL_KEYS}
            if set(names) <= set(rest):
                return [rest[name] for name in names], label
            return (list(rest.values()) if len(rest) == len(names) == 1 else [rest]), label
        if not isinstance(value, tuple | list) or (len(names) == 1 and all(isinstance(x, int | float) for x in value)):
            return [value], None
        if len(value) == 2 and _holds_inputs(value[0]):
            return self._split(value[0])[0], value[1]
        return (value[:-1], value[-1]) if len(value) == len(names) + 1 else (value, None)

    def _file(self, path: Path, name: str, *, stacked: bool) -> Iterator[Item]:
        with open_file(path) as file:
            head = file.read(4096)
        suffix = path.suffix.lower()
        if head.startswith(npy.MAGIC_PREFIX) or (head.startswith(b"PK\x03\x04") and suffix not in RAW_SUFFIXES):
            yield from self._arrays(path, name, stacked, zipped=head.startswith(b"PK"))
        elif suffix in RAW_SUFFIXES:
            yield from self._raw_file(path, name)
        elif audio.is_recording(path, head):
            self._only_input(path)
            for index, piece in enumerate(audio.stretches(path, open_inputs([self.signature])[0], self.sample_rate)):
                yield Item(f"{name}[{index}]", [piece])
        elif suffix in images.SUFFIXES or head.startswith(images.MAGICS):
            spec = self._only_input(path)
            one = replace(spec, shape=(1, *spec.shape[1:])) if len(spec.shape) == 4 else spec
            array, treatment = images.read_image(path, one, self.normalize)
            self.say(f"images are {treatment} (see --normalize, or tosakit.DataSet)")
            yield Item(name, [array])
        else:
            found = sniff.describe(head) or "of no kind that tosakit knows"
            raise FileError(f"{path} is {found}. A data set holds .npy, .npz, images, WAVs, or raw bytes named .bin")

    def _raw_file(self, path: Path, name: str) -> Iterator[Item]:
        with open_file(path) as file:
            yield from self.of_stream(file, name)

    def _only_input(self, path: Path) -> TensorSpec:
        if len(specs := self.signature.inputs) != 1:
            raise UsageError(f"{path} is one input, and the model takes {'; '.join(map(str, specs))}; use .npz files")
        return specs[0]

    def _arrays(self, path: Path, name: str, stacked: bool, *, zipped: bool) -> Iterator[Item]:
        with explained(path), contextlib.ExitStack() as opened:
            files: list[IO[bytes]]
            if zipped:
                archive = opened.enter_context(zipfile.ZipFile(path))
                files = [opened.enter_context(archive.open(f"{key}.npy")) for key in self._keys(path, archive)]
            else:
                self._only_input(path)
                files = [opened.enter_context(open_file(path))]
            stacks, specs = [_Stack(file, path) for file in files], self.signature.inputs
            count = len(specs)
            if not stacked or all(stack.shape == spec.shape for stack, spec in zip(stacks, specs, strict=False)):
                arrays = [stack.whole() for stack in stacks]
                yield Item(name, arrays[:count], _labels(*arrays[count:]))
                return
            if len({stack.shape[:1] for stack in stacks}) > 1 or not stacks[0].shape:
                shapes = ", ".join(str(list(stack.shape)) for stack in stacks)
                raise UsageError(f"{path} holds arrays of the shapes {shapes}; stack the items along the first axis")
            for index, rows in enumerate(zip(*(stack.rows() for stack in stacks), strict=True)):
                yield Item(f"{name}[{index}]", list(rows[:count]), _labels(*rows[count:]))

    def _keys(self, path: Path, archive: zipfile.ZipFile) -> list[str]:
        """The array of each input, and then that of the labels if there is one."""
        keys = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        names = [spec.name for spec in self.signature.inputs]
        labels = [key for key in _LABEL_KEYS if key in keys and key not in names][:1]
        rest = [key for key in keys if key not in labels]
        if set(names) <= set(keys):
            return names + labels
        if len(rest) == len(names) == 1:
            return rest + labels
        if keys == [f"arr_{i}" for i in range(len(keys))] and len(keys) - len(names) in (0, 1):
            return keys
        raise UsageError(f"{path} holds the arrays {keys}; name them after the inputs, {names}, and 'labels'")


class _Stack:
    """A .npy that is read a row at a time, so that it need not fit in memory."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file = file
        self.shape, self._fortran, self._dtype = npy_header(file, path)

    def whole(self) -> NDArray[Any]:
        return self._read(self.shape[::-1]).T if self._fortran else self._read(self.shape)

    def rows(self) -> Iterator[NDArray[Any]]:
        if self._fortran:
            return map(np.asarray, self.whole())
        return (self._read(self.shape[1:]) for _ in range(self.shape[0]))

    def _read(self, shape: tuple[int, ...]) -> NDArray[Any]:
        count = math.prod(shape)
        return np.frombuffer(self._file.read(count * self._dtype.itemsize), self._dtype, count).reshape(shape).copy()


def _holds_inputs(value: Any) -> bool:
    """A data loader turns a tuple of inputs into a list."""
    is_list_of_arrays = isinstance(value, list) and all(getattr(x, "ndim", 0) for x in value)
    return isinstance(value, Mapping | tuple) or is_list_of_arrays


def _labels(given: Any = None) -> tuple[int, ...]:
    """Class numbers. Any other target, such as a regression's or a detector's, is no label."""
    try:
        array = as_array(given, "a label")
    except UsageError:
        return ()
    whole = array.dtype.kind != "c" and np.isfinite(array).all() and (array == np.floor(array * 1.0)).all()
    return tuple(map(int, array.reshape(-1))) if whole and array.size == len(np.atleast_1d(array)) else ()


def _files_in(folder: Path) -> list[Path]:
    """In the order that people number them, less notes and what file managers and archivers leave behind."""

    def refuse(error: OSError) -> None:
        raise FileError(f"cannot read {error.filename}: {error.strerror}")

    def numbered(path: Path) -> list[list[Any]]:
        return [[int(x) if at % 2 else x for at, x in enumerate(re.split(r"([0-9]+)", part))] for part in path.parts]

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        wanted = (name for name in folders if not name.startswith((".", "__MACOSX", "@eaDir")))
        folders[:] = [name for name in wanted if os.path.realpath(Path(parent, name)) not in seen]
        files += [Path(parent, name) for name in names if not name.startswith(".") and _is_data(Path(parent, name))]
    return sorted((file.relative_to(folder) for file in files), key=numbered)


def _is_data(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES + _UNREAD_MEDIA:
        return True
    if not path.is_file():
        return False
    with open_file(path) as file:
        return file.read(8).startswith(images.MAGICS)
