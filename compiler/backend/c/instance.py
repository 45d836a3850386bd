"""What every entry asks of the memory that it is given."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tosakit.compiler.backend.c import interface as codes
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I32, I64, Pointer, Value


class Instance:
    """`%memory`, and the status to return. The first word is the seal, inverted while the state is not whole."""

    def __init__(self, code: Code, seal: int, alignment: int) -> None:
        self._code, self._seal = code, seal
        self.memory, self.status = Pointer(code, "%memory", I64), code.variable(code.constant(0, I32))
        address = code.address(self.memory)
        self.is_placed = address.convert(BOOL) & (address % alignment).equals(0)

    def mark(self, *, is_sound: bool) -> None:
        self.memory.store(self._code.constant(self._seal if is_sound else ~self._seal, I64))

    @contextmanager
    def unless_failing(self, condition: Value, status: int) -> Iterator[None]:
        self.status.store(condition.select(self._code.constant(0, I32), status))
        with self._code.when(condition):
            yield

    @contextmanager
    def when_initialised(self) -> Iterator[Value]:
        """Yields whether the state is whole."""
        with self.unless_failing(self.is_placed, codes.BAD_MEMORY):
            word = self.memory.load()
            with self.unless_failing(word.equals(self._seal) | word.equals(~self._seal), codes.NOT_INITIALISED):
                yield word.equals(self._seal)

    @contextmanager
    def when_ready(self) -> Iterator[None]:
        with self.when_initialised() as is_sound, self.unless_failing(is_sound, codes.NEEDS_RESET):
            yield
