"""The function that a dispatch enters: it walks a table of phases, tasks and steps, and calls the stages.

With several workgroups, each claims tasks from the same table and waits for a phase to finish before
it starts the next. That costs a fraction of a barrier between dispatches. Nobody ever waits for a
workgroup that has not started, so it is safe with any number of threads, even one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE
from tosakit.compiler.cpu.codegen.value import I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.machine import Machine

SLOT_BITS = 8

# A place in memory is one of these slots and an offset. The slots of the dispatch's tensors follow.
CONSTANTS, WEIGHTS, ARENA, SCRATCH, SYNC, FIRST_TENSOR = range(6)
# The table starts with these fields. `PHASES`, `TASKS` and `STEPS` are positions in it.
WORKERS, PHASE_COUNT, PHASES, TASKS, STEPS, SCRATCH_OFFSET, SCRATCH_SIZE, TABLE_HEADER = range(8)
STEP_SIZE = 3  # the position of the call's record, and a range of items


@dataclass(frozen=True)
class Callee:
    symbol: str
    pointers: int


def sync_bytes(tasks: int) -> int:
    """A counter of finished tasks, then a flag for each task, all zero at the start."""
    return CACHE_LINE + 4 * tasks


def symbol(is_parallel: bool) -> str:
    return "tosakit_launch_parallel" if is_parallel else "tosakit_launch"


def launcher(machine: Machine, callees: Sequence[Callee], is_parallel: bool) -> tuple[str, Code]:
    """The function's head and body. It takes the addresses of the slots, and the number of its workgroup."""
    code = Code()
    slots, worker = Pointer(code, "%slots", I64), Value(code, "%worker", I64)
    table = _slot(slots, CONSTANTS).cast(I64)
    scratch = (table + SCRATCH_OFFSET).load() + (table + SCRATCH_SIZE).load() * worker
    (slots + SCRATCH).store((slots + ARENA).load() + scratch)
    phases, tasks, steps = (table + (table + field).load() for field in (PHASES, TASKS, STEPS))
    for phase in code.loop(0, (table + PHASE_COUNT).load()):
        first, stop = (phases + phase).load(), (phases + phase + 1).load()
        claimed = code.loop(first, stop)
        if is_parallel:
            claimed = _claim(machine, _slot(slots, SYNC), first, stop, worker, (table + WORKERS).load())
        for task in claimed:
            for number in code.loop((tasks + task).load(), (tasks + task + 1).load()):
                _call(callees, table, slots, steps + number * STEP_SIZE)
    return f"define void @{symbol(is_parallel)}(ptr %slots, i64 %worker, i64, i64) noinline nounwind", code


def _slot(slots: Pointer, number: Value | int) -> Pointer:
    return Pointer(slots.code, slots.code.define(f"inttoptr {(slots + number).load()} to ptr"), I8)


def _claim(
    machine: Machine, sync: Pointer, first: Value, stop: Value, worker: Value, workers: Value
) -> Iterator[Value]:
    """Wait for the earlier phases, then take this worker's share of the tasks, and any that others have not begun."""
    code, finished, flags = sync.code, sync.cast(I32), (sync + CACHE_LINE).cast(I32)

    def acquire(pointer: Pointer) -> Value:
        return Value(code, code.define(f"load atomic i32, {pointer} acquire, align 4", pure=False), I32)

    def add_one(pointer: Pointer) -> Value:
        return Value(code, code.define(f"atomicrmw add {pointer}, i32 1 acq_rel", pure=False), I32)

    check, wait, ready = code.fresh(), code.fresh(), code.fresh()
    code.line(f"br label {check}")
    code.begin(check)
    code.line(f"br {acquire(finished).convert(I64) < first}, label {wait}, label {ready}")
    code.begin(wait)
    if machine.architecture == "x86_64":
        code.declarations.add("declare void @llvm.x86.sse2.pause()")
        code.line("call void @llvm.x86.sse2.pause()")
    code.line(f"br label {check}")
    code.begin(ready)
    count = stop - first
    own = (count * worker + workers - 1) // workers
    for turn in code.loop(0, count):
        task = first + (own + turn) % count
        with code.when(acquire(flags + task).equals(0)), code.when(add_one(flags + task).equals(0)):
            yield task
            add_one(finished)


def _call(callees: Sequence[Callee], table: Pointer, slots: Pointer, step: Pointer) -> None:
    """A call's record is the number of its function, then a place for each pointer."""
    code = table.code
    record, first, stop = table + step.load(), (step + 1).load(), (step + 2).load()
    cases, after = [code.fresh() for _ in callees], code.fresh()
    code.line(f"switch {record.load()}, label {after} [{' '.join(f'i64 {i}, label {x}' for i, x in enumerate(cases))}]")
    for case, callee in zip(cases, callees, strict=True):
        code.begin(case)
        with code.scope():
            places = [(record + 1 + i).load() for i in range(callee.pointers)]
            pointers = [_slot(slots, place & (1 << SLOT_BITS) - 1) + (place >> SLOT_BITS) for place in places]
            code.line(f"call void @{callee.symbol}({', '.join(map(str, pointers))}, {first}, {stop})")
        code.line(f"br label {after}")
    code.begin(after)
