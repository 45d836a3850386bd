"""Each system's threads, mutexes and condition variables, as calls in LLVM IR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tosakit.compiler.cpu import Target
from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.targets.systems import system_of
from tosakit.compiler.tosa.core.types import DType

_FOREVER = -1


@dataclass(frozen=True)
class Threading:
    """POSIX threads. A mutex, a condition variable and a thread's handle take at most 64, 64 and 8 bytes."""

    word: DType  # as wide as a pointer

    # The first word of an unlocked mutex and of a new condition variable. The rest is zeros.
    mutex: ClassVar[int] = 0
    condition: ClassVar[int] = 0
    forks: ClassVar[bool] = True

    def start(self, handle: Pointer, function: Pointer, argument: Value) -> Value:
        """Whether it started."""
        arguments = handle, null(handle.code), function, argument.convert(self.word)
        return handle.code.external("pthread_create", *arguments, returns=I32).equals(0)

    def join(self, handle: Pointer) -> None:
        handle.code.external("pthread_join", handle.cast(self.word).load(), null(handle.code), returns=I32)

    def lock(self, mutex: Pointer) -> None:
        mutex.code.external("pthread_mutex_lock", mutex, returns=I32)

    def unlock(self, mutex: Pointer) -> None:
        mutex.code.external("pthread_mutex_unlock", mutex, returns=I32)

    def wait(self, condition: Pointer, mutex: Pointer) -> None:
        mutex.code.external("pthread_cond_wait", condition, mutex, returns=I32)

    def wake_all(self, condition: Pointer) -> None:
        condition.code.external("pthread_cond_broadcast", condition, returns=I32)


class _Apple(Threading):
    mutex, condition = 0x32AAABA7, 0x3CB0B1BB  # of PTHREAD_MUTEX_INITIALIZER and PTHREAD_COND_INITIALIZER


class _Windows(Threading):
    forks = False

    def start(self, handle: Pointer, function: Pointer, argument: Value) -> Value:
        code = handle.code
        default_stack, no_flags = code.constant(0, I64), code.constant(0, I32)
        arguments = null(code), default_stack, function, argument, no_flags, null(code)
        handle.store(thread := code.external("CreateThread", *arguments, returns=I64))
        return thread.convert(BOOL)

    def join(self, handle: Pointer) -> None:
        handle.code.external("WaitForSingleObject", handle.load(), handle.code.constant(_FOREVER, I32), returns=I32)
        handle.code.external("CloseHandle", handle.load(), returns=I32)

    def lock(self, mutex: Pointer) -> None:
        mutex.code.external("AcquireSRWLockExclusive", mutex)

    def unlock(self, mutex: Pointer) -> None:
        mutex.code.external("ReleaseSRWLockExclusive", mutex)

    def wait(self, condition: Pointer, mutex: Pointer) -> None:
        timeout, exclusive = (mutex.code.constant(number, I32) for number in (_FOREVER, 0))
        mutex.code.external("SleepConditionVariableSRW", condition, mutex, timeout, exclusive, returns=I32)

    def wake_all(self, condition: Pointer) -> None:
        condition.code.external("WakeAllConditionVariable", condition)


def threading_of(target: Target) -> Threading:
    return {"apple": _Apple, "windows": _Windows}.get(system_of(target), Threading)(target.index_type)


def null(code: Code) -> Pointer:
    return Pointer(code, "null", I8)
