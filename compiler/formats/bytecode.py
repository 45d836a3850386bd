"""Reading MLIR bytecode whose TOSA dialect is not the installed one."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tosakit.compiler.formats.syntax import OPAQUE_DIALECT

MAGIC = b"ML\xefR"

_HEADER = re.compile(re.escape(MAGIC) + rb"(.)([^\0]{0,200})\0", re.DOTALL)


@dataclass(frozen=True)
class Header:
    version: int
    producer: str

    @classmethod
    def of(cls, data: bytes) -> Header | None:
        found = _HEADER.match(data)
        return cls(found[1][0] >> 1, found[2].decode(errors="replace")) if found else None


def with_opaque_dialect(data: bytes) -> bytes:
    """Stable bytecode with its TOSA ops, types and attributes under a name of the same length that MLIR lacks."""
    name = OPAQUE_DIALECT.encode()
    renamed = bytearray(re.sub(rb"(?<=[#!])tosa(?=(?:\.\w+)?<[ -~]*>\0)", name, data))
    strings = renamed.rfind(b"builtin\0")  # the table of strings follows the weights, and starts with the dialects
    if (position := renamed.find(b"\0tosa\0", max(strings, 0))) >= 0:
        renamed[position + 1 : position + 5] = name
    return bytes(renamed)
