"""A library's helper threads. All its instances share them, since an instance's memory may come uninitialised."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tosakit.compiler.backend.c.system_threads import null, threading_of
from tosakit.compiler.cpu import Target
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.layout.atomics import acquire, release, update
from tosakit.runtime.abi import mailbox

# Positions of 64-bit words.
_MUTEX, _WANTED, _STARTED, _AWAKE, _STOPPING, _HANDLES = 0, 8, 16, 17, 18, 19


class Helpers:
    """They start at the first call, spin for a moment after each, and then sleep."""

    def __init__(self, count: int, tasks: int, serve: str, target: Target) -> None:
        self._count, self._serve, self._system = count, serve, threading_of(target)
        self._mailbox_words, self._pool = mailbox.size_in_bytes(tasks) // 8, [0] * (_HANDLES + count)
        self._pool[_MUTEX], self._pool[_WANTED] = self._system.mutex, self._system.condition

    def variables(self) -> list[str]:
        contents = {
            "pool": f"[{len(self._pool)} x i64] [{', '.join(f'i64 {word}' for word in self._pool)}]",
            "mailbox": f"[{self._mailbox_words} x i64] zeroinitializer",
            "watches_forks": "i64 0",
        }
        return [f"@{name} = internal global {each}, align 64" for name, each in contents.items()]

    def functions(self) -> dict[str, Code]:
        return {"internal i32 @help(ptr %worker)": self._help(), "internal void @after_fork()": self._after_fork()}

    @contextmanager
    def awake(self, code: Code) -> Iterator[Value]:
        """Yields the mailbox's address. If the system refuses a thread, the call does without it."""
        pool, box = _variables(code)
        self._watch_forks(code)
        update(box + mailbox.CALLING, "add", 1)
        with code.when(acquire(pool + _AWAKE) < self._count), self._locked(pool):
            with code.repeat() as leave_unless:
                started = (pool + _STARTED).load()
                leave_unless((started < self._count) & (pool + _STOPPING).load().equals(0))
                leave_unless(self._system.start(pool + _HANDLES + started, Pointer(code, "@help", I8), started + 1))
                (pool + _STARTED).store(started + 1)
            self._system.wake_all(pool + _WANTED)
        yield code.address(box)
        update(box + mailbox.CALLING, "sub", 1)

    def stop(self, code: Code) -> None:
        pool, box = _variables(code)
        self._watch_forks(code)
        with self._locked(pool):
            started = (pool + _STARTED).load()
            (pool + _STOPPING).store(code.index(1))
            update(box + mailbox.EPOCH, "add", 1)
            self._system.wake_all(pool + _WANTED)
        for number in code.loop(0, started):
            self._system.join(pool + _HANDLES + number)
        with self._locked(pool):
            for word in (_STARTED, _STOPPING):
                (pool + word).store(code.index(0))

    def _after_fork(self) -> Code:
        """A child has none of its parent's threads, whatever they held or waited for. Its next call starts its own."""
        code = Code()
        pool, box = _variables(code)
        for position, word in enumerate(self._pool):
            (pool + position).store(code.index(word))
        for each in code.loop(0, self._mailbox_words):
            (box + each).store(code.index(0))
        return code

    def _help(self) -> Code:
        code = Code()
        pool, box = _variables(code)
        with code.repeat() as leave_unless:
            with self._locked(pool):
                with code.repeat() as wait_while:
                    wait_while(((pool + _STOPPING).load() | acquire(box + mailbox.CALLING)).equals(0))
                    self._system.wait(pool + _WANTED, pool + _MUTEX)
                is_stopping, epoch = (pool + _STOPPING).load().convert(BOOL), acquire(box + mailbox.EPOCH)
            leave_unless(is_stopping ^ 1)
            update(pool + _AWAKE, "add", 1)
            code.external(self._serve, box, code.address(Pointer(code, "%worker", I8)), epoch)
            update(pool + _AWAKE, "sub", 1)
        code.returns(code.constant(0, I32))
        return code

    def _watch_forks(self, code: Code) -> None:
        """Before anything is locked. Threads that race here each add the handler, which does no harm."""
        if not self._system.forks:
            return
        flag = Pointer(code, "@watches_forks", I64)
        with code.when(acquire(flag).equals(0)):
            handlers = null(code), null(code), Pointer(code, "@after_fork", I8)
            release(flag, code.external("pthread_atfork", *handlers, returns=I32).equals(0).convert(I64))

    @contextmanager
    def _locked(self, pool: Pointer) -> Iterator[None]:
        self._system.lock(pool + _MUTEX)
        yield
        self._system.unlock(pool + _MUTEX)


def _variables(code: Code) -> tuple[Pointer, Pointer]:
    return Pointer(code, "@pool", I64), Pointer(code, "@mailbox", I64)
