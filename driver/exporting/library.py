"""The whole way from a model to a folder with its C library."""

from __future__ import annotations

import os
from pathlib import Path

from tosakit.analysis.self_test import self_test
from tosakit.building.compile import Recipe
from tosakit.compiler.backend.c import sources
from tosakit.compiler.backend.c.interface import MARK, Interface
from tosakit.compiler.backend.c.library import check_options, compile_library
from tosakit.exporting.exported import Exported
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.files import atomic_write, open_file
from tosakit.runtime.base.terminal import size

_CMAKE_LISTS = "CMakeLists.txt"


def write_library(source: Source, recipe: Recipe, name: str, folder: Path, with_self_test: bool) -> Exported:
    """A folder's own CMakeLists.txt is left as it is."""
    check_options(name, recipe.options)
    archive, header, target, test = (
        folder / f for f in (f"lib{name}.a", f"{name}.h", f"{name}.cmake", f"{name}_selftest.c")
    )
    for path in filter(_is_the_users, (archive, header, target, test)):
        raise FileError(f"{path} exists, and tosakit did not write it; choose another --name or folder")
    module = recipe.optimize(source.load())
    with progress.step("Compiling kernels"):
        library = compile_library(module, name, recipe.options, recipe.dump)
    templates = {header: "header", target: "target.cmake"}
    if not _is_the_users(folder / _CMAKE_LISTS):
        templates[folder / _CMAKE_LISTS] = _CMAKE_LISTS
    texts = {path: sources.render(template, library.interface) for path, template in templates.items()}
    if with_self_test and (checks := self_test(source, library.interface)):
        texts[test] = checks
    try:
        os.makedirs(folder, exist_ok=True)
        with atomic_write(archive) as file:
            library.write(file)
        test.unlink(missing_ok=True)  # it would be another model's
    except OSError as error:
        raise FileError(f"cannot write into {folder}: {error.strerror or error}") from error
    for path, text in texts.items():
        with atomic_write(path) as file:
            file.write(text.encode())
    return _described(library.interface, [archive, *texts])


def _described(library: Interface, files: list[Path]) -> Exported:
    names = [f"{library.name}_invoke{suffix}" for suffix in library.suffixes]
    facts = {"functions": names, "memory_bytes": library.memory_bytes, "threads": library.threads}
    notes = [f"An instance takes {size(library.memory_bytes)}. Files: {', '.join(file.name for file in files)}"]
    return Exported(files, dict(zip(names, library.signatures, strict=True)), facts, notes)


def _is_the_users(path: Path) -> bool:
    if not os.path.exists(path):
        return False
    with open_file(path) as file:
        if path.suffix == ".a":
            return MARK not in file.read()
        return sources.BANNER.encode() not in file.read(100)
