"""What tosakit appends to IREE's .vmfb: what the module takes and needs, and a checksum.

    IREE's bytes | manifest as JSON | its length | CRC-32 of all before it | magic

IREE ignores the extra bytes. We read them first, so IREE never sees a file that is damaged or foreign.
"""

from __future__ import annotations

import json
import struct
import zlib
from dataclasses import dataclass, field
from typing import BinaryIO

from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base import sniff
from tosakit.runtime.base.errors import FileError

_FORMAT = 3
_MAGIC = b"tosakit\0"
_FOOTER = struct.Struct("<II8s")


@dataclass(frozen=True)
class Kernels:
    """Of a module with tosakit's own kernels. `abi/launch.py` says how they are entered."""

    starts: dict[str, int]  # the position of each function that can be called without IREE's VM
    failures: list[str]
    phases: int
    memory_bytes: int
    left_to_iree: list[str]
    # Since format 3.
    harmless: list[str] = field(default_factory=list)  # the failures that come before any write to the state
    win64: bool = False  # whether it can also be entered by the calling convention of Windows


@dataclass(frozen=True)
class StateVariable:
    """Along `axis`, only as many positions are in use as the variable `counter` says, if there is one."""

    name: str
    shape: list[int]
    dtype: str
    offset: int | None  # in the kernels' memory, or None if IREE keeps it
    axis: int = 0
    counter: str = ""


@dataclass(frozen=True)
class State:
    """`read` and `write` are the module's functions for the variables that IREE keeps, which they take in order."""

    variables: list[StateVariable]
    read: str = ""
    write: str = ""


@dataclass(frozen=True)
class Manifest:
    signatures: tuple[Signature, ...]  # the first is the default
    stateful: bool
    target: str
    device: str  # "cpu", or the name of IREE's driver for a GPU
    architecture: str
    features: tuple[str, ...]
    threads: int  # what the kernels were divided for
    parallel: bool  # False where waking a second thread would cost more than it saves
    iree_version: str
    tosakit_version: str
    own_threads: bool = False  # whether threads come from our pool, which only our kernels use, or from IREE's
    # Format 1 has none of these.
    reset: str = ""  # the function that restores the first state
    has_loops: bool = False
    kernels: Kernels | None = None
    state: State | None = None  # since format 3

    def append_to(self, file: BinaryIO) -> None:
        """Seal an open .vmfb."""
        fields = vars(self) | {"format": _FORMAT, "signatures": [signature.to_dict() for signature in self.signatures]}
        text = json.dumps(fields, default=vars).encode()
        checksum = 0
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
        file.write(text + _FOOTER.pack(len(text), zlib.crc32(text, checksum), _MAGIC))

    @classmethod
    def read(cls, vmfb: bytes | memoryview, name: str = "the .vmfb") -> Manifest:
        body, footer = memoryview(vmfb)[: -_FOOTER.size], bytes(vmfb[-_FOOTER.size :])
        if len(footer) < _FOOTER.size or not footer.endswith(_MAGIC):
            head = bytes(vmfb[:4096])
            found = None if head.startswith(b"PK") else sniff.describe(head)  # by default IREE writes a zip archive
            ours = "cut short, or tosakit did not write it; make it again with `tosakit compile`"
            raise FileError(f"{name} is {found or ours}")
        length, checksum, _ = _FOOTER.unpack(footer)
        try:
            if zlib.crc32(body) != checksum or not 0 < length < len(body):
                raise ValueError("its checksum is wrong")
            fields = json.loads(bytes(body[-length:]))
            if fields.pop("format") > _FORMAT:
                raise FileError(f"{name} was written by a newer tosakit; upgrade, or compile the model again")
            signatures = tuple(map(Signature.from_dict, fields["signatures"]))
            fields["kernels"] = fields.get("kernels") and Kernels(**fields["kernels"])
            if state := fields.get("state"):
                fields["state"] = State(**state | {"variables": [StateVariable(**x) for x in state["variables"]]})
            if "crew" in fields:  # its name before format 3
                fields["own_threads"] = fields.pop("crew")
            return cls(**fields | {"signatures": signatures, "features": tuple(fields["features"])})
        except (ValueError, KeyError, TypeError) as error:
            raise FileError(f"{name} is damaged ({error}); copy it in binary mode, or compile it again") from None


def fingerprint(vmfb: bytes | memoryview) -> str:
    """Tells one sealed .vmfb from another without reading either."""
    return f"{len(vmfb):x}-{_FOOTER.unpack(vmfb[-_FOOTER.size :])[1]:08x}"
