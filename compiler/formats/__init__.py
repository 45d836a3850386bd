"""TOSA in files: MLIR text, MLIR bytecode, and TOSA's own flatbuffer."""

from __future__ import annotations

import os
from pathlib import Path

from iree.compiler import ir

from tosakit.compiler.errors import FileError, UsageError
from tosakit.compiler.files import atomic_write
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.module import Module, new_context

SUFFIXES = (".mlir", ".mlirbc", ".tosa")


def read_module(path: str | os.PathLike[str], options: ImportOptions | None = None) -> Module:
    try:
        return Module(ir.Module.parse(Path(path).read_bytes(), new_context()))
    except (OSError, ir.MLIRError) as error:
        raise FileError(f"cannot read {os.fspath(path)}: {error}") from None


def write_module(module: Module, path: str | os.PathLike[str]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".mlir", ".mlirbc"):
        raise UsageError(f"cannot save TOSA as {os.fspath(path)}: end the name in .mlir or .mlirbc")
    with atomic_write(path) as file:
        text = suffix == ".mlir"
        file.write(module.mlir.operation.get_asm(binary=True, enable_debug_info=True) if text else module.bytecode())
