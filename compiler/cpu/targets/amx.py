"""Intel's Advanced Matrix Extensions, under Linux."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.matrix_unit import MatrixUnit
from tosakit.compiler.cpu.codegen.value import I8, I64, Pointer, Value
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime.base import host

FEATURES = frozenset({"amx-tile", "amx-int8", host.AMX_PERMISSION})

_ROW_BYTES = 64
_SUMS, _INPUTS, _WEIGHTS = 0, 4, 6  # the first register of each kind


def ask_permission(code: Code) -> Value:
    """Whether Linux gave it. Without it, the first use of a tile is an illegal instruction."""
    operands = ", ".join(f"i64 {number}" for number in host.AMX_REQUEST)
    text = f'call i64 asm sideeffect "syscall", "={{ax}},{{ax}},{{di}},{{si}},~{{cx}},~{{r11}},~{{flags}}"({operands})'
    return Value(code, code.define(text, pure=False), I64).equals(0)


class Amx(MatrixUnit):
    name, rows, depth, vectors = "tdpbusd", 16, 64, 2

    def enable(self, code: Code) -> None:
        ask_permission(code)

    def settings(self, rows: int, depth: int) -> Array:
        """LDTILECFG's: a palette, then each register's bytes in a row, and then its rows."""
        shapes = [(rows, _ROW_BYTES)] * 4 + [(rows, depth)] * 2 + [(depth // 4, _ROW_BYTES)] * 2
        settings = np.zeros(64, I8)
        settings[0] = 1
        settings[48:56], settings[16:32:2] = zip(*shapes, strict=True)
        return settings

    @contextmanager
    def using(self, settings: Pointer) -> Iterator[None]:
        settings.code.external("llvm.x86.ldtilecfg", settings)
        yield
        settings.code.external("llvm.x86.tilerelease")

    def clear(self, code: Code, bank: int, vectors: int) -> None:
        for vector in range(vectors):
            code.external("llvm.x86.tilezero", code.constant(self._sums(bank, vector), I8))

    def add(
        self, bank: int, inputs: Pointer, stride: int, strips: Sequence[Pointer], step: int, *, is_unsigned: bool
    ) -> None:
        code, product = inputs.code, "llvm.x86.tdpbusd" if is_unsigned else "llvm.x86.tdpbssd"
        _move("tileloadd64", _INPUTS + bank, inputs, stride)
        for vector, strip in enumerate(strips):
            _move("tileloadd64", _WEIGHTS + vector, strip, step)
            registers = self._sums(bank, vector), _INPUTS + bank, _WEIGHTS + vector
            code.external(product, *(code.constant(register, I8) for register in registers))

    def store(self, bank: int, sums: Sequence[Pointer], stride: int) -> None:
        for vector, place in enumerate(sums):
            _move("tilestored64", self._sums(bank, vector), place, stride)

    def _sums(self, bank: int, vector: int) -> int:
        return _SUMS + bank * self.vectors + vector


def _move(instruction: str, register: int, place: Pointer, stride: int) -> None:
    code = place.code
    code.external(f"llvm.x86.{instruction}", code.constant(register, I8), place, code.constant(stride, I64))
