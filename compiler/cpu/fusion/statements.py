"""What a function is divided into: stages, the jumps between them, and the ops that are left to IREE."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Expression
from tosakit.compiler.cpu.codegen.views import View, is_view
from tosakit.compiler.cpu.kernels.elementwise import Map
from tosakit.compiler.cpu.kernels.stage import Options, Stage
from tosakit.compiler.tosa import Op, Tensor, Variable
from tosakit.compiler.tosa.core.graph import ops_within


class Storage(Tensor):
    """Memory that no op defines: a variable, a caller's buffer, or what one trip of a loop hands to the next."""

    constant = None

    def __init__(self, like: Tensor | Variable) -> None:
        super().__init__(np.empty(0))
        self.shape, self.dtype = like.shape, like.dtype


class Move(Map):
    """A copy that fills `target`. The plan drops it where both sides can be the same memory."""

    def __init__(self, source: Tensor, target: Tensor, options: Options, ops: Sequence[Op] = ()) -> None:
        rearranging = View.dense(source).base.producer
        ops = [*ops, rearranging] if rearranging and is_view(rearranging) else ops
        super().__init__(ops, target, Expression([], source, source.shape or (1,)), options)

    def row_program(self) -> None:
        return None


class Label:
    """A place to jump to."""


@dataclass(frozen=True)
class Jump:
    target: Label
    unless: Tensor | None = None


@dataclass(frozen=True)
class Check:
    """The call fails here, `unless` the flag is set."""

    unless: Tensor
    message: str


Control: TypeAlias = Label | Jump | Check


@dataclass(frozen=True)
class Flow:
    """A loop, a conditional or a check, with everything inside it laid out in a line."""

    statements: list[Stage | Control]

    @property
    def inputs(self) -> list[Tensor]:
        return list(
            dict.fromkeys(x for statement in self.statements if isinstance(statement, Stage) for x in statement.inputs)
        )

    @property
    def outputs(self) -> list[Tensor]:
        return list(
            dict.fromkeys(x for statement in self.statements if isinstance(statement, Stage) for x in statement.outputs)
        )


Statement: TypeAlias = Stage | Flow | Op


def in_line(statements: Sequence[Statement | Control]) -> list[Stage | Control]:
    """For statements among which no op is left."""
    line: list[Stage | Control] = []
    for statement in statements:
        assert not isinstance(statement, Op)
        line += statement.statements if isinstance(statement, Flow) else [statement]
    return line


def reads_of(statement: Statement) -> list[Tensor]:
    return [x for op in ops_within(statement) for x in op.operands] if isinstance(statement, Op) else statement.inputs


def writes_of(statement: Statement) -> list[Tensor]:
    return statement.results if isinstance(statement, Op) else statement.outputs
