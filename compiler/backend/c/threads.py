"""A library's helper threads. All its instances share them, since an instance's memory may come uninitialised."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.layout.atomics import acquire, release, update
from tosakit.runtime.abi import mailbox

# Positions of 64-bit words. Zeros are an unlocked mutex and a new condition variable in glibc, musl and Bionic.
_MUTEX, _WANTED, _STARTED, _AWAKE, _STOPPING, _HANDLES = 0, 8, 16, 17, 18, 19


class Helpers:
    """They start at the first call, spin for a moment after each, and then sleep."""

    def __init__(self, count: int, tasks: int, serve: str) -> None:
        self._count, self._serve = count, serve
        self._sizes = {"pool": 8 * (_HANDLES + count), "mailbox": mailbox.size_in_bytes(tasks)}

    def variables(self) -> list[str]:
        sizes = self._sizes | {"watches_forks": 8}
        return [f"@{name} = internal global [{size} x i8] zeroinitializer, align 64" for name, size in sizes.items()]

    def functions(self) -> dict[str, Code]:
        return {"internal i64 @help(i64 %worker)": self._help(), "internal void @after_fork()": self._after_fork()}

    @contextmanager
    def awake(self, code: Code) -> Iterator[Value]:
        """Yields the mailbox's address. If the system refuses a thread, the call does without it."""
        pool, box = _variables(code)
        _watch_forks(code)
        update(box + mailbox.CALLING, "add", 1)
        with code.when(acquire(pool + _AWAKE) < self._count), _locked(pool):
            with code.repeat() as leave_unless:
                started = (pool + _STARTED).load()
                leave_unless((started < self._count) & (pool + _STOPPING).load().equals(0))
                arguments = pool + _HANDLES + started, _null(code), Pointer(code, "@help", I8), started + 1
                leave_unless(code.external("pthread_create", *arguments, returns=I32).equals(0))
                (pool + _STARTED).store(started + 1)
            code.external("pthread_cond_broadcast", pool + _WANTED, returns=I32)
        yield code.address(box)
        update(box + mailbox.CALLING, "sub", 1)

    def stop(self, code: Code) -> None:
        pool, box = _variables(code)
        _watch_forks(code)
        with _locked(pool):
            started = (pool + _STARTED).load()
            (pool + _STOPPING).store(code.index(1))
            update(box + mailbox.EPOCH, "add", 1)
            code.external("pthread_cond_broadcast", pool + _WANTED, returns=I32)
        for number in code.loop(0, started):
            code.external("pthread_join", (pool + _HANDLES + number).load(), _null(code), returns=I32)
        with _locked(pool):
            for word in (_STARTED, _STOPPING):
                (pool + word).store(code.index(0))

    def _after_fork(self) -> Code:
        """A child has none of its parent's threads, whatever they held or waited for. Its next call starts its own."""
        code = Code()
        for name, size in self._sizes.items():
            for word in code.loop(0, size // 8):
                (Pointer(code, f"@{name}", I64) + word).store(code.index(0))
        return code

    def _help(self) -> Code:
        code = Code()
        pool, box = _variables(code)
        with code.repeat() as leave_unless:
            with _locked(pool):
                with code.repeat() as wait_while:
                    wait_while(((pool + _STOPPING).load() | acquire(box + mailbox.CALLING)).equals(0))
                    code.external("pthread_cond_wait", pool + _WANTED, pool + _MUTEX, returns=I32)
                is_stopping, epoch = (pool + _STOPPING).load().convert(BOOL), acquire(box + mailbox.EPOCH)
            leave_unless(is_stopping ^ 1)
            update(pool + _AWAKE, "add", 1)
            code.external(self._serve, box, Value(code, "%worker", I64), epoch)
            update(pool + _AWAKE, "sub", 1)
        code.returns(code.index(0))
        return code


def _watch_forks(code: Code) -> None:
    """Before anything is locked. Threads that race here each add the handler, which does no harm."""
    flag = Pointer(code, "@watches_forks", I64)
    with code.when(acquire(flag).equals(0)):
        handlers = _null(code), _null(code), Pointer(code, "@after_fork", I8)
        release(flag, code.external("pthread_atfork", *handlers, returns=I32).equals(0).convert(I64))


def _variables(code: Code) -> tuple[Pointer, Pointer]:
    return Pointer(code, "@pool", I64), Pointer(code, "@mailbox", I64)


def _null(code: Code) -> Pointer:
    return Pointer(code, "null", I8)


@contextmanager
def _locked(pool: Pointer) -> Iterator[None]:
    pool.code.external("pthread_mutex_lock", pool + _MUTEX, returns=I32)
    yield
    pool.code.external("pthread_mutex_unlock", pool + _MUTEX, returns=I32)
