"""What a library is called by in C, and its description, which lies in the archive."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import cached_property

from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import FileError, UsageError

# What the functions return. A check of the model's own that fails has a number from `FIRST_FAILURE` on.
LACKS_FEATURE, BAD_MEMORY, NOT_INITIALISED, NEEDS_RESET, BAD_LENGTH, BAD_SNAPSHOT = range(1, 7)
FIRST_FAILURE = 16

_FORMAT = 2
_FUNCTIONS = ("signatures", "callbacks")
MARK = b"tosakit library\0"


@dataclass(frozen=True)
class Interface:
    """A library of format 1 lacks the fields that have a default."""

    name: str
    signatures: tuple[Signature, ...]
    stateful: bool
    target: str
    architecture: str
    features: tuple[str, ...]
    threads: int
    memory_bytes: int
    failures: tuple[str, ...]
    alignment: int = 64
    snapshot_bytes: int = 0  # at most; 0 without the functions for snapshots
    callbacks: tuple[Signature, ...] = ()  # the user's `NAME_run_FUNCTION`, each named after its device
    # On a microcontroller. The RAM includes the stack, and the inputs and outputs.
    float_abi: str = ""
    flash_bytes: int = 0
    ram_bytes: int = 0
    stack_bytes: int = 0

    @cached_property
    def suffixes(self) -> list[str]:
        """Of each signature's function. They are made of ASCII words, and differ in capitals too, as macros must."""
        suffixes = [""]
        for signature in self.signatures[1:]:
            stem = "_".join(["", *re.findall("[a-z0-9]+", signature.function.lower().removeprefix("main_"))])
            candidates = (f"{stem}_{count}" if count else stem for count in range(len(self.signatures) + 1))
            suffixes.append(next(suffix for suffix in candidates if suffix not in suffixes))
        return suffixes

    def to_bytes(self) -> bytes:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        fields |= {"format": _FORMAT} | {key: [each.to_dict() for each in fields[key]] for key in _FUNCTIONS}
        return MARK + json.dumps(fields).encode() + b"\0"

    @classmethod
    def read(cls, archive: bytes, path: str) -> Interface:
        try:
            start = archive.index(MARK) + len(MARK)
            fields = json.loads(archive[start : archive.index(b"\0", start)])
            if fields.pop("format") > _FORMAT:
                raise FileError(f"{path} was written by a newer tosakit; upgrade, or compile the model again")
            check_name(fields["name"])
            return cls(
                **fields | {key: tuple(map(Signature.from_dict, fields[key])) for key in _FUNCTIONS if key in fields}
            )
        except (ValueError, KeyError, TypeError):
            raise FileError(f"{path} is damaged, or `tosakit compile --emit c` did not write it") from None


def callback_symbol(name: str, number: int) -> str:
    """What a kernel calls. C cannot spell it, so a module can reach no function but those that the header declares."""
    return f"{name}.callback.{number}"


def check_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise UsageError(f"{name!r} cannot start names in C; give --name a letter, then letters, digits or _")
