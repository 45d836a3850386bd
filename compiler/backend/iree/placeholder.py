"""iree-compile is not shown the weights, which it would copy several times. It writes a filler of their size."""

from __future__ import annotations

import mmap
from typing import BinaryIO

from tosakit.compiler.cpu.codegen.constants import ConstantPool
from tosakit.compiler.cpu.codegen.frame import round_up
from tosakit.runtime.base.errors import CompileError

ATTRIBUTE = "#util.byte_pattern<167>"

_BLOCK = bytes([167]).ljust(256, b"\0")  # what IREE writes for it, over and over


def size_for(weights: ConstantPool) -> int:
    return max(round_up(weights.size, len(_BLOCK)), 2 * len(_BLOCK))


def fill_in(vmfb: BinaryIO, weights: ConstantPool) -> None:
    blocks = size_for(weights) // len(_BLOCK)
    with mmap.mmap(vmfb.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        start, last = contents.find(2 * _BLOCK), contents.rfind(2 * _BLOCK)
    if start < 0 or last - start != (blocks - 2) * len(_BLOCK):
        raise CompileError("IREE left no one place for the weights in its output; compile with --backend iree")
    vmfb.seek(start)
    weights.write(vmfb)
    vmfb.seek(0)
