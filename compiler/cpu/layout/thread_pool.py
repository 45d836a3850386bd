"""Sharing a phase's tasks among threads. One leads: it runs the program, and posts each phase in a mailbox.

A task belongs to whoever first marks it with the phase's ticket, and the leader takes all that nobody else has. So
it never waits for a thread that has not started, and a helper that comes late, with an old ticket, gets nothing.
"""

from __future__ import annotations

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.layout.atomics import acquire, release, spin_while, update
from tosakit.runtime.abi.mailbox import (
    CALLING,
    CLAIM_WORDS,
    CLAIMS,
    COUNT_BITS,
    EPOCH,
    FINISHED,
    FLOAT_MODE,
    MOST_TASKS,
    RECORD,
    TASKS,
    TICKET,
    WORK,
    WORKERS,
)

SERVE, _TAKE = "tosakit_serve", "tosakit_take"

_IDLE_SPINS = 20_000  # about half a millisecond, after which a helper goes to sleep


def functions(target: Target) -> dict[str, Code]:
    """Bodies by their heads."""
    return {
        f"i64 @{_TAKE}(ptr %mailbox, i64 %ticket, i64 %worker)": _take(target),
        f"void @{SERVE}(ptr %mailbox, i64 %worker, i64 %epoch)": _serve(target),
    }


def share(target: Target, mailbox: Pointer, tasks: Pointer, count: Value) -> None:
    """The leader's part. `tasks` has where each one's spans start, and then where the last one's end."""
    code = mailbox.code
    finished = acquire(mailbox + FINISHED)
    ticket = (acquire(mailbox + TICKET) | MOST_TASKS) + 1 + count
    (mailbox + TASKS).store(code.address(tasks))
    release(mailbox + TICKET, ticket)
    expected = finished + count - code.call(_TAKE, mailbox, ticket, code.index(0), returns=I64)
    spin_while(code, target, lambda: acquire(mailbox + FINISHED) < expected)


def _take(target: Target) -> Code:
    """Do this worker's share of the tasks, and any that others have not begun. Returns how many."""
    code = Code()
    mailbox, ticket, worker = Pointer(code, "%mailbox", I64), Value(code, "%ticket", I64), Value(code, "%worker", I64)
    count, workers, done = ticket & (1 << COUNT_BITS) - 1, acquire(mailbox + WORKERS), code.variable(code.index(0))
    with code.when(worker < workers):  # which is how many have scratch memory
        own = (count * worker + workers - 1) // workers
        for turn in code.loop(0, count):
            task = (own + turn) % count
            claim = mailbox + CLAIMS + task * CLAIM_WORDS
            with code.when(acquire(claim) < ticket), code.when(update(claim, "max", ticket) < ticket):
                with code.when(worker > 0):
                    target.set_float_mode((mailbox + FLOAT_MODE).load())
                bounds = code.pointer((mailbox + TASKS).load(), I32) + task
                work, record = (code.pointer((mailbox + word).load(), I8) for word in (WORK, RECORD))
                code.call(work.base, record, worker, bounds.load().convert(I64), (bounds + 1).load().convert(I64))
                done.store(done.load() + 1)
    code.returns(done.load())
    return code


def _serve(target: Target) -> Code:
    """A helper's loop, until it tires or is recalled. The work may be another module's."""
    code = Code()
    mailbox, worker, epoch = Pointer(code, "%mailbox", I64), Value(code, "%worker", I64), Value(code, "%epoch", I64)
    seen, idle, own_mode = code.variable(code.index(0)), code.stack(I64), target.float_mode(code)

    def is_wanted() -> Value:
        return acquire(mailbox + EPOCH).equals(epoch) & (idle.load() < _IDLE_SPINS)

    def is_waiting() -> Value:
        idle.store(acquire(mailbox + CALLING).equals(0).select(idle.load() + 1, 0))
        return is_wanted() & acquire(mailbox + TICKET).equals(seen.load())

    with code.repeat() as leave_unless:
        idle.store(code.index(0))
        spin_while(code, target, is_waiting)
        leave_unless(is_wanted())
        seen.store(acquire(mailbox + TICKET))
        done = code.call(_TAKE, mailbox, seen.load(), worker, returns=I64)
        with code.when(done > 0):
            update(mailbox + FINISHED, "add", done)
    target.set_float_mode(own_mode)
    return code
