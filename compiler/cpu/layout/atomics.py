"""Atomic operations on 64-bit words, and waiting for one to change."""

from __future__ import annotations

from collections.abc import Callable

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import I64, Index, Pointer, Value


def acquire(word: Pointer) -> Value:
    return Value(word.code, word.code.define(f"load atomic i64, {word} acquire, align 8", pure=False), I64)


def release(word: Pointer, value: Index) -> None:
    word.code.line(f"store atomic {word.code.index(value)}, {word} release, align 8")


def update(word: Pointer, operation: str, operand: Index) -> Value:
    """One of LLVM's `atomicrmw` operations. Returns the old value."""
    text = f"atomicrmw {operation} {word}, {word.code.index(operand)} acq_rel"
    return Value(word.code, word.code.define(text, pure=False), I64)


def spin_while(code: Code, target: Target, condition: Callable[[], Value]) -> None:
    with code.repeat() as leave_unless:
        leave_unless(condition())
        target.pause(code)
