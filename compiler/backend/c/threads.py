"""A library's helper threads. All its instances share them, since an instance's memory may come uninitialised."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.layout.processor import acquire, update
from tosakit.runtime.abi import mailbox

# Positions of 64-bit words. Zeros are an unlocked mutex and a new condition variable in glibc, musl and Bionic.
_MUTEX, _WANTED, _STARTED, _AWAKE, _STOPPING, _HANDLES = 0, 8, 16, 17, 18, 19


class Helpers:
    """They start at the first call, spin for a moment after each, and then sleep."""

    def __init__(self, count: int, tasks: int, serve: str) -> None:
        self._count, self._tasks, self._serve = count, tasks, serve

    def variables(self) -> list[str]:
        sizes = {"crew": 8 * (_HANDLES + self._count), "mailbox": mailbox.size_in_bytes(self._tasks)}
        return [f"@{name} = internal global [{size} x i8] zeroinitializer, align 64" for name, size in sizes.items()]

    def functions(self) -> dict[str, Code]:
        return {"internal i64 @help(i64 %worker)": self._help()}

    @contextmanager
    def awake(self, code: Code) -> Iterator[Value]:
        """Yields the mailbox's address. If the system refuses a thread, the call does without it."""
        crew, box = _variables(code)
        update(box + mailbox.CALLING, "add", 1)
        with code.when(acquire(crew + _AWAKE) < self._count), _locked(crew):
            with code.repeat() as leave_unless:
                started = (crew + _STARTED).load()
                leave_unless((started < self._count) & (crew + _STOPPING).load().equals(0))
                arguments = crew + _HANDLES + started, _null(code), Pointer(code, "@help", I8), started + 1
                leave_unless(code.external("pthread_create", *arguments, returns=I32).equals(0))
                (crew + _STARTED).store(started + 1)
            code.external("pthread_cond_broadcast", crew + _WANTED, returns=I32)
        yield code.address(box)
        update(box + mailbox.CALLING, "sub", 1)

    def stop(self, code: Code) -> None:
        crew, box = _variables(code)
        with _locked(crew):
            started = (crew + _STARTED).load()
            (crew + _STOPPING).store(code.index(1))
            update(box + mailbox.EPOCH, "add", 1)
            code.external("pthread_cond_broadcast", crew + _WANTED, returns=I32)
        for number in code.loop(0, started):
            code.external("pthread_join", (crew + _HANDLES + number).load(), _null(code), returns=I32)
        with _locked(crew):
            for word in (_STARTED, _STOPPING):
                (crew + word).store(code.index(0))

    def _help(self) -> Code:
        code = Code()
        crew, box = _variables(code)
        with code.repeat() as leave_unless:
            with _locked(crew):
                with code.repeat() as wait_while:
                    wait_while(((crew + _STOPPING).load() | acquire(box + mailbox.CALLING)).equals(0))
                    code.external("pthread_cond_wait", crew + _WANTED, crew + _MUTEX, returns=I32)
                is_stopping, epoch = (crew + _STOPPING).load().convert(BOOL), acquire(box + mailbox.EPOCH)
            leave_unless(is_stopping ^ 1)
            update(crew + _AWAKE, "add", 1)
            code.external(self._serve, box, Value(code, "%worker", I64), epoch)
            update(crew + _AWAKE, "sub", 1)
        code.returns(code.index(0))
        return code


def _variables(code: Code) -> tuple[Pointer, Pointer]:
    return Pointer(code, "@crew", I64), Pointer(code, "@mailbox", I64)


def _null(code: Code) -> Pointer:
    return Pointer(code, "null", I8)


@contextmanager
def _locked(crew: Pointer) -> Iterator[None]:
    crew.code.external("pthread_mutex_lock", crew + _MUTEX, returns=I32)
    yield
    crew.code.external("pthread_mutex_unlock", crew + _MUTEX, returns=I32)
