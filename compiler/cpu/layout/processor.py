"""What the code around the kernels asks of the CPU: atomics, waiting, the floating-point mode and a clock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import I32, I64, Index, Pointer, Value
from tosakit.compiler.cpu.machine import Machine

_FLUSH_DENORMALS = {"x86_64": 0x8040, "aarch64": 1 << 24}
_INSTRUCTION_BARRIER = 15  # which takes a while, where AArch64's `yield` takes no time on most cores


def acquire(word: Pointer) -> Value:
    return Value(word.code, word.code.define(f"load atomic i64, {word} acquire, align 8", pure=False), I64)


def release(word: Pointer, value: Index) -> None:
    word.code.line(f"store atomic {word.code.index(value)}, {word} release, align 8")


def update(word: Pointer, operation: str, operand: Index) -> Value:
    """One of LLVM's `atomicrmw` operations. Returns the old value."""
    text = f"atomicrmw {operation} {word}, {word.code.index(operand)} acq_rel"
    return Value(word.code, word.code.define(text, pure=False), I64)


def spin_while(code: Code, machine: Machine, condition: Callable[[], Value]) -> None:
    with code.repeat() as leave_unless:
        leave_unless(condition())
        if machine.architecture == "x86_64":
            code.external("llvm.x86.sse2.pause")
        elif machine.architecture == "aarch64":
            code.external("llvm.aarch64.isb", code.constant(_INSTRUCTION_BARRIER, I32))


def float_mode(code: Code, machine: Machine) -> Value:
    if machine.architecture == "x86_64":
        word = code.stack(I32)
        code.external("llvm.x86.sse.stmxcsr", word)
        return word.load().convert(I64)
    return code.external("llvm.aarch64.get.fpcr", returns=I64) if machine.architecture == "aarch64" else code.index(0)


def set_float_mode(mode: Value, machine: Machine) -> None:
    if machine.architecture == "x86_64":
        mode.code.external("llvm.x86.sse.ldmxcsr", mode.code.variable(mode.convert(I32)))
    elif machine.architecture == "aarch64":
        mode.code.external("llvm.aarch64.set.fpcr", mode)


@contextmanager
def denormals_flushed(code: Code, machine: Machine) -> Iterator[Value]:
    """As IREE runs a kernel, so that every way to call one gives the same bits. Yields the mode."""
    outer = float_mode(code, machine)
    mode = outer | _FLUSH_DENORMALS.get(machine.architecture, 0)
    set_float_mode(mode, machine)
    yield mode
    set_float_mode(outer, machine)


def clock(code: Code, machine: Machine) -> Value:
    """Ticks at a steady rate."""
    counter = "llvm.readsteadycounter" if machine.architecture == "aarch64" else "llvm.readcyclecounter"
    return code.external(counter, returns=I64)
