"""As much of WebAssembly's binary format as it takes to rewrite the instructions of a linked module."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

HEADER = b"\0asm\1\0\0\0"
CUSTOM, TYPES, FUNCTIONS, EXPORTS, CODE, DATA, DATA_COUNT = 0, 1, 3, 7, 10, 11, 12
NOP = 0x01

_BRANCH_TABLE = 0x0E
_V128 = b"\x7b"
_NUMBER = rb"[\x80-\xff]*[\x00-\x7f]"
# Opcodes, grouped by their immediates. The features that LLVM is given allow no others.
_FORMS = (
    rb"[\x00\x01\x05\x0b\x0f\x1a\x1b\x45-\xc4]",
    rb"[\x02-\x04\x0c\x0d\x10\x20-\x24\x3f-\x42]N",
    rb"[\x11\x1c\x28-\x3e]NN",
    rb"\x43.{4}|\x44.{8}",
    rb"\xfc(?:[\x00-\x07]|\x0aNN|\x0bN)",
    rb"\xfd(?:[\x00-\x0b\x5c\x5d]NN|[\x0c\x0d].{16}|[\x15-\x22].|[\x54-\x5b]NN.|N)",
)
_INSTRUCTION = re.compile(b"|".join(_FORMS).replace(b"N", _NUMBER), re.DOTALL)


def encoded(number: int) -> bytes:
    """In unsigned LEB128."""
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + encoded(number >> 7)


def simd(opcode: int) -> bytes:
    return b"\xfd" + encoded(opcode)


def sized(contents: bytes) -> bytes:
    return encoded(len(contents)) + contents


def section(kind: int, contents: bytes) -> bytes:
    return bytes([kind]) + sized(contents)


def custom_section(name: str, contents: bytes) -> bytes:
    return section(CUSTOM, sized(name.encode()) + contents)


class Reader:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self._data, self._position = data, position

    def number(self) -> int:
        [byte] = self._take(1)
        return byte if byte < 0x80 else byte & 0x7F | self.number() << 7

    def sized(self) -> bytes:
        return self._take(self.number())

    def sections(self) -> Iterator[tuple[int, bytes]]:
        while self._position < len(self._data):
            yield self.number(), self.sized()

    def instructions(self) -> Iterator[bytes]:
        while (start := self._position) < len(self._data):
            if match := _INSTRUCTION.match(self._data, start):
                self._position = match.end()
            else:
                opcode = self.number()
                assert opcode == _BRANCH_TABLE, f"the opcode {opcode:#x} is unknown"
                for _ in range(self.number() + 1):
                    self.number()
            yield self._data[start : self._position]

    def _take(self, count: int) -> bytes:
        self._position += count
        return self._data[self._position - count : self._position]


@dataclass(frozen=True)
class Function:
    """`declarations` are groups of locals, and `local_count` counts the parameters too."""

    declarations: list[bytes]
    local_count: int
    instructions: list[bytes]

    def with_vector_local(self) -> bytes:
        """What precedes the instructions, with one more local, whose number is `local_count`."""
        return b"".join([encoded(len(self.declarations) + 1), *self.declarations, encoded(1), _V128])


@dataclass(frozen=True)
class Segment:
    """What the memory holds from `address` on as an instance starts."""

    address: int
    contents: bytes


def segments(sections: dict[int, bytes]) -> Iterator[Segment]:
    reader = Reader(sections[DATA])
    for _ in range(reader.number()):
        _, _, address, _ = (reader.number() for _ in range(4))  # the kind, and an expression of one constant
        yield Segment(address, reader.sized())


def exports(sections: dict[int, bytes]) -> dict[str, int]:
    """The number of each, among those of its kind."""
    reader = Reader(sections[EXPORTS])
    entries = [(reader.sized(), reader.number(), reader.number()) for _ in range(reader.number())]
    return {name.decode(): number for name, _, number in entries}


def functions(sections: dict[int, bytes]) -> Iterator[Function]:
    types, chosen, code = (Reader(sections[kind]) for kind in (TYPES, FUNCTIONS, CODE))
    signatures = [(types.number(), types.sized(), types.sized()) for _ in range(types.number())]
    chosen.number()
    for _ in range(code.number()):
        body, (_, parameters, _) = Reader(code.sized()), signatures[chosen.number()]
        groups = [(body.number(), body.number()) for _ in range(body.number())]
        declarations = [encoded(count) + encoded(kind) for count, kind in groups]
        yield Function(declarations, len(parameters) + sum(count for count, _ in groups), list(body.instructions()))
