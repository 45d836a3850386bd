"""TOSA as a frontend: a saved file, or a module that is imported already."""

from __future__ import annotations

from pathlib import Path
from typing import NoReturn

from tosakit.compiler.formats.reading import read_module
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import UsageError


def import_model(source: Module | Path, options: ImportOptions) -> Module:
    if options.lengths:
        raise UsageError("TOSA does not say what depends on a size; give pad with the model that it was made from")
    if not isinstance(source, Module):
        return read_module(source, options)
    if options.input_shapes or options.signature:
        raise UsageError("a module is already imported, so its shapes are fixed; give its options to tosakit.load")
    return source


def import_layers(source: Module | Path, options: ImportOptions) -> NoReturn:
    raise UsageError("TOSA has no framework to give its layers' values; --verify-each finds a pass at fault")
