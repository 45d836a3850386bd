"""A static library in the common `ar` format, with the index of symbols that linkers want."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60


@dataclass(frozen=True)
class Member:
    name: str
    symbols: Sequence[str]
    size: int
    write: Callable[[BinaryIO], object]

    @classmethod
    def of(cls, name: str, symbols: Sequence[str], contents: bytes) -> Member:
        return cls(name, symbols, len(contents), lambda file: file.write(contents))


def write_archive(file: BinaryIO, members: Sequence[Member]) -> None:
    names = [symbol.encode() + b"\0" for member in members for symbol in member.symbols]
    sizes = [4 + 4 * len(names) + sum(map(len, names)), *(member.size for member in members)]
    _, *starts = accumulate((_HEADER_BYTES + size + size % 2 for size in sizes), initial=len(MAGIC))
    offsets = [start for member, start in zip(members, starts, strict=False) for _ in member.symbols]
    index = Member.of("", [], struct.pack(f">{1 + len(names)}I", len(names), *offsets) + b"".join(names))
    file.write(MAGIC)
    for member in (index, *members):
        file.write(f"{member.name + '/':16}{0:<12}{0:<6}{0:<6}{644:<8}{member.size:<10}`\n".encode())
        member.write(file)
        file.write(b"\n" * (member.size % 2))
