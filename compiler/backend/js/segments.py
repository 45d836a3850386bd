"""The data of a module, as custom sections at its end.

The ES module writes them into memory as they arrive, where an engine would first hold and copy the whole file.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence

from tosakit.compiler.backend.js import binary
from tosakit.compiler.backend.js.binary import Segment

SECTION = "tosakit.data"
HEAD = struct.Struct("<I??")  # an address, whether the bytes are a stream of zlib's, and whether it is the last

_LEAST_ZEROS = 64 << 10


def sections(segments: Sequence[Segment]) -> Iterator[bytes]:
    """In pieces. Sparse weights, which kernels read dense, are deflated."""
    for segment in segments:
        is_sparse = segment.contents.count(0) >= max(len(segment.contents) // 4, _LEAST_ZEROS)
        contents = zlib.compress(segment.contents, 4) if is_sparse else segment.contents
        head = binary.sized(SECTION.encode()) + HEAD.pack(segment.address, is_sparse, segment is segments[-1])
        yield bytes([binary.CUSTOM]) + binary.encoded(len(head) + len(contents)) + head
        yield contents
