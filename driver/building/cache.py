"""Compiled modules, kept by a digest of everything that decides their bytes.

The cache is only ever a short cut: if it cannot be read or written, the model is compiled as if it were empty.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

from tosakit import building, compiler, inputs, passes, pipeline, runtime
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import Error, FileError
from tosakit.runtime.base.files import atomic_write, cache_folder
from tosakit.runtime.base.versions import version_of
from tosakit.runtime.executable import Executable, open_executable

MOST_BYTES = 2 << 30
_PACKAGES = ("iree-base-compiler", "llvmlite", "numpy")


def key_of_source(source: Source, builtin_passes: str, options: BuildOptions) -> str | None:
    """A key that needs no import, or None where the user's own code could change what the import gives."""
    frontend = source.frontend
    if (
        source.options.example_inputs is not None
        or source.options.custom_ops
        or (frontend.traces and sys.modules.keys() & frontend.distributions)  # it may hold the user's layers or ops
    ):
        return None
    if isinstance(source.model, Path):
        try:
            contents = _digest_of_files([source.model, *frontend.files_beside(source.model)])
        except (OSError, ImportError, Error):  # the import will say what is wrong
            return None
    elif isinstance(source.model, bytes | bytearray | memoryview):
        contents = hashlib.sha256(source.model).hexdigest()
    else:
        return None
    versions = list(map(version_of, frontend.distributions))
    return _key(options, contents, frontend.name, source.options, source.sizes, builtin_passes, versions)


def key_of_module(module: Module, options: BuildOptions) -> str:
    """The module is what the passes left, so this covers a plugin whatever it reads or imports."""
    digest = hashlib.sha256()
    module.mlir.operation.write_bytecode(SimpleNamespace(write=digest.update))
    return _key(options, digest.hexdigest())


def fetch(key: str, threads: int | None) -> Executable | None:
    try:
        executable = open_executable(_entry(key), threads, "the executable")
    except FileError:  # missing, or damaged and about to be replaced
        return None
    with contextlib.suppress(OSError):
        os.utime(_entry(key))
    return executable


def store(key: str, vmfb: Path) -> None:
    entry = _entry(key)
    with contextlib.suppress(OSError, FileError):
        size = vmfb.stat().st_size
        if size <= MOST_BYTES:
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _shrink(entry.parent, MOST_BYTES - size)
            with open(vmfb, "rb") as source, atomic_write(entry, durable=False) as file:
                shutil.copyfileobj(source, file)


def _shrink(folder: Path, limit: int) -> None:
    """Drop the entries that were used least recently."""
    entries = [(path, path.stat()) for pattern in ("*.vmfb", ".tosakit-*.partial") for path in folder.glob(pattern)]
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
        limit -= status.st_size
        if limit < 0:
            path.unlink(missing_ok=True)


def _folder() -> Path:
    folder = cache_folder()
    assert folder is not None
    return folder


def _entry(key: str) -> Path:
    return _folder() / "modules" / f"{key}.vmfb"


def _key(options: BuildOptions, *parts: object) -> str:
    options = dataclasses.replace(options, threads=host.thread_count(options.threads))
    return hashlib.sha256(repr((options, _toolchain(), parts)).encode()).hexdigest()


@functools.cache
def _toolchain() -> str:
    """The source itself and not its version number, which stays the same while somebody edits a kernel."""
    packages = (building, inputs, pipeline, compiler, passes, runtime)
    files = [file for package in packages for file in Path(package.__path__[0]).rglob("*.py")]
    return repr((_digest_of_files(files), list(map(version_of, _PACKAGES)), host.identity()))


def _digest_of_files(paths: Iterable[Path]) -> str:
    """Folders count with the names of the files inside them."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with open(file, "rb") as stream:
                digest.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
