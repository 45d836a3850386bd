"""The whole way from a model to a folder with its WebAssembly, its ES module and that module's types."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tosakit.building.compile import Recipe
from tosakit.compiler.backend.js import sources
from tosakit.compiler.backend.js.linking import compile_wasm, for_wasm
from tosakit.exporting.exported import Exported
from tosakit.inputs.models.sources import Source
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.files import atomic_write, make_folder
from tosakit.runtime.base.terminal import size


def write_javascript(source: Source, recipe: Recipe, name: str, folder: Path) -> Exported:
    recipe = replace(recipe, options=for_wasm(name, recipe.options))
    files = [folder / f"{name}{suffix}" for suffix in (".wasm", ".js", ".d.ts")]
    for path in files:
        if path.exists() and not sources.is_ours(path):
            raise FileError(f"{path} exists, and tosakit did not write it; choose another --name or folder")
    module = recipe.optimize(source.load())
    with progress.step("Compiling kernels"):
        wasm = compile_wasm(module, name, recipe.options, recipe.dump)
    contents = wasm.pieces, [sources.es_module(name).encode()], [sources.types(wasm.interface).encode()]
    make_folder(folder)
    for path, pieces in zip(files, contents, strict=True):
        with atomic_write(path) as file:
            file.writelines(pieces)
    functions = {signature.function: signature for signature in wasm.interface.signatures}
    notes = [f"An instance takes {size(wasm.memory_bytes)}. Files: {', '.join(path.name for path in files)}"]
    return Exported(files, functions, {"target": wasm.interface.target, "memory_bytes": wasm.memory_bytes}, notes)
