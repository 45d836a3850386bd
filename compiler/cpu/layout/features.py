"""The CPU features that our code may use, and asking for them as a program starts."""

from __future__ import annotations

from collections.abc import Collection

from llvmlite import binding as llvm

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.value import BOOL, I32, I64, Value
from tosakit.compiler.cpu.machine import Machine

_EAX, _EBX, _ECX = range(3)
# CPUID's leaf and subleaf, the register, and the bit.
_X86 = {
    **{name: (1, 0, _ECX, bit) for name, bit in {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20}.items()},
    **{name: (1, 0, _ECX, bit) for name, bit in {"fma": 12, "avx": 28, "f16c": 29}.items()},
    **{f"avx512{name}": (7, 0, _EBX, bit) for name, bit in {"f": 16, "dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()},
    "avx2": (7, 0, _EBX, 5),
    "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4),
}
_OS_SAVES_REGISTERS = 1, 0, _ECX, 27
_SAVED_REGISTERS = {"avx": 0x6, "avx512f": 0xE6}  # the bits of XCR0 without which the system has switched it off
# The entry of Linux's auxiliary vector, and the bit.
_AARCH64 = {"dotprod": (16, 20), "i8mm": (26, 13)}


def usable(machine: Machine) -> tuple[str, ...]:
    """Those that can be asked for."""
    return tuple(sorted(machine.features & (_X86 if machine.architecture == "x86_64" else _AARCH64).keys()))


def cpu_name(machine: Machine) -> str:
    """Whose timings LLVM is to assume."""
    return str(llvm.get_host_cpu_name()) if machine.cpu == "host" else machine.cpu


def are_present(code: Code, features: Collection[str]) -> Value:
    found = code.constant(True, BOOL)
    for feature in features:
        if feature in _AARCH64:
            entry, bit = _AARCH64[feature]
            found &= _bit(code.external("getauxval", code.index(entry), returns=I64), bit)
        else:
            found &= _cpuid_bit(code, *_X86[feature])
    if wanted := max(_SAVED_REGISTERS.get(feature, 0) for feature in [*features, ""]):
        saved = code.variable(code.constant(0, I32))
        with code.when(_cpuid_bit(code, *_OS_SAVES_REGISTERS)):
            pair = code.define('call {i32, i32} asm sideeffect "xgetbv", "={ax},={dx},{cx}"(i32 0)', pure=False)
            saved.store(code.value(f"extractvalue {{i32, i32}} {pair}, 0", I32))
        found &= (saved.load() & wanted).equals(wanted)
    return found


def _bit(word: Value, bit: int) -> Value:
    return (word >> bit & 1).convert(BOOL)


def _cpuid_bit(code: Code, leaf: int, subleaf: int, register: int, bit: int) -> Value:
    """A leaf beyond the CPU's last gives another's answer."""
    return (_cpuid(code, 0, 0, _EAX) >= leaf) & _bit(_cpuid(code, leaf, subleaf, register), bit)


def _cpuid(code: Code, leaf: int, subleaf: int, register: int) -> Value:
    kind = "{i32, i32, i32, i32}"
    answer = code.define(
        f'call {kind} asm "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},{{ax}},{{cx}}"(i32 {leaf}, i32 {subleaf})'
    )
    return code.value(f"extractvalue {kind} {answer}, {register}", I32)
