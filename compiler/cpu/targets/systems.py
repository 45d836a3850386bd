"""The same CPUs under other systems than Linux. Each gets a C library, in its system's own object format."""

from __future__ import annotations

from dataclasses import replace

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.cpu.targets import aarch64, armv7, x86

_ON_LINUX = {target.name: target for each in (x86, aarch64, armv7) for target in each.RECORDS}
# The rest of the triple, which names the oldest version, and the CPUs.
_SYSTEMS = {
    "android": ("unknown-linux-android21", ("aarch64", "aarch64+dotprod", "aarch64+i8mm", "armv7", "x86-64-v2")),
    "macos": ("apple-macosx11.0", ("aarch64+dotprod", "x86-64-v3")),
    "ios": ("apple-ios15.0", ("aarch64", "aarch64+dotprod")),
    "ios-simulator": ("apple-ios15.0-simulator", ("aarch64",)),
    "windows": ("pc-windows-msvc", ("x86-64-v2", "x86-64-v3", "x86-64-v4+vnni", "aarch64")),
}
_DOT_PRODUCT = b"hw.optional.arm.FEAT_DotProd\0"


class _AppleSilicon(aarch64.AArch64):
    def has_features(self, code: Code) -> Value:
        """Every Mac has the dot product, though macOS 11 cannot say so."""
        if not self.checked_features or "macos" in self.triple:
            return code.constant(True, BOOL)
        name, answer = code.stack(I8, len(_DOT_PRODUCT)), code.variable(code.constant(0, I32))
        name.store(code.vector([code.constant(byte, I8) for byte in _DOT_PRODUCT]))
        size, nothing = code.variable(code.constant(I32.itemsize, I64)), Pointer(code, "null", I8)
        code.external("sysctlbyname", name, answer, size, nothing, code.constant(0, I64), returns=I32)
        return answer.load().convert(BOOL)


def _record(system: str, rest: str, cpu: Target) -> Target:
    rest = rest.replace("android", "androideabi") if cpu.architecture == "armv7" else rest
    target = replace(cpu, name=f"{system}-{cpu.name}", triple=f"{cpu.architecture}-{rest}", outputs=("c",))
    return _AppleSilicon(**vars(target)) if target.triple.startswith("aarch64-apple") else target


def system_of(target: Target) -> str:
    """Empty for a target that has none."""
    return next((name for name in ("android", "apple", "windows", "linux") if f"-{name}" in target.triple), "")


RECORDS = tuple(_record(system, rest, _ON_LINUX[cpu]) for system, (rest, cpus) in _SYSTEMS.items() for cpu in cpus)
