"""A static library in the `ar` format, with the index of symbols that linkers want."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import BinaryIO

MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60
_BSD_NAME_BYTES = 20  # so that, with the header, a member's contents start at a multiple of 8


@dataclass(frozen=True)
class Member:
    name: str
    symbols: Sequence[str]
    size: int
    write: Callable[[BinaryIO], object]

    @classmethod
    def of(cls, name: str, symbols: Sequence[str], contents: bytes) -> Member:
        return cls(name, symbols, len(contents), lambda file: file.write(contents))


def write_archive(file: BinaryIO, members: Sequence[Member], object_format: str = "ELF") -> None:
    """Apple's linker reads the dialect of BSD, and the others that of System V."""
    in_dialect, index_of = (_in_bsd, _bsd_index) if object_format == "Mach-O" else (_in_system_v, _system_v_index)
    members = list(map(in_dialect, members))
    symbols = [symbol.encode() + b"\0" for member in members for symbol in member.symbols]
    sizes = [in_dialect(index_of(symbols, [0] * len(symbols))).size, *(member.size for member in members)]
    _, *starts = accumulate((_HEADER_BYTES + size + size % 2 for size in sizes), initial=len(MAGIC))
    offsets = [start for member, start in zip(members, starts, strict=False) for _ in member.symbols]
    file.write(MAGIC)
    for member in (in_dialect(index_of(symbols, offsets)), *members):
        file.write(f"{member.name:16}{0:<12}{0:<6}{0:<6}{644:<8}{member.size:<10}`\n".encode())
        member.write(file)
        file.write(b"\n" * (member.size % 2))


def _in_system_v(member: Member) -> Member:
    return replace(member, name=f"{member.name}/")


def _system_v_index(symbols: Sequence[bytes], offsets: Sequence[int]) -> Member:
    return Member.of("", [], struct.pack(f">{1 + len(symbols)}I", len(symbols), *offsets) + b"".join(symbols))


def _in_bsd(member: Member) -> Member:
    """The name comes before the contents, and a C symbol starts with an underscore."""
    padding = bytes(-member.size % 8)

    def write(file: BinaryIO) -> None:
        file.write(member.name.encode().ljust(_BSD_NAME_BYTES, b"\0"))
        member.write(file)
        file.write(padding)

    symbols = [f"_{symbol}" for symbol in member.symbols]
    return Member(f"#1/{_BSD_NAME_BYTES}", symbols, _BSD_NAME_BYTES + member.size + len(padding), write)


def _bsd_index(symbols: Sequence[bytes], offsets: Sequence[int]) -> Member:
    places = accumulate(map(len, symbols), initial=0)
    entries = b"".join(struct.pack("<II", place, offset) for offset, place in zip(offsets, places, strict=False))
    names = b"".join(symbols)
    parts = entries, names + bytes(-len(names) % 8)
    return Member.of("__.SYMDEF", [], b"".join(struct.pack("<I", len(part)) + part for part in parts))
