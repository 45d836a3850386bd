"""Reading TOSA: MLIR text (.mlir), MLIR bytecode (.mlirbc), and TOSA's own flatbuffer (.tosa).

Reading never relies on the installed TOSA dialect's syntax or bytecode, which change between LLVM versions. A file is
parsed into opaque ops (`parsing`), and those are built again as today's (`importer`, `upgrade`).
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from iree.compiler import ir

from tosakit.compiler.formats import bytecode, flatbuffer, importer, parsing
from tosakit.compiler.formats.saving import stamp
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base import sniff
from tosakit.runtime.base.errors import BuildError, Error, FileError, UsageError

if TYPE_CHECKING:
    from tosakit.compiler.frontends.options import ImportOptions


def read_module(path: str | os.PathLike[str], options: ImportOptions | None = None) -> Module:
    """The contents decide the format, whatever the file is called."""
    try:
        if options and options.gradients:
            raise UsageError("gradients need a PyTorch model")
        data = Path(path).read_bytes()
        input_shapes, signature = (options.input_shapes, options.signature) if options else ({}, None)
        module = importer.rebuild(_parse_known_format(data), Path(path).name, input_shapes, signature)
        parsing.verify_safely(module)
    except OSError as error:
        raise FileError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from None
    except Error as error:
        kind = FileError if isinstance(error, FileError | BuildError) else type(error)
        raise kind(f"cannot read {os.fspath(path)}: {error}") from None
    return module


def _parse_known_format(data: bytes) -> ir.Module:
    """The bytes are searched for a stamp only as a last resort, since a layer's name could look like one."""
    try:
        parsed = _parse(data)
    except FileError:
        stamp.refuse_newer(data)
        raise
    if stamp.ATTRIBUTE in parsed.operation.attributes:
        stamp.refuse_newer(str(parsed.operation.attributes[stamp.ATTRIBUTE]).encode())
    return parsed


def _parse(data: bytes) -> ir.Module:
    is_bytecode = data.startswith(bytecode.MAGIC)
    is_flatbuffer = data[4:8] == flatbuffer.IDENTIFIER and b"\0" in data[:4]
    try:
        if is_bytecode or is_flatbuffer:
            return parsing.parse_bytecode(data) if is_bytecode else flatbuffer.parse(data)
        return parsing.parse_text(data)
    except FileError:
        expected = is_bytecode or is_flatbuffer or re.search(rb"tosa\.\w|func\.func|module\s*\{", data)
        if (not expected or sniff.line_endings_converted(data)) and (description := sniff.describe(data)):
            raise FileError(f"it holds no TOSA: it is {description}") from None
        raise
