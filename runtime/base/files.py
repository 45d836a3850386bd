"""Reading files, and writing them so that they are either whole or untouched."""

import io
import os
import reprlib
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from tosakit.runtime.base.errors import FileError, UsageError

Buffer = TypeVar("Buffer")


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only when the block ends without an exception.

    A `durable` file is on the disk by then, so a power cut cannot empty it.
    """
    check_path(path)
    target = Path(os.path.realpath(path))
    partial = target.parent / f".tosakit-{secrets.token_hex(6)}.partial"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe must not be replaced
            with open(path, "wb") as file:
                yield file
            return
        try:
            with open(partial, "xb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot write into {path}: {error.strerror or error}") from error


def read_file(path: str | os.PathLike[str], allocate: Callable[[int], Buffer]) -> Buffer:
    """The contents of a file, in memory from `allocate`."""
    with open_file(path) as file:
        contents = allocate(os.fstat(file.fileno()).st_size)
        file.readinto(contents)  # type: ignore[arg-type]
        return contents


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    """Yield a file to read, and report a failure as a `FileError`."""
    check_path(path)
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise FileError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error


def decoded(data: bytes, errors: str = "strict") -> str:
    """Text as editors save it: UTF-8, or what its byte order mark says."""
    import webencodings  # a device that only runs models has none

    return str(webencodings.decode(data, "utf-8", errors)[0])


def check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise UsageError(f"a path is needed, not {reprlib.repr(path)}")


def cache_folder() -> Path | None:
    """Where results are kept between runs, or None if TOSAKIT_CACHE_DIR is set to nothing."""
    import platformdirs  # a device that only runs models has none

    if (chosen := os.environ.get("TOSAKIT_CACHE_DIR")) is not None:
        return Path(chosen) if chosen else None
    return platformdirs.user_cache_path("tosakit")
