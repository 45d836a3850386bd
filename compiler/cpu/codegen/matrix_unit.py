"""A multiplier of whole int8 matrices, with registers of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import Pointer
from tosakit.compiler.tosa.core.types import Array


class MatrixUnit(ABC):
    """It multiplies `rows` by `depth` inputs with `vectors` strips of weights at most. Strides are in bytes.

    It has two banks of int32 sums, so that one can be stored while the other is added to.
    """

    name: str
    rows: int
    depth: int
    vectors: int

    @abstractmethod
    def enable(self, code: Code) -> None:
        """Once in a process, before any other of these."""

    @abstractmethod
    def settings(self, rows: int, depth: int) -> Array:
        """For products of this size."""

    @abstractmethod
    def using(self, settings: Pointer) -> AbstractContextManager[None]: ...

    @abstractmethod
    def clear(self, code: Code, bank: int, vectors: int) -> None: ...

    @abstractmethod
    def add(
        self, bank: int, inputs: Pointer, stride: int, strips: Sequence[Pointer], step: int, *, is_unsigned: bool
    ) -> None:
        """`step` is the stride of a strip. Only the inputs may be unsigned."""

    @abstractmethod
    def store(self, bank: int, sums: Sequence[Pointer], stride: int) -> None:
        """A vector of each row, for each strip."""
