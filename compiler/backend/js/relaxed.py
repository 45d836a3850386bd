"""One file for engines with and without relaxed SIMD.

An engine rejects a module that holds an instruction which it lacks. So where the kernels have marked a relaxed
instruction, the file has standard ones, and its first section lists where. On an engine that has relaxed SIMD, the
ES module overwrites them before it compiles the file.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from tosakit.compiler.backend.js import binary
from tosakit.compiler.backend.js.binary import simd
from tosakit.compiler.cpu.targets import wasm

SECTION = "tosakit.relaxed"


class Mark(NamedTuple):
    """In the file it becomes `first` and, if there is an addend, a `local.get` of that and `last`."""

    first: bytes
    last: bytes = b""
    relaxed: bytes = b""


# Integer results stay exact: kernels sum integers in floats only where nothing rounds, and convert only what fits.
MARKS = {
    wasm.MULTIPLY_ADD: Mark(simd(0xE6), simd(0xE4), relaxed=simd(0x105)),  # f32x4.mul and add; relaxed_madd
    wasm.TRUNCATE: Mark(simd(0xF8), relaxed=simd(0x101)),  # i32x4.trunc_sat_f32x4_s; relaxed_trunc_f32x4_s
    wasm.LOW_PRODUCTS: Mark(simd(0xDC)),  # i64x2.extmul_low_i32x4_s
    wasm.HIGH_PRODUCTS: Mark(simd(0xDD)),  # i64x2.extmul_high_i32x4_s
}

# Valid only with relaxed SIMD. Its one function is `unreachable`, a multiply-add, `drop` and `end`.
PROBE = b"".join(
    [
        binary.HEADER,
        binary.section(binary.TYPES, b"\x01\x60\x00\x00"),
        binary.section(binary.FUNCTIONS, b"\x01\x00"),
        binary.section(binary.CODE, b"\x01" + binary.sized(b"\x00\x00" + simd(0x105) + b"\x1a\x0b")),
    ]
)


def section(sites: Iterable[int]) -> bytes:
    """`sites` count from this section's end. It holds the gaps between them."""
    gaps = (binary.encoded(later - earlier) for earlier, later in pairwise([0, *sites]))
    return binary.custom_section(SECTION, b"".join(gaps))
