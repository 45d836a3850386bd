"""A stage: one loop nest that computes one tensor, or a part of one, in independent items."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tosakit.compiler.cpu.codegen.expression import Expression, reshaped
from tosakit.compiler.cpu.codegen.frame import Frame, Ring
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import Index, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.padded import PaddedAxis
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Shape

# The first and last row of an input that one output row reads. Either may lie outside the input.
Rows: TypeAlias = Callable[[int], tuple[int, int]]


def same_row(row: int) -> tuple[int, int]:
    return row, row


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int = 1
    winograd: bool = True
    small: bool = False  # memory matters more than speed: derive no weights, and keep scratch small


@dataclass(frozen=True)
class Program:
    """One way to run a stage. `cycles` is an estimate for all its items, at two vector instructions a cycle."""

    items: int
    cycles: float
    emit: Callable[[Frame, Index], None]
    label: str = ""  # tells it from the stage's other candidates


class Stage(ABC):
    """It loops over `domain`, passes what it computes through `expression`, and writes `destination`."""

    name: str
    weight_bytes = 0
    has_cached_weights = False  # from the last call
    padded: tuple[PaddedAxis, ...] = ()  # whose padded rows nothing reads
    padded_terms: PaddedAxis | None = None  # that it sums along, and whose padded rows add nothing

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options) -> None:
        self.ops = list(ops)
        self.expression = expression
        self.options = options
        self.target = options.target
        self.domain: Shape = expression.shape
        self.destination = View.whole(result)

    @abstractmethod
    def program(self) -> Program:
        """Items of whatever size suits the stage alone."""

    def row_program(self) -> Program | None:
        """One item for each row of a `[1, H, W, C]` domain, so that the stage can run in step with others."""
        return None

    def candidates(self, *, by_rows: bool) -> list[Program]:
        """Programs that are worth timing, the usual one first."""
        return []

    def write(self, program: Program, rings: Mapping[Tensor, Ring]) -> Frame:
        frame = Frame(self.target, self.tensors, rings)
        first, stop = (Value(frame.code, name, self.target.index_type) for name in ("%first", "%stop"))
        for item in frame.code.loop(first, stop):
            program.emit(frame, item)
        return frame

    def sources(self) -> list[tuple[View, Rows | None]]:
        """What the stage reads besides the expression's operands."""
        return []

    @cached_property
    def reads(self) -> list[tuple[View, Rows | None]]:
        operands = [(reshaped(view, self.domain), same_row) for view in self.expression.views]
        return [(view, rows) for view, rows in [*self.sources(), *operands] if view.base.constant is None]

    @property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys([*(view.base for view, _ in self.reads), *self.lengths]))

    @property
    def lengths(self) -> list[Tensor]:
        return [axis.length.base for axis in (*self.padded, self.padded_terms) if axis]

    @property
    def output(self) -> Tensor:
        return self.destination.base

    @property
    def outputs(self) -> list[Tensor]:
        return [self.output]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.outputs, *self.inputs]

    @property
    def is_image(self) -> bool:
        return len(self.domain) == 4 and self.domain[0] == 1 and self.domain[1] > 1

    def fits(self, domain: Sequence[int]) -> bool:
        return self.expression.fits(domain) and self.destination.reshape(domain) is not None
