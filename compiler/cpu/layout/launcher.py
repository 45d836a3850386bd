"""The function that a call enters. It walks a table of 32-bit words in the weights, and calls the kernels.

    instruction   an opcode and three operands
    tasks         where each one's spans start, and where the last one's end
    span          where its call is, and a range of items
    call          a kernel's number, and a place for each of its pointers
    place         a word of the record, and an offset from that address in units of the target's alignment

A table, where code would do, keeps the compile time of a deep model near that of its distinct kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.layout import atomics, thread_pool
from tosakit.runtime.abi import mailbox as box
from tosakit.runtime.abi.launch import MAILBOX, MEMORY, POSITION, SCRATCH, TICKS, WEIGHTS

RUN, _WORK = "tosakit_run", "tosakit_work"

# The operands: tasks, how many, and the phase's number; the same; a position, and the cost of the trip that ends here;
# a position and the place of a flag; the status.
PHASE, SHARED_PHASE, JUMP, JUMP_UNLESS, RETURN = range(5)
INSTRUCTION_WORDS, SPAN_WORDS, PLACE_WORDS = 4, 3, 2

_CYCLES_BETWEEN_PAUSES = 50_000_000  # a pause lets the caller see signals


@dataclass(frozen=True)
class Callee:
    symbol: str
    is_used: Sequence[bool]  # of each pointer


@dataclass(frozen=True)
class Launcher:
    """The table is at `table` in the weights, and each worker's scratch at `scratch` in the memory."""

    target: Target
    callees: Sequence[Callee]
    table: int
    scratch: int
    scratch_bytes: int
    workers: int

    def functions(self) -> dict[str, Code]:
        """Bodies by their heads."""
        own = {
            f"void @{_WORK}(ptr %record, i64 %worker, i64 %first, i64 %stop)": self._work(),
            f"i64 @{RUN}(ptr %record)": self._run(),
        }
        return own | (thread_pool.functions(self.target) if self.workers > 1 else {})

    def _table(self, record: Pointer) -> Pointer:
        return (record.code.pointer((record + WEIGHTS).load(), I8) + self.table).cast(I32)

    def _work(self) -> Code:
        code = Code()
        record = Pointer(code, "%record", I64)
        worker, first, stop = (Value(code, f"%{name}", I64) for name in ("worker", "first", "stop"))
        table, scratch = self._table(record), (record + MEMORY).load() + self.scratch + worker * self.scratch_bytes
        for position in code.loop(first, stop, SPAN_WORDS):
            call_at, *items = (_word(table + position + i) for i in range(SPAN_WORDS))
            call = table + call_at
            for number in code.switch(call.load(), len(self.callees)):
                callee, unused = self.callees[number], Pointer(code, "undef", I8)
                pointers = (
                    self._pointer(record, call + 1 + PLACE_WORDS * i, scratch) if is_used else unused
                    for i, is_used in enumerate(callee.is_used)
                )
                code.external(callee.symbol, *pointers, *(item.convert(self.target.index_type) for item in items))
        return code

    def _run(self) -> Code:
        code = Code()
        record = Pointer(code, "%record", I64)
        table, position = self._table(record), code.variable((record + POSITION).load())
        status, budget = code.variable(code.index(0)), code.variable(code.index(_CYCLES_BETWEEN_PAUSES))
        running, leads = code.variable(code.constant(1, I8)), code.variable(code.constant(0, I8))
        mailbox = code.pointer((record + MAILBOX).load(), I64)
        with self.target.denormals_flushed(code) as mode:
            self._take_lead(record, mailbox, mode, leads)
            self._tick(record, None)
            with code.repeat() as leave_unless:
                leave_unless(running.load().convert(BOOL))
                instruction = table + position.load()
                opcode, first, second, third = (_word(instruction + i) for i in range(INSTRUCTION_WORDS))
                position.store(position.load() + INSTRUCTION_WORDS)
                with code.when(opcode < JUMP):
                    is_shared = opcode.equals(SHARED_PHASE) & leads.load().convert(BOOL)
                    self._phase(record, table + first, second, is_shared, mailbox)
                    self._tick(record, third)
                with code.when(opcode.equals(JUMP)):
                    position.store(first)
                    budget.store(budget.load() - second)
                    with code.when(budget.load() < 0):
                        status.store(first)
                        running.store(code.constant(0, I8))
                with (
                    code.when(opcode.equals(JUMP_UNLESS)),
                    code.when(self._pointer(record, instruction + 2).load().equals(0)),
                ):
                    position.store(first)
                with code.when(opcode.equals(RETURN)):
                    status.store(first)
                    running.store(code.constant(0, I8))
            with code.when(leads.load().convert(BOOL)):
                atomics.release(mailbox + box.HELD, 0)
        code.returns(status.load())
        return code

    def _take_lead(self, record: Pointer, mailbox: Pointer, mode: Value, leads: Pointer) -> None:
        """A call that finds the mailbox held by another works alone."""
        code = record.code
        if self.workers == 1:
            return
        with (
            code.when(code.address(mailbox).convert(BOOL)),
            code.when(atomics.update(mailbox + box.HELD, "xchg", 1) < 1),
        ):
            leads.store(code.constant(1, I8))
            (mailbox + box.WORK).store(code.address(Pointer(code, f"@{_WORK}", I8)))
            (mailbox + box.RECORD).store(code.address(record))
            (mailbox + box.FLOAT_MODE).store(mode)
            atomics.release(mailbox + box.WORKERS, self.workers)

    def _phase(self, record: Pointer, tasks: Pointer, count: Value, is_shared: Value, mailbox: Pointer) -> None:
        code = record.code
        with code.when(is_shared ^ 1):
            code.call(_WORK, record, code.index(0), _word(tasks), _word(tasks + count))
        if self.workers > 1:
            with code.when(is_shared):
                thread_pool.share(self.target, mailbox, tasks, count)

    def _pointer(self, record: Pointer, place: Pointer, scratch: Value | None = None) -> Pointer:
        slot = _word(place)
        start = (record + slot).load()
        start = start if scratch is None else slot.equals(SCRATCH).select(scratch, start)
        return record.code.pointer(start, I8) + _word(place + 1) * self.target.alignment

    def _tick(self, record: Pointer, phase: Value | None) -> None:
        code, address = record.code, (record + TICKS).load()
        with code.when(address.convert(BOOL)):
            ticks, now = code.pointer(address, I64), self.target.clock(code)
            if phase is not None:
                (ticks + 1 + phase).store((ticks + 1 + phase).load() + now - ticks.load())
            ticks.store(now)


def run_to_the_end(record: Pointer) -> Value:
    """For a caller that has nothing to do in a pause. Returns the status."""
    code, status = record.code, record.code.stack(I64)
    with code.repeat() as leave_unless:
        status.store(code.call(RUN, record, returns=I64))
        leave_unless(status.load() > 0)
        (record + POSITION).store(status.load())
    return status.load()


def _word(pointer: Pointer) -> Value:
    return pointer.load().convert(I64)
