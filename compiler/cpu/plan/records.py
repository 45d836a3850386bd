"""The plan of a module: what runs, in which order, on how many threads, and where its tensors live."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tosakit.compiler.cpu.fusion.statements import Check, Control, Jump, Label
from tosakit.compiler.cpu.kernels.stage import Options
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.module import Function

Instruction: TypeAlias = Phase | Control

_FREE = ("tosa.const", "tosa.const_shape", "tosa.reshape", "tosa.identity", "func.return")


class Region(Enum):
    STATE = "state"
    ARENA = "arena"
    ARGUMENT = "argument"


@dataclass(frozen=True)
class Place:
    """`at` is an offset in bytes or, for an argument, a position among the launch's inputs and then its outputs."""

    region: Region
    at: int

    def __str__(self) -> str:
        return f"{self.region.value}{' ' if self.region is Region.ARGUMENT else '+'}{self.at}"


@dataclass(frozen=True, eq=False)
class Launch:
    """One stretch of our own kernels, which is one dispatch to IREE."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    program: list[Instruction]
    places: dict[Tensor, Place]
    arena_bytes: int
    workers: int

    @property
    def phases(self) -> list[Phase]:
        return [each for each in self.program if isinstance(each, Phase)]

    def lines(self) -> Iterator[str]:
        yield f"launch {self.inputs} -> {self.outputs}: {self.workers} workers, an arena of {self.arena_bytes} bytes"
        labels = {each: f"label {i}" for i, each in enumerate(x for x in self.program if isinstance(x, Label))}
        for each in self.program:
            if isinstance(each, Label):
                yield f" {labels[each]}:"
            elif isinstance(each, Jump | Check):
                action = f"go to {labels[each.target]}" if isinstance(each, Jump) else f"fail with {each.message!r}"
                yield f"  {action}" + ("" if each.unless is None else f" unless {self.places[each.unless]}")
            else:
                yield from self._phase_lines(each)

    def _phase_lines(self, phase: Phase) -> Iterator[str]:
        def placed(tensors: list[Tensor]) -> str:
            rings = {x: f"a ring of {ring.rows} rows" for x, ring in phase.rings.items()}
            return ", ".join(f"{x!r} in {rings.get(x) or self.places[x]}" for x in tensors)

        yield f"  phase of {len(phase.tasks)} tasks, about {phase.cycles:.0f} cycles"
        for stage, program in zip(phase.stages, phase.programs, strict=True):
            layers = list(dict.fromkeys(op.origin.layer for op in stage.ops))
            yield f"    {stage.name} for {layers}: {program.items} items {program.label}".rstrip()
            yield f"      {placed(stage.inputs)} -> {placed(stage.outputs)}" + ", but for padding" * bool(stage.padded)


@dataclass(frozen=True)
class FunctionPlan:
    """A function is one launch, or else launches and the ops that are left to IREE, in the order in which they run."""

    function: Function
    parts: list[Launch | Op]

    @property
    def launches(self) -> list[Launch]:
        return [part for part in self.parts if isinstance(part, Launch)]

    @property
    def is_whole(self) -> bool:
        return len(self.launches) == len(self.parts)

    @property
    def left(self) -> list[Op]:
        """The work that IREE's kernels do."""
        return [part for part in self.parts if isinstance(part, Op) and part.name not in _FREE]


@dataclass(frozen=True)
class Plan:
    """`variables` are those that our kernels keep, and `reset` gives them their first values."""

    options: Options
    functions: list[FunctionPlan]
    variables: dict[str, tuple[Tensor, Place]]
    state_bytes: int
    reset: Launch

    @property
    def launches(self) -> list[Launch]:
        return [self.reset, *(launch for function in self.functions for launch in function.launches)]

    @property
    def phases(self) -> list[Phase]:
        """A profile's times are in this order."""
        return [phase for launch in self.launches for phase in launch.phases]

    @property
    def workers(self) -> int:
        return max(launch.workers for launch in self.launches)

    @property
    def arena_bytes(self) -> int:
        """No tensor stays in the arena from one launch to the next, so all share it."""
        return max(launch.arena_bytes for launch in self.launches)

    def __str__(self) -> str:
        lines = [f"variable {name}: {x!r} in {place}" for name, (x, place) in self.variables.items()]
        for plan in self.functions:
            lines += ["", f"function {plan.function.symbol}"]
            for part in plan.parts:
                lines += part.lines() if isinstance(part, Launch) else [f"left to IREE: {part!r}"]
        return "\n".join(lines).lstrip()
