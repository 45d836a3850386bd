"""Scheduling for the least memory, and only then for speed.

A chain of stages advances row by row, so what passes between them is a strip of a few rows. A phase that goes by rows
can also work in place: its output follows a few rows behind an input that nothing reads afterwards.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from tosakit.compiler.cpu.codegen.expression import reshaped
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.fusion.statements import Control, Storage
from tosakit.compiler.cpu.kernels.stage import Options, Program, Stage
from tosakit.compiler.cpu.plan.memory import Layout, Lifetime, Overlap, bytes_of, lifetimes, pack_memory, ring_bytes
from tosakit.compiler.cpu.plan.ordering import reordered
from tosakit.compiler.cpu.plan.records import Instruction, Place
from tosakit.compiler.cpu.plan.schedule import Chain, Phase, phase_alone, row_size_of
from tosakit.compiler.tosa import Tensor

_LONGEST_CHAIN = 12
_CALL_CYCLES = 100
_SLACKS = (1, 1.05, 1.15, 1.3, 1.6)  # gaps between tensors show only once they are placed, so several peaks are tried
_WORTHWHILE = 0.97  # a slower plan must save more than this

_Extent: TypeAlias = tuple[int, int]  # of bytes in a tensor


class _Choice(NamedTuple):
    """One way to run the steps from `start` up to some later one. `size` is all that is then in the arena."""

    start: int
    instruction: Instruction
    size: int
    cycles: float
    overlap: Overlap | None = None


def plan_least_memory(
    steps: Sequence[Stage | Control], fixed: Mapping[Tensor, Place], read_only: Collection[Tensor], options: Options
) -> Layout:
    scheduler = _Scheduler(fixed, read_only, options)
    orders = [list(steps)]
    if (other := reordered(steps, scheduler.lifetimes(steps))) != orders[0]:
        orders.append(other)
    plans = [plan for order in orders for plan in scheduler.plans(order)]
    least = min(layout.arena_bytes for layout, _ in plans)
    return min((plan for plan in plans if plan[0].arena_bytes * _WORTHWHILE <= least), key=lambda plan: plan[1])[0]


@dataclass(frozen=True)
class _Scheduler:
    fixed: Mapping[Tensor, Place]
    read_only: Collection[Tensor]
    options: Options
    _scratch: dict[Program, int] = field(default_factory=dict)

    def lifetimes(self, steps: Sequence[Stage | Control]) -> dict[Tensor, Lifetime]:
        return lifetimes(list(map(_alone, steps)), self.fixed, self.read_only, self.options.target.alignment)

    def plans(self, steps: Sequence[Stage | Control]) -> Iterator[tuple[Layout, float]]:
        """With their cycles."""
        choices = self._choices(steps)
        peaks = [0]
        for ending in choices:
            peaks.append(min(max(peaks[choice.start], choice.size) for choice in ending))
        for slack in _SLACKS:
            chosen = _fastest(choices, peaks[-1] * slack)
            program = [self._completed(choice) for choice in chosen]
            overlaps = {position: choice.overlap for position, choice in enumerate(chosen) if choice.overlap}
            layout = pack_memory(program, self.fixed, self.read_only, self.options.target.alignment, overlaps)
            turned = {program[at]: _backwards(program[at]) for at, each in overlaps.items() if each.goes_up(layout)}
            layout = layout._replace(program=[turned.get(each, each) for each in layout.program])
            yield layout, sum(choice.cycles for choice in chosen)

    def _completed(self, choice: _Choice) -> Instruction:
        if not isinstance(phase := choice.instruction, Phase):
            return phase
        scratch = Storage(Tensor(np.broadcast_to(np.int8(0), self._scratch_bytes(phase))))
        return replace(phase, scratch=scratch, live_bytes=choice.size)

    def _scratch_bytes(self, phase: Instruction) -> int:
        """Only writing a kernel tells. Its rings make no difference."""
        pairs = list(zip(phase.stages, phase.programs, strict=True)) if isinstance(phase, Phase) else []
        for stage, program in pairs:
            if program not in self._scratch:
                self._scratch[program] = stage.write(program, {}).scratch_bytes
        return max((self._scratch[program] for _, program in pairs), default=0)

    def _choices(self, steps: Sequence[Stage | Control]) -> list[list[_Choice]]:
        """For each step, the ways to end a phase with it."""
        lives = self.lifetimes(steps)
        born, dead = [0] * (len(steps) + 1), [0] * (len(steps) + 1)
        for life in set(lives.values()):
            born[life.first + 1] += life.size
            dead[life.last + 1] += life.size
        born, dead = list(accumulate(born)), list(accumulate(dead))  # before each step
        uses = Counter(x for step in steps if isinstance(step, Stage) for x in {*step.tensors})
        stages = [step if isinstance(step, Stage) else None for step in steps]
        by_rows = [stage and stage.row_program() for stage in stages]
        choices = []
        for stop, alone in enumerate(map(_alone, steps), 1):
            ending = [_Choice(stop - 1, alone, born[stop] - dead[stop - 1], _cycles(alone))]
            for start in range(stop - 1, max(stop - _LONGEST_CHAIN, 0) - 1, -1):
                if not by_rows[start]:
                    break
                members, programs = (list(filter(None, each[start:stop])) for each in (stages, by_rows))
                if not (chain := Chain(members, programs, uses, self.options)).is_possible:  # type: ignore[arg-type]
                    break
                ending += self._by_rows(chain.phase(), range(start, stop), born[stop] - dead[start], lives)
            choices.append([each._replace(size=each.size + self._scratch_bytes(each.instruction)) for each in ending])
        return choices

    def _by_rows(self, phase: Phase, steps: range, size: int, lives: Mapping[Tensor, Lifetime]) -> Iterator[_Choice]:
        alignment = self.options.target.alignment
        size -= sum(bytes_of(x, alignment) - ring_bytes(x, ring, alignment) for x, ring in phase.rings.items())
        yield _Choice(steps.start, phase, size, _cycles(phase))
        # A kernel takes its tensors to lie apart, which in place they do only for one row.
        rows = [(stage, row, row + 1) for stage, first, stop in phase.tasks[0] for row in range(first, stop)]
        phase = replace(phase, tasks=[rows])
        dying = [x for x in dict.fromkeys(phase.inputs) if x in lives and lives[x].last in steps]
        for target in (y for y in dict.fromkeys(phase.outputs) if y in lives and lives[y].first in steps):
            for source in (x for x in dying if x not in phase.outputs):
                if overlap := _overlap(phase, source, target):
                    sizes = lives[source].size, lives[target].size
                    together = min(max(overlap.below + sizes[0], sizes[1]), max(overlap.above + sizes[1], sizes[0]))
                    yield _Choice(steps.start, phase, size - sum(sizes) + together, _cycles(phase) + 1, overlap)


def _alone(step: Stage | Control) -> Instruction:
    return phase_alone(step, step.program()) if isinstance(step, Stage) else step


def _cycles(instruction: Instruction) -> float:
    return instruction.cycles + _CALL_CYCLES * len(instruction.tasks[0]) if isinstance(instruction, Phase) else 0


def _fastest(choices: Sequence[Sequence[_Choice]], limit: float) -> list[_Choice]:
    cycles, best = [0.0], []
    for ending in choices:
        totals = [cycles[choice.start] + choice.cycles if choice.size <= limit else math.inf for choice in ending]
        cycles.append(min(totals))
        best.append(ending[totals.index(cycles[-1])])
    chosen, stop = [], len(choices)
    while stop:
        chosen.append(best[stop - 1])
        stop = chosen[-1].start
    return chosen[::-1]


def _backwards(phase: Instruction) -> Instruction:
    assert isinstance(phase, Phase)
    return replace(phase, tasks=[phase.tasks[0][::-1]])


def _overlap(phase: Phase, source: Tensor, target: Tensor) -> Overlap | None:
    """None unless `source` is read by rows. Only a stage on its own can also run from its last row to its first."""
    readers = [[(view, rows) for view, rows in stage.reads if view.base == source] for stage in phase.stages]
    if not all(rows and row_size_of(view) for views in readers for view, rows in views):
        return None
    if any(source in stage.lengths for stage in phase.stages):
        return None
    accesses = []
    for position, row, _ in phase.tasks[0]:
        stage = phase.stages[position]
        read = [_extent(view, *rows(row)) for view, rows in readers[position] if rows]
        written = [_extent(reshaped(stage.destination, stage.domain), row, row)] if stage.output == target else []
        accesses.append((read, written))
    mirrored = [tuple([(-stop, -start) for start, stop in side] for side in pair) for pair in accesses[::-1]]
    return Overlap(source, target, _lead(accesses), _lead(mirrored) if len(phase.stages) == 1 else bytes_of(source, 1))


def _extent(view: View, first: int, last: int) -> _Extent:
    row_size, final = view.strides[1], view.shape[1] - 1
    start, stop = (view.offset // row_size + min(max(row, 0), final) for row in (first, last))
    return start * row_size * view.dtype.itemsize, (stop + 1) * row_size * view.dtype.itemsize


def _lead(accesses: Sequence[Sequence[Sequence[_Extent]]]) -> int:
    """How far the writes reach beyond the lowest byte that is still to be read."""
    lead, lowest = 1, math.inf
    for read, written in reversed(accesses):
        lowest = min([lowest, *(start for start, _ in read)])
        lead = max([lead, *(int(stop - lowest) for _, stop in written if stop > lowest)])
    return lead
