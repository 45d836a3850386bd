"""Reading TOSA's own flatbuffer through Arm's tosa-tools, with the notes that we put in its first location."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from iree.compiler import ir

from tosakit.compiler.formats import parsing
from tosakit.compiler.formats.saving import arm_tools
from tosakit.compiler.formats.saving.flatbuffer import CHECK_NOTE, FUNCTION_NOTES, MODULE_NOTES
from tosakit.compiler.tosa import Block, Op
from tosakit.compiler.tosa.core.attributes import unescape
from tosakit.runtime.base.errors import FileError

IDENTIFIER = b"TOSA"

_STORED_LOCATION = re.compile(rb'loc\("(loc\([^"]*+)"(?:\(#loc\d*\))?\)')


def parse(data: bytes) -> ir.Module:
    with tempfile.TemporaryDirectory(prefix="tosakit-") as name:
        Path(name, "model.tosa").write_bytes(data)
        flags = ["--deserialize", "model.tosa", "--mlir-print-op-generic", "--mlir-print-debuginfo", "-o", "model.mlir"]
        try:
            arm_tools.run("tosa-translate", flags, Path(name))
        except FileError as error:
            raise FileError(f"{error}. The file is damaged, or from a TOSA version that those tools lack") from None
        text = Path(name, "model.mlir").read_bytes()
    # Arm's reader hands each stored location back as a name.
    module = parsing.parse_text(_STORED_LOCATION.sub(lambda found: unescape(found[1]), text))
    for function in Block(module.body).ops:
        for op in (op for block in function.regions for op in block.ops):
            _restore_notes(module, function, op)
    return module


def message_of_check(op: Op) -> str | None:
    """Of an `identity` that was written in place of a check."""
    notes = _notes_with(CHECK_NOTE, op.mlir.location)
    return None if notes is None else str(notes[CHECK_NOTE].value)


def _notes_with(key: str, location: ir.Location) -> ir.DictAttr | None:
    if not isinstance(location, ir.FusedLoc):
        return None
    notes = None if location.metadata is None else location.metadata.maybe_downcast()
    if isinstance(notes, ir.DictAttr) and key in notes:
        return notes
    return _notes_with(key, location.locations[0]) if location.locations else None


def _restore_notes(module: ir.Module, function: Op, op: Op) -> None:
    if (notes := _notes_with(MODULE_NOTES, op.mlir.location)) is None:
        return
    for target, key in ((module.operation, MODULE_NOTES), (function.mlir, FUNCTION_NOTES)):
        if key not in notes or not isinstance(notes[key], ir.DictAttr):
            raise FileError("its record of names and quantization is damaged")
        for entry in notes[key]:
            target.attributes[entry.name] = entry.attr
