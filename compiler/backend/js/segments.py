"""The data of a module. Sparse weights, which kernels read dense, are deflated, and the ES module inflates them."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

from tosakit.compiler.backend.js import binary
from tosakit.compiler.backend.js.binary import Segment

SECTION = "tosakit.deflated"  # an address as 32 bits, then a stream of zlib's

_LEAST_ZEROS = 64 << 10


def stored(segments: Sequence[Segment]) -> tuple[list[bytes], list[bytes]]:
    """The pieces of the data section, and the custom sections for what is not in it."""
    plain, deflated = [], []
    for segment in segments:
        if segment.contents.count(0) < max(len(segment.contents) // 4, _LEAST_ZEROS):
            plain.append((segment.head(), segment.contents))
        else:
            contents = struct.pack("<I", segment.address) + zlib.compress(segment.contents, 4)
            deflated.append(binary.custom_section(SECTION, contents))
    return [binary.encoded(len(plain)), *(piece for pieces in plain for piece in pieces)], deflated
