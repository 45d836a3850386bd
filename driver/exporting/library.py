"""The whole way from a model to a folder with its C library."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tosakit.analysis.self_test import self_test
from tosakit.building.compile import Recipe
from tosakit.compiler.backend.c import sources
from tosakit.compiler.backend.c.interface import MARK, Interface
from tosakit.compiler.backend.c.library import check_options, compile_library
from tosakit.exporting.callbacks import with_callbacks
from tosakit.exporting.exported import Exported
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.files import atomic_write, open_file
from tosakit.runtime.base.terminal import size

_SHARED = ("CMakeLists.txt",)  # by the folder's libraries
_SHARED_ON_A_BOARD = (
    *(f"emulator/{name}" for name in ("board.ld", "startup.c", "toolchain.cmake")),
    *(f"zephyr/{name}" for name in ("CMakeLists.txt", "module.yml")),
)


def write_library(
    source: Source, recipe: Recipe, name: str, folder: Path, with_self_test: bool, callbacks: Sequence[str] = ()
) -> Exported:
    """A folder's own CMakeLists.txt, and its own files for Zephyr and QEMU, are left as they are."""
    check_options(name, recipe.options)
    is_for_a_board = recipe.options.is_for_microcontroller
    archive, test = folder / f"lib{name}.a", folder / f"{name}_selftest.c"
    templates = {folder / f"{name}.h": "header", folder / f"{name}.cmake": "target.cmake"}
    templates |= {folder / "zephyr" / f"{name}.cmake": "zephyr/library.cmake"} if is_for_a_board else {}
    for path in filter(_is_the_users, (archive, test, *templates)):
        raise FileError(f"{path} exists, and tosakit did not write it; choose another --name or folder")
    module, functions = with_callbacks(source.load(), callbacks, name) if callbacks else (source.load(), [])
    module = recipe.optimize(module)
    with progress.step("Compiling kernels"):
        library = compile_library(module, name, recipe.options, recipe.dump, functions)
    shared = (*_SHARED, *_SHARED_ON_A_BOARD * is_for_a_board)
    templates |= {folder / each: each for each in shared if not _is_the_users(folder / each)}
    texts = {path: sources.render(template, library.interface) for path, template in templates.items()}
    if with_self_test and (checks := self_test(source, library.interface)):
        texts[test] = checks
    try:
        for parent in {path.parent for path in texts}:
            os.makedirs(parent, exist_ok=True)
        with atomic_write(archive) as file:
            library.write(file)
        test.unlink(missing_ok=True)  # it would be another model's
    except OSError as error:
        raise FileError(f"cannot write into {folder}: {error.strerror or error}") from error
    for path, text in texts.items():
        with atomic_write(path) as file:
            file.write(text.encode())
    return _described(library.interface, folder, [archive, *texts])


def _described(library: Interface, folder: Path, files: list[Path]) -> Exported:
    names = [f"{library.name}_invoke{suffix}" for suffix in library.suffixes]
    facts = {"functions": names, "memory_bytes": library.memory_bytes, "threads": library.threads}
    listed = ", ".join(dict.fromkeys(file.relative_to(folder).parts[0] for file in files))
    notes = [f"An instance takes {size(library.memory_bytes)}. Files: {listed}"]
    if library.float_abi:
        facts |= {key: getattr(library, key) for key in ("float_abi", "flash_bytes", "ram_bytes", "stack_bytes")}
        notes.append(
            f"Flash: {library.flash_bytes:,} bytes. RAM: {library.ram_bytes:,} bytes, with the inputs, the outputs and "
            f"a stack of {library.stack_bytes:,}. Float ABI: {library.float_abi}."
        )
    if callbacks := [f"{library.name}_run_{each.function}" for each in library.callbacks]:
        facts["callbacks"] = callbacks
        notes.append(f"Yours to define: {', '.join(callbacks)}")
    return Exported(files, dict(zip(names, library.signatures, strict=True)), facts, notes)


def _is_the_users(path: Path) -> bool:
    if not os.path.exists(path):
        return False
    with open_file(path) as file:
        if path.suffix == ".a":
            return MARK not in file.read()
        return sources.BANNER.encode() not in file.read(100)
