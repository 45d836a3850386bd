"""What LLVM cannot be asked for, done to the linked module: marks become instructions, and constants become loads."""

from __future__ import annotations

from itertools import pairwise

from tosakit.compiler.backend.js import binary, relaxed, segments
from tosakit.compiler.backend.js.binary import encoded, simd

_CALL, _LOCAL_GET, _LOCAL_SET = b"\x10", b"\x20", b"\x21"
_ZERO = b"\x41\x00"  # i32.const 0
_VECTOR_LOAD, _VECTOR_CONSTANT = simd(0x00), simd(0x0C)
_VECTOR_BYTES = 16
_MOST_CONSTANTS = 1 << 16  # they lie from address 0 on, in memory that the kernels leave unused


def rewritten(module: bytes, custom_sections: bytes) -> list[bytes]:
    """The pieces of the final file, from one that exports the marks."""
    sections = dict(binary.Reader(module, len(binary.HEADER)).sections())
    sections.pop(binary.CUSTOM, None)
    sections.pop(binary.DATA_COUNT, None)  # only instructions that we lack need it
    rewriter = _Rewriter(binary.exports(sections))
    code, sites = rewriter.code(list(binary.functions(sections)))
    data = segments.sections([binary.Segment(0, b"".join(rewriter.constants)), *binary.segments(sections)])
    sections.pop(binary.DATA, None)
    pieces, start = [custom_sections], 0
    for kind, contents in (sections | {binary.CODE: code}).items():
        pieces.append(bytes([kind]) + encoded(len(contents)))
        start = sum(map(len, pieces)) if kind == binary.CODE else start
        pieces.append(contents)
    return [binary.HEADER, relaxed.section(start + site for site in sites), *pieces, *data]


class _Rewriter:
    def __init__(self, exports: dict[str, int]) -> None:
        self._marks = {_CALL + encoded(exports[name]): mark for name, mark in relaxed.MARKS.items() if name in exports}
        self.constants: dict[bytes, int] = {}  # their addresses

    def code(self, functions: list[binary.Function]) -> tuple[bytes, list[int]]:
        """The code section, and where in it a relaxed instruction may stand."""
        code, sites = bytearray(encoded(len(functions))), []
        for body, offsets in map(self._body, functions):
            code += encoded(len(body))
            sites += [len(code) + offset for offset in offsets]
            code += body
        return bytes(code), sites

    def _body(self, function: binary.Function) -> tuple[bytearray, list[int]]:
        body, sites, spare = bytearray(function.with_vector_local()), [], encoded(function.local_count)
        for previous, instruction in pairwise([b"", *function.instructions]):
            if not (mark := self._marks.get(instruction)):
                body += self._loaded(instruction) if instruction.startswith(_VECTOR_CONSTANT) else instruction
                continue
            addend = b""
            if mark.last and previous.startswith(_LOCAL_GET):
                addend = previous
                del body[-len(previous) :]
            elif mark.last:  # the addend is on top of the factors, and has to wait in a local
                addend = _LOCAL_GET + spare
                body += _LOCAL_SET + spare
            if mark.relaxed:
                sites.append(len(body))
            body += mark.first + addend + mark.last
        return body, sites

    def _loaded(self, constant: bytes) -> bytes:
        """V8 builds a constant again wherever it is used, in three instructions. A load stays outside its loop."""
        value = constant[-_VECTOR_BYTES:]
        if not any(value) or len(self.constants) == _MOST_CONSTANTS:
            return constant
        address = self.constants.setdefault(value, _VECTOR_BYTES * len(self.constants))
        return _ZERO + _VECTOR_LOAD + b"\x00" + encoded(address)  # after its alignment
