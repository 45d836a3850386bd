"""64-bit Arm with NEON."""

from __future__ import annotations

from collections.abc import Callable

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import TABLE_ROW, Dot, Target
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I32, I64, Pointer, Value
from tosakit.compiler.tosa.core.types import Array

_HARDWARE_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13)}  # the entry of Linux's auxiliary vector, and the bit
_INSTRUCTION_BARRIER = 15  # which takes a while, where `yield` takes no time on most cores


class AArch64(Target):
    flush_denormals = 1 << 24

    @property
    def baseline_cpu(self) -> str:
        return "generic"

    @property
    def checked_features(self) -> tuple[str, ...]:
        return tuple(sorted(self.features & _HARDWARE_CAPABILITIES.keys()))

    def look_up(self, x: Value, table: Array, constant: Callable[[Array], Pointer]) -> Value:
        """TBX reads 64 entries, and leaves alone the lanes whose position is beyond them."""
        entries, result = constant(table), x
        for start in range(0, 256, 64):
            rows = [(entries + start + offset).load(TABLE_ROW) for offset in range(0, 64, TABLE_ROW)]
            result = x.code.intrinsic("aarch64.neon.tbx4.v16i8", [result, *rows, x - (start - 128)], I8, TABLE_ROW)
        return result

    def pause(self, code: Code) -> None:
        code.external("llvm.aarch64.isb", code.constant(_INSTRUCTION_BARRIER, I32))

    def clock(self, code: Code) -> Value:
        return code.external("llvm.readsteadycounter", returns=I64)

    def float_mode(self, code: Code) -> Value:
        return code.external("llvm.aarch64.get.fpcr", returns=I64)

    def set_float_mode(self, mode: Value) -> None:
        mode.code.external("llvm.aarch64.set.fpcr", mode)

    def has_features(self, code: Code) -> Value:
        found = code.constant(True, BOOL)
        for entry, bit in (_HARDWARE_CAPABILITIES[feature] for feature in self.checked_features):
            found &= (code.external("getauxval", code.constant(entry, I64), returns=I64) >> bit & 1).convert(BOOL)
        return found


def _sdot(total: Value, inputs: Value, weights: Value) -> Value:
    """Only the second factor may be a single lane."""
    return total.code.intrinsic("aarch64.neon.sdot", [total, weights, inputs], I32, total.lanes)


def _smmla(total: Value, inputs: Value, weights: Value) -> Value:
    return total.code.intrinsic("aarch64.neon.smmla", [total, inputs, weights], I32, total.lanes)


def record(name: str, cpu: str, features: frozenset[str], l2_bytes: int = Target.l2_bytes) -> AArch64:
    return AArch64(
        name=name,
        triple="aarch64-unknown-linux-gnu",
        cpu=cpu,
        features=features,
        assumed_features=("reserve-x18",),  # Android and macOS have their own use for it
        registers=32,
        dots=(Dot(I8, 4, "sdot", _sdot, cost=4 / 1.5),) if "dotprod" in features else (),
        matrix_dot=_smmla if features >= {"dotprod", "i8mm"} else None,
        multiplies_by_lane=True,
        converts_halves=True,
        l2_bytes=l2_bytes,
        last_cache_bytes=l2_bytes,  # many boards have no third level
    )


RECORDS = (
    record("aarch64", "generic", frozenset()),
    record("aarch64+dotprod", "generic", frozenset({"dotprod"})),
    record("aarch64+i8mm", "generic", frozenset({"dotprod", "i8mm"})),
)
