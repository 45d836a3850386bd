"""Grouping stages into phases, and a phase's work into tasks for the threads.

A phase is one stage, or a chain of them that advance together row by row. What passes between the
stages of a chain then lives in a ring of a few rows, which stays in cache. Threads meet only
between phases.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tosakit.compiler.cpu.codegen.expression import reshaped
from tosakit.compiler.cpu.codegen.frame import Ring
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.abi import mailbox

_MAX_CHAIN = 12
_BARRIER_CYCLES = 1500
_MIN_TASK_CYCLES = 3000
_BALANCED_TASK_CYCLES = 60_000  # longer shares are cut up, so that an early thread can take over a part
_CYCLES_PER_UNCACHED_BYTE = 0.1

# A stage's place in its phase, and a range of its items.
Span = tuple[int, int, int]


@dataclass(eq=False)
class Phase:
    stages: list[Stage]
    programs: list[Program]
    tasks: list[list[Span]]
    rings: dict[Tensor, Ring] = field(default_factory=dict)
    # In a plan for the least memory: the kernels' scratch, which then lies in the arena, and all that is needed there.
    scratch: Tensor | None = None
    live_bytes: int = 0

    @property
    def cycles(self) -> float:
        return sum(program.cycles for program in self.programs)

    @property
    def name(self) -> str:
        return "_".join(stage.name for stage in self.stages)

    @property
    def inputs(self) -> list[Tensor]:
        return [x for stage in self.stages for x in stage.inputs if x not in self.rings]

    @property
    def outputs(self) -> list[Tensor]:
        return [x for stage in self.stages for x in stage.outputs if x not in self.rings]

    def use(self, position: int, program: Program) -> None:
        """Run a stage by another of its candidates."""
        self.programs[position] = program
        if len(self.stages) == 1:
            self.tasks = phase_alone(self.stages[0], program).tasks


def schedule(stages: Sequence[Stage], uses: Mapping[Tensor, int], options: Options) -> list[Phase]:
    """The cheapest division into phases. `uses` counts the stages and ops that read or write each tensor."""
    alone = [stage.program() for stage in stages]
    by_rows = [stage.row_program() for stage in stages]
    best: list[tuple[float, int, Chain | None]] = [(0, 0, None)]
    for stop in range(1, len(stages) + 1):
        choices: list[tuple[float, int, Chain | None]]
        choices = [(best[-1][0] + _cycles_alone(stages[stop - 1], alone[stop - 1], options), stop - 1, None)]
        for start in range(stop - 2, max(stop - _MAX_CHAIN, 0) - 1, -1):
            programs = [program for program in by_rows[start:stop] if program]
            chain = Chain(stages[start:stop], programs, uses, options) if len(programs) == stop - start else None
            if chain is None or not chain.is_possible:
                break
            choices.append((best[start][0] + chain.cycles(), start, chain))
        best.append(min(choices, key=lambda choice: choice[0]))
    phases = []
    stop = len(stages)
    while stop:
        _, start, chain = best[stop]
        phases.append(chain.phase() if chain else phase_alone(stages[start], alone[start]))
        stop = start
    return phases[::-1]


def _task_count(cycles: float, items: int, threads: int) -> int:
    if threads == 1 or cycles < 2 * _MIN_TASK_CYCLES:
        return 1
    shares = min(max(int(cycles / threads / _BALANCED_TASK_CYCLES), 1), 4)
    return min(threads * shares, items, int(cycles / _MIN_TASK_CYCLES), mailbox.MOST_TASKS)


def phase_alone(stage: Stage, program: Program) -> Phase:
    count = _task_count(program.cycles, program.items, stage.options.threads)
    tasks = [[(0, program.items * i // count, program.items * (i + 1) // count)] for i in range(count)]
    return Phase([stage], [program], tasks)


def _bytes(view: View) -> int:
    return min(view.size, view.base.size) * view.dtype.itemsize


def _traffic_cycles(views: Sequence[View], options: Options) -> float:
    """Tensors that do not fit the cache together go out to the next level, and come back from it."""
    size = sum(map(_bytes, views))
    return size * _CYCLES_PER_UNCACHED_BYTE * min(size / options.threads / options.target.l2_bytes, 1) ** 2


def _cycles_alone(stage: Stage, program: Program, options: Options) -> float:
    workers = min(_task_count(program.cycles, program.items, options.threads), options.threads)
    busiest = math.ceil(program.items / workers) / program.items
    traffic = _traffic_cycles([stage.destination, *(view for view, _ in stage.reads)], options)
    return (program.cycles + traffic) * busiest + _BARRIER_CYCLES * (options.threads > 1)


def row_size_of(view: View) -> int | None:
    """The size of the tensor's rows, if axis 1 of the view steps through them and the others stay inside one."""
    if len(view.shape) != 4 or view.shape[0] != 1 or view.strides[1] <= 0 or min(view.strides) < 0:
        return None
    extent = sum((size - 1) * stride for size, stride in zip(view.shape[2:], view.strides[2:], strict=True))
    return view.strides[1] if view.offset % view.strides[1] + extent < view.strides[1] else None


@dataclass(frozen=True)
class _Link:
    """A stage's reading of a tensor that the chain writes."""

    tensor: Tensor
    rows: Rows
    first_row: int
    row_count: int

    def needed(self, row: int) -> tuple[int, int]:
        low, high = self.rows(row)
        last = self.row_count - 1
        return self.first_row + min(max(low, 0), last), self.first_row + min(max(high, 0), last)


class Chain:
    def __init__(self, stages: Sequence[Stage], programs: list[Program], uses: Mapping[Tensor, int], options: Options):
        self._stages, self._programs, self._options = list(stages), programs, options
        self._writers: dict[Tensor, list[int]] = {}
        self._row_sizes: dict[Tensor, int] = {}
        self._links: list[list[_Link]] = []
        self.is_possible = all(self._link(position, stage) for position, stage in enumerate(stages))
        touched = [tensor for stage in stages for tensor in stage.tensors]
        self._ringed = {tensor for tensor in self._writers if touched.count(tensor) == uses[tensor]}

    def _link(self, position: int, stage: Stage) -> bool:
        links = []
        for view, rows in stage.reads:
            if view.base in self._writers:
                size = self._row_sizes[view.base]
                if rows is None or row_size_of(view) != size:
                    return False
                links.append(_Link(view.base, rows, view.offset // size, view.shape[1]))
        self._links.append(links)
        written = reshaped(stage.destination, stage.domain)
        size = row_size_of(written) or 0
        self._writers.setdefault(stage.output, []).append(position)
        return size * stage.domain[1] == stage.output.size and self._row_sizes.setdefault(stage.output, size) == size

    def _task_count(self) -> int:
        cycles, rows = sum(p.cycles for p in self._programs), min(p.items for p in self._programs)
        return min(_task_count(cycles, rows, self._options.threads), self._options.threads)

    def _ranges(self, task: int, tasks: int) -> list[range]:
        """The rows that a task computes in each stage. Near its edges they overlap those of its neighbours."""
        ranges = [range(0)] * len(self._stages)
        needed: dict[Tensor, range] = {}
        for position, stage in reversed(list(enumerate(self._stages))):
            height = stage.domain[1]
            own = (
                range(0)
                if stage.output in self._ringed
                else range(height * task // tasks, height * (task + 1) // tasks)
            )
            ranges[position] = rows = _hull(own, needed.get(stage.output, range(0)))
            for link in self._links[position] if rows else ():
                read = range(link.needed(rows[0])[0], link.needed(rows[-1])[1] + 1)
                needed[link.tensor] = _hull(read, needed.get(link.tensor, range(0)))
        return ranges

    def cycles(self) -> float:
        options, tasks = self._options, self._task_count()
        ranges = self._ranges(tasks // 2, tasks)
        work = sum(
            p.cycles * len(rows) / p.items + 40 * len(rows) for p, rows in zip(self._programs, ranges, strict=True)
        )
        views = [view for stage in self._stages for view in (stage.destination, *(view for view, _ in stage.reads))]
        outer = {view.base: view for view in views if view.base not in self._ringed}
        # Weights and the rows in flight must stay in cache, or they are fetched again for every row.
        in_flight = sum(
            _bytes(view) // view.shape[1] * (min(rows(0)[1] - rows(0)[0], view.shape[1]) + 1)
            for stage in self._stages
            for view, rows in stage.reads
            if rows
        )
        held = in_flight + sum(stage.weight_bytes for stage in self._stages)
        missed = min(max(held / options.target.l2_bytes - 0.6, 0), 1)
        refetched = missed * held * max(map(len, ranges)) * _CYCLES_PER_UNCACHED_BYTE
        return (
            work
            + refetched
            + _traffic_cycles([*outer.values()], options) / tasks
            + _BARRIER_CYCLES * (options.threads > 1)
        )

    def phase(self) -> Phase:
        count = self._task_count()
        depths = dict.fromkeys(self._ringed, 1)
        tasks = [self._spans(self._ranges(task, count), depths) for task in range(count)]
        rings = {tensor: Ring(depths[tensor], self._row_sizes[tensor]) for tensor in self._writers if tensor in depths}
        return Phase(self._stages, self._programs, [task for task in tasks if task], rings)

    def _spans(self, ranges: list[range], depths: dict[Tensor, int]) -> list[Span]:
        """Compute each row just before it is needed, and note how many rows each ring must hold."""
        spans: list[Span] = []
        upcoming = [rows.start for rows in ranges]
        readers = {
            tensor: [(i, link) for i, links in enumerate(self._links) for link in links if link.tensor == tensor]
            for tensor in depths
        }

        def advance(position: int, stop: int) -> None:
            output = self._stages[position].output
            while (row := upcoming[position]) < stop:
                for link in self._links[position]:
                    for writer in self._writers[link.tensor]:
                        advance(writer, link.needed(row)[1] + 1)
                for reader, link in readers.get(output, ()):
                    if upcoming[reader] < ranges[reader].stop:
                        depths[output] = max(depths[output], row - link.needed(upcoming[reader])[0] + 1)
                is_continued = spans and spans[-1][::2] == (position, row)
                spans.append((position, spans.pop()[1] if is_continued else row, row + 1))
                upcoming[position] += 1

        ends = [i for i, stage in reversed(list(enumerate(self._stages))) if stage.output not in self._ringed]
        beats = max((len(ranges[i]) for i in ends), default=0)
        for beat in range(1, beats + 1):
            for position in ends:
                advance(position, ranges[position].start + len(ranges[position]) * beat // beats)
        return spans


def _hull(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop)) if a and b else a or b
