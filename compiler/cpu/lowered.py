"""A plan written out for an emitter: its kernels, its weights, and the table that says when to call which."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.constants import ConstantPool, Packing
from tosakit.compiler.cpu.codegen.frame import Derived, Frame, round_up
from tosakit.compiler.cpu.fusion.statements import Check, Jump, Label
from tosakit.compiler.cpu.layout import launcher
from tosakit.compiler.cpu.layout.launcher import INSTRUCTION_WORDS, Launcher
from tosakit.compiler.cpu.layout.library import Library
from tosakit.compiler.cpu.plan.records import Launch, Place, Plan, Region
from tosakit.compiler.cpu.plan.schedule import Phase, Span
from tosakit.runtime.abi import mailbox
from tosakit.runtime.abi.launch import FIRST_TENSOR, HEADER_BYTES, MEMORY, SCRATCH, WEIGHTS

_Address = tuple[int, int]  # a word of the record, and an offset in bytes

_TRIP_CYCLES = 100  # beside those of its phases
_MOST_CYCLES = 1 << 30


class Call(NamedTuple):
    """A stage's kernel, and the bytes of the weights that no earlier stage has."""

    symbol: str
    weight_bytes: int


class LoweredModule:
    """The module's memory is a header, a mailbox, the state, the arena, the derived weights and then the scratch.

    `starts` has the position of each launch in the table, and `setup` that of what runs once, as the module loads.
    """

    def __init__(self, plan: Plan, library: Library | None = None) -> None:
        self.plan = plan
        self.library = library or Library(plan.options.target)
        self._alignment = plan.options.target.alignment
        self.weights = ConstantPool(self._alignment)
        self.failures: list[str] = []
        self.calls: dict[Phase, list[Call]] = {}
        self._calls: dict[int, Call] = {}  # by position in the table
        self.most_tasks = max((len(phase.tasks) for phase in plan.phases), default=0)
        self.header_bytes = HEADER_BYTES + (mailbox.size_in_bytes(self.most_tasks) if plan.workers > 1 else 0)
        self._arena = self.header_bytes + plan.state_bytes
        self._end = self._arena + plan.arena_bytes
        self._scratch_bytes = 0
        self._table = [0]  # no position is zero, which means that a call has ended
        self._derived: dict[Hashable, tuple[int, Derived]] = {}
        self._numbers = {phase: number for number, phase in enumerate(plan.phases)}
        self.starts = {launch: self._add_launch(launch) for launch in plan.launches}
        self.setup = self._add_setup()
        table = self.weights.place(Packing.dense(np.array(self._table, np.int32), "table"))
        self._launcher = Launcher(
            plan.options.target, self.library.callees, table, self._end, self._scratch_bytes, plan.workers
        )

    @property
    def memory_bytes(self) -> int:
        return self._end + self.plan.workers * self._scratch_bytes

    def finish(self, entries: Mapping[str, Code]) -> None:
        """Complete the library with an emitter's own functions, by their heads."""
        self.library.finish(self._launcher.functions(), entries)

    def __str__(self) -> str:
        lines = [str(self.plan.options.target), "", str(self.plan), "", f"weights: {self.weights.size} bytes"]
        for offset, packing in self.weights.placed.items():
            source = f"{packing.source.dtype}{list(packing.source.shape)}"
            lines.append(f"  +{offset}: {source} as {packing.layout}, {packing.nbytes} bytes")
        lines += [
            "",
            f"memory: {self.memory_bytes} bytes",
            f"  +{self.header_bytes}: state",
            f"  +{self._arena}: arena",
        ]
        lines += [f"  +{offset}: derived as {derived.layout}" for offset, derived in self._derived.values()]
        return "\n".join([*lines, f"  +{self._end}: {self._scratch_bytes} bytes of scratch for each worker", ""])

    def _add(self, words: Sequence[int]) -> int:
        self._table += words
        return len(self._table) - len(words)

    def _add_launch(self, launch: Launch) -> int:
        phases = {phase: self._add_phase(phase, launch) for phase in launch.phases}
        checks = [each for each in launch.program if isinstance(each, Check)]
        failures = {each: self._add([launcher.RETURN, -1 - self._failure(each.message), 0, 0]) for each in checks}
        start, cycles = len(self._table), 0.0
        labels: dict[Label, int] = {}
        cycles_before: dict[Label, float] = {}
        for position, each in enumerate(launch.program):
            if isinstance(each, Label):
                labels[each] = start + INSTRUCTION_WORDS * (position - len(labels))
        for each in launch.program:
            if isinstance(each, Label):
                cycles_before[each] = cycles
            elif isinstance(each, Phase):
                self._add(phases[each])
                cycles += each.cycles
            elif isinstance(each, Jump) and each.unless is None:
                trip = cycles - cycles_before[each.target] + _TRIP_CYCLES if each.target in cycles_before else 0
                self._add([launcher.JUMP, labels[each.target], int(min(trip, _MOST_CYCLES)), 0])
            elif each.unless is not None:
                target = labels[each.target] if isinstance(each, Jump) else failures[each]
                self._add([launcher.JUMP_UNLESS, target, *self._words(self._address(launch.places[each.unless]))])
        self._add([launcher.RETURN, 0, 0, 0])
        return start

    def _failure(self, message: str) -> int:
        if message not in self.failures:
            self.failures.append(message)
        return self.failures.index(message)

    def _add_phase(self, phase: Phase, launch: Launch) -> list[int]:
        """Returns its instruction."""
        addresses = {x: self._address(launch.places[x]) for x in (*phase.inputs, *phase.outputs)}
        ring_bytes = 0
        for tensor, ring in phase.rings.items():
            if tensor in launch.places:  # with one thread, a ring can lie in the arena
                addresses[tensor] = self._address(launch.places[tensor])
            else:
                addresses[tensor] = SCRATCH, ring_bytes
                ring_bytes += round_up(ring.rows * ring.row_size * tensor.dtype.itemsize, self._alignment)
        scratch = (SCRATCH, ring_bytes) if phase.scratch is None else self._address(launch.places[phase.scratch])
        calls = [
            self._add_call(
                stage.name, stage.write(program, phase.rings), [addresses[x] for x in stage.tensors], scratch
            )
            for stage, program in zip(phase.stages, phase.programs, strict=True)
        ]
        self.calls[phase] = [self._calls[position] for position in calls]
        opcode = launcher.SHARED_PHASE if launch.workers > 1 and len(phase.tasks) > 1 else launcher.PHASE
        return [opcode, self._add_tasks(phase.tasks, calls), len(phase.tasks), self._numbers[phase]]

    def _add_call(self, name: str, frame: Frame, tensors: Sequence[_Address], scratch: _Address) -> int:
        size_before = self.weights.size
        constants = WEIGHTS, self.weights.place(Packing.dense(frame.constants.drain(), "constants"))
        addresses = [constants, scratch, *tensors, *map(self._weights_address, frame.packings)]
        if scratch[0] == SCRATCH:
            self._scratch_bytes = max(self._scratch_bytes, scratch[1] + frame.scratch_bytes)
        kernel = self.library.kernel(name, frame)
        position = self._add([kernel, *(word for each in addresses for word in self._words(each))])
        self._calls[position] = Call(self.library.callees[kernel].symbol, self.weights.size - size_before)
        return position

    def _add_tasks(self, tasks: Sequence[Sequence[Span]], calls: Sequence[int]) -> int:
        spans = [[word for stage, first, stop in task for word in (calls[stage], first, stop)] for task in tasks]
        return self._add([*map(self._add, spans), len(self._table)])

    def _add_setup(self) -> int:
        target, frames = self.plan.options.target, []
        if target.matrix_unit:
            frames.append(Frame(target, [], {}))
            target.matrix_unit.enable(frames[-1].code)
        for _, derived in self._derived.values():
            frames.append(frame := Frame(target, [], {}))
            derived.emit(frame, frame.packed(derived.stored), frame.packed(derived))
        instructions = []
        for frame in frames:
            call = self._add_call("derive", frame, [], (SCRATCH, 0))
            instructions += [launcher.PHASE, self._add_tasks([[(0, 0, 1)]], [call]), 1, 0]
        return self._add([*instructions, launcher.JUMP, self.starts[self.plan.reset], 0, 0])

    def _address(self, place: Place) -> _Address:
        if place.region is Region.ARGUMENT:
            return FIRST_TENSOR + place.at, 0
        return MEMORY, place.at + (self.header_bytes if place.region is Region.STATE else self._arena)

    def _weights_address(self, packing: Packing | Derived | None) -> _Address:
        if packing is None:
            return MEMORY, 0
        if isinstance(packing, Packing):
            return WEIGHTS, self.weights.place(packing)
        key = self.weights.place(packing.stored), packing.layout, packing.dtype
        if key not in self._derived:
            self._derived[key] = self._end, packing
            self._end += round_up(packing.nbytes, self._alignment)
        return MEMORY, self._derived[key][0]

    def _words(self, address: _Address) -> tuple[int, int]:
        return address[0], address[1] // self._alignment
