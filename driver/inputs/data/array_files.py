"""Inputs read from the files that people have, and outputs written for NumPy. Nothing is ever unpickled."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tosakit.inputs.data import audio, images, pixels
from tosakit.runtime.abi.signature import TensorSpec, type_name
from tosakit.runtime.arguments import conform
from tosakit.runtime.base import sniff
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import atomic_write, open_file
from tosakit.runtime.memory import byte_count
from tosakit.runtime.sizes import shaped_for

RAW_SUFFIXES = (".bin", ".raw", ".dat")


@dataclass(frozen=True)
class InputReader:
    """`say` is told what was done to an image or a recording."""

    specs: Sequence[TensorSpec]
    normalize: str | None
    quantize: bool
    say: Callable[[str], None]
    sample_rate: int | None = None

    def read(self, arguments: Sequence[str]) -> list[NDArray[Any]]:
        """An argument is `FILE` for the next input, `NAME=FILE`, or an .npz of several."""
        readers: dict[int, Callable[[TensorSpec], NDArray[Any]]] = {}
        unnamed = []
        names = [spec.name for spec in self.specs]
        for name, reader in (pair for argument in arguments for pair in self._readers(argument)):
            if name is None:
                unnamed.append(reader)
            elif names.index(name) in readers:
                raise UsageError(f"the input {name!r} was given twice")
            else:
                readers[names.index(name)] = reader
        free = [position for position in range(len(names)) if position not in readers]
        if len(unnamed) != len(free):
            problem = (
                f"the input {names[free[len(unnamed)]]!r} is missing" if len(unnamed) < len(free) else "too many inputs"
            )
            raise UsageError(f"{problem}; give --input FILE for each of {'; '.join(map(str, self.specs)) or 'none'}")
        readers |= dict(zip(free, unnamed, strict=True))
        return [converted(readers[at](spec), spec, self.normalize, self.quantize) for at, spec in enumerate(self.specs)]

    def _readers(self, argument: str) -> list[tuple[str | None, Callable[[TensorSpec], NDArray[Any]]]]:
        name, path = self._split(argument)
        if path.exists() and not path.is_file():  # an input is opened twice, which would lose the start of a pipe
            raise FileError(f"cannot read the input {path}: it is a folder, a pipe or a device; give one file")
        with open_file(path) as file:
            head = file.read(4096)
        if not head.startswith(b"PK\x03\x04") or path.suffix.lower() in RAW_SUFFIXES:
            return [(name, lambda spec: self._single(path, head, spec))]
        with explained(path), zipfile.ZipFile(path) as archive:
            keys = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        wanted = [spec.name for spec in self.specs if name in (None, spec.name) and spec.name in keys]
        if wanted:
            return [(key, _member_reader(path, key)) for key in dict.fromkeys(wanted)]
        if len(keys) == 1 or (keys and not name and keys == [f"arr_{i}" for i in range(len(keys))]):
            return [(name, _member_reader(path, key)) for key in keys]
        raise UsageError(f"{path} holds the arrays {keys}, and the model takes {[spec.name for spec in self.specs]}")

    def _split(self, argument: str) -> tuple[str | None, Path]:
        """Both a name and a path may hold an equals sign."""
        for spec in sorted(self.specs, key=lambda spec: -len(spec.name)):
            if argument.startswith(f"{spec.name}="):
                return spec.name, Path(argument[len(spec.name) + 1 :])
        name, equals, path = argument.partition("=")
        if equals and not os.path.exists(argument) and os.path.exists(path):
            raise UsageError(f"the input {name!r} does not exist; the model takes {'; '.join(map(str, self.specs))}")
        return None, Path(argument)

    def _single(self, path: Path, head: bytes, spec: TensorSpec) -> NDArray[Any]:
        suffix = path.suffix.lower()
        if head.startswith(npy.MAGIC_PREFIX):
            with open_file(path) as file, explained(path):
                return _read_npy(file, path, spec)
        if suffix in RAW_SUFFIXES:
            return _read_raw(path, spec)
        if suffix in images.SUFFIXES or head.startswith(images.MAGICS):
            array, treatment = images.read_image(path, spec, self.normalize)
            self.say(f"{path.name}: {treatment} (see --normalize)")
            return array
        if audio.is_recording(path, head):
            array, treatment = audio.read_whole(path, spec, self.sample_rate)
            self.say(f"{path.name}: {treatment}")
            return array
        found = sniff.describe(head) or "of no kind that tosakit knows"
        raise FileError(f"{path} is {found}. An input is a .npy, a .npz, an image, a WAV, or raw bytes named .bin")


def converted(array: NDArray[Any], spec: TensorSpec, normalize: str | None, quantize: bool) -> NDArray[Any]:
    """`array` in the shape and the dtype of `spec`.

    Real values are quantized only on request, and bytes are scaled only as the user or the model's metadata says.
    """
    spec = shaped_for(spec, array.shape)
    array = array.reshape(spec.shape)
    takes_reals = spec.shape and (spec.scale or spec.dtype.kind == "f")
    if array.dtype == np.uint8 != spec.dtype and takes_reals and pixels.normalization_of(spec, normalize):
        array = pixels.scaled_array(array, spec, normalize)
    elif quantize and spec.scale and array.dtype.kind == "f" and spec.dtype.kind != "f":
        array = spec.quantize(array)
    return conform(array, spec)


def _member_reader(path: Path, key: str) -> Callable[[TensorSpec], NDArray[Any]]:
    def read(spec: TensorSpec) -> NDArray[Any]:
        with explained(path), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            return _read_npy(file, path, spec)

    return read


def npy_header(file: IO[bytes], path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. The file is left at the first element."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.kind not in "biufc":
        held = "Python objects, which tosakit never unpickles" if dtype.hasobject else f"{dtype.name} values"
        raise FileError(f"{path} holds {held}; save an array of numbers")
    return shape, fortran, dtype


def _read_npy(file: IO[bytes], path: Path, spec: TensorSpec) -> NDArray[Any]:
    """The header is checked first, so that it cannot ask for more memory than the input needs."""
    shape, _, dtype = npy_header(file, path)
    spec = shaped_for(spec, shape)
    if without_ones(shape) != without_ones(spec.shape):  # axes of one element, such as a batch, move no data
        expected, found = type_name(spec.dtype, spec.shape), type_name(dtype, shape)
        resize = f"; to compile for that shape, give --input-shape {spec.name}={'x'.join(map(str, shape))}"
        hint = resize if len(shape) == len(spec.shape) and sorted(shape) != sorted(spec.shape) and all(shape) else ""
        raise UsageError(f"the input {spec.name!r} must be {expected}, and {path} holds {found}{hint}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_raw(path: Path, spec: TensorSpec) -> NDArray[Any]:
    needed = byte_count(spec)
    with open_file(path) as file:
        if (found := os.fstat(file.fileno()).st_size) != needed:
            raise UsageError(f"the input {spec} takes {needed} bytes, and {path} has {found}")
        return from_raw(file.read(), spec)


def from_raw(data: bytes, spec: TensorSpec) -> NDArray[Any]:
    return np.frombuffer(data, np.uint8 if spec.dtype.kind == "b" else spec.dtype.newbyteorder("<")).reshape(spec.shape)


def without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        OSError,
        RuntimeError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FileError(f"{path} is damaged or cut short: {str(error)[:200]}") from None


def check_output_name(path: str, specs: Sequence[TensorSpec]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix != ".npz" and (suffix != ".npy" or len(specs) != 1):
        raise UsageError(f"cannot write {len(specs)} output(s) to {path}; a .npz holds any number, and a .npy one")


def write_outputs(path: str, specs: Sequence[TensorSpec], arrays: Sequence[NDArray[Any]]) -> None:
    with atomic_write(path) as file:
        for member, array in zip(_members(path, file, specs), arrays, strict=True):
            npy.write_array(member, array)


def write_stacked(path: str, specs: Sequence[TensorSpec], results: Iterable[tuple[str, Sequence[NDArray[Any]]]]) -> int:
    """The outputs of named items, stacked along a new first axis. They wait on disk until their number is known."""
    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in specs]
        count, shapes = 0, [spec.shape for spec in specs]
        for name, arrays in results:
            if count and shapes != [array.shape for array in arrays]:
                raise UsageError(f"the outputs for {name} have another shape, so they cannot be stacked; leave out -o")
            count, shapes = count + 1, [array.shape for array in arrays]
            for spool, array in zip(spools, arrays, strict=True):
                spool.write(array.tobytes())
        file = stack.enter_context(atomic_write(path))
        for member, spool, spec, shape in zip(_members(path, file, specs), spools, specs, shapes, strict=True):
            header = {"descr": npy.dtype_to_descr(spec.dtype), "fortran_order": False, "shape": (count, *shape)}
            npy.write_array_header_1_0(member, header)
            spool.seek(0)
            shutil.copyfileobj(spool, member)
    return count


def _members(path: str, file: IO[bytes], specs: Sequence[TensorSpec]) -> Iterator[IO[bytes]]:
    """Where each output goes. An .npz has each under its name, or under its position if two names are alike."""
    if Path(path).suffix.lower() == ".npy":
        yield file
        return
    keys = [spec.name for spec in specs]
    if len(set(keys)) < len(keys) or not all(key.isprintable() for key in keys):
        keys = [f"arr_{position}" for position in range(len(keys))]
    with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output called "file" for its own argument
        for key in keys:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                yield member
