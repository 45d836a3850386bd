"""What the kernel generator tells the cost model, which cannot read its kernels."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """One phase of a dispatch: loop nests that run in step. An op is known by its `Origin.index`.

    The bytes leave out what passes between those nests. `copies` has the op and the bytes of each that only copies.
    """

    name: str
    output: str
    ops: tuple[int, ...]
    packed_weight_bytes: int
    bytes_read: int
    bytes_written: int
    copies: tuple[tuple[int, int], ...]
