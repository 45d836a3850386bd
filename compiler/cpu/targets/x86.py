"""x86-64, from SSE4.2 to AVX-512 and AMX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import TABLE_ROW, Dot, Target
from tosakit.compiler.cpu.codegen.value import BOOL, I8, I16, I32, I64, Pointer, Value
from tosakit.compiler.cpu.targets import amx
from tosakit.compiler.tosa.core.types import Array

_EAX, _EBX, _ECX, _EDX = range(4)
# CPUID's leaf and subleaf, the register, and the bit.
_CPUID = {
    **{name: (1, 0, _ECX, bit) for name, bit in {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20}.items()},
    **{name: (1, 0, _ECX, bit) for name, bit in {"fma": 12, "avx": 28, "f16c": 29}.items()},
    **{f"avx512{name}": (7, 0, _EBX, bit) for name, bit in {"f": 16, "dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()},
    "avx2": (7, 0, _EBX, 5),
    "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4),
    "amx-tile": (7, 0, _EDX, 24),
    "amx-int8": (7, 0, _EDX, 25),
}
_OS_SAVES_REGISTERS = 1, 0, _ECX, 27
# The bits of XCR0 without which the system has switched it off.
_SAVED_REGISTERS = {"avx": 0x6, "avx512f": 0xE6, "amx-tile": 0x600E6}


class X86(Target):
    flush_denormals = 0x8040

    @property
    def baseline_cpu(self) -> str:
        return "x86-64"

    @property
    def checked_features(self) -> tuple[str, ...]:
        return tuple(sorted(self.features & _CPUID.keys()))

    @property
    def iree_flags(self) -> list[str]:
        return super(X86, replace(self, features=self.features - amx.FEATURES)).iree_flags

    def high_product(self, a: Value, b: Value) -> Value:
        """PMULDQ takes the even lanes. LLVM 22 finds that by itself only if it has hoisted neither factor."""
        b, lanes = b.broadcast(a.lanes), a.lanes
        if lanes not in (4, 8, 16, 32):
            return super().high_product(a, b)

        def of_even_lanes(a: Value, b: Value) -> Value:
            return ((a.bitcast(I64) << 32 >> 32) * (b.bitcast(I64) << 32 >> 32)).bitcast(I32)

        odd = [lane | 1 for lane in range(lanes)]
        halves = [lane + 1 if lane % 2 == 0 else lanes + lane for lane in range(lanes)]
        return of_even_lanes(a, b).shuffle(halves, of_even_lanes(a.shuffle(odd), b.shuffle(odd)))

    def look_up(self, x: Value, table: Array, constant: Callable[[Array], Pointer]) -> Value | None:
        """PSHUFB reads one row, and gives zero for a negative position. So the rows up to the wanted one all answer.

        Each is stored as its difference from the one before, and the two halves of the table are read side by side.
        """
        if "ssse3" not in self.features:
            return None
        rows = table.reshape(2, 8, TABLE_ROW).transpose(1, 0, 2)
        differences = constant(np.concatenate([rows[:1], rows[1:] ^ rows[:-1]]))
        position = (x & 127).shuffle([*range(TABLE_ROW)] * 2)
        total = position.like(0)
        for number in range(8):
            pair = (differences + number * 2 * TABLE_ROW).load(2 * TABLE_ROW)
            total ^= self._shuffle_bytes(pair, position - number * TABLE_ROW)
        return (x < 0).select(*_halves(total))

    def _shuffle_bytes(self, rows: Value, position: Value) -> Value:
        if "avx2" in self.features:
            return rows.code.intrinsic("x86.avx2.pshuf.b", [rows, position], I8, 2 * TABLE_ROW)
        pairs = zip(_halves(rows), _halves(position), strict=True)
        low, high = (rows.code.intrinsic("x86.ssse3.pshuf.b.128", pair, I8, TABLE_ROW) for pair in pairs)
        return low.shuffle(range(2 * TABLE_ROW), high)

    def pause(self, code: Code) -> None:
        code.external("llvm.x86.sse2.pause")

    def clock(self, code: Code) -> Value:
        return code.external("llvm.readcyclecounter", returns=I64)

    def float_mode(self, code: Code) -> Value:
        word = code.stack(I32)
        code.external("llvm.x86.sse.stmxcsr", word)
        return word.load().convert(I64)

    def set_float_mode(self, mode: Value) -> None:
        mode.code.external("llvm.x86.sse.ldmxcsr", mode.code.variable(mode.convert(I32)))

    def has_features(self, code: Code) -> Value:
        found = code.constant(True, BOOL)
        for feature in self.checked_features:
            found &= _cpuid_bit(code, *_CPUID[feature])
        if wanted := max(_SAVED_REGISTERS.get(feature, 0) for feature in [*self.checked_features, ""]):
            saved = code.variable(code.constant(0, I32))
            with code.when(_cpuid_bit(code, *_OS_SAVES_REGISTERS)):
                pair = code.define('call {i32, i32} asm sideeffect "xgetbv", "={ax},={dx},{cx}"(i32 0)', pure=False)
                saved.store(code.value(f"extractvalue {{i32, i32}} {pair}, 0", I32))
            found &= (saved.load() & wanted).equals(wanted)
        return found & amx.ask_permission(code) if self.matrix_unit else found


def _halves(x: Value) -> tuple[Value, Value]:
    return x.shuffle(range(TABLE_ROW)), x.shuffle(range(TABLE_ROW, 2 * TABLE_ROW))


def _cpuid_bit(code: Code, leaf: int, subleaf: int, register: int, bit: int) -> Value:
    """A leaf beyond the CPU's last gives another's answer."""
    return (_cpuid(code, 0, 0, _EAX) >= leaf) & (_cpuid(code, leaf, subleaf, register) >> bit & 1).convert(BOOL)


def _cpuid(code: Code, leaf: int, subleaf: int, register: int) -> Value:
    kind = "{i32, i32, i32, i32}"
    answer = code.define(
        f'call {kind} asm "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},{{ax}},{{cx}}"(i32 {leaf}, i32 {subleaf})'
    )
    return code.value(f"extractvalue {kind} {answer}, {register}", I32)


def _pmaddwd(total: Value, inputs: Value, weights: Value) -> Value:
    name = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[total.lanes]
    return total + total.code.intrinsic(name, [inputs, weights], I32, total.lanes)


def _pair_sums(inputs: Value, weights: Value) -> Value:
    name = {16: "x86.ssse3.pmadd.ub.sw.128", 32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}[inputs.lanes]
    return inputs.code.intrinsic(name, [inputs, weights], I16, inputs.lanes // 2)


def _pmaddubsw(total: Value, inputs: Value, weights: Value) -> Value:
    """The empty assembly keeps the sums in their order. LLVM's own takes more registers than there are."""
    code, total = total.code, (total.bitcast(I16) + _pair_sums(inputs, weights)).bitcast(I32)
    return Value(code, code.define(f'call {total.type} asm "", "=v,0"({total})', pure=False), I32, total.lanes)


def _widened_pmaddubsw(total: Value, inputs: Value, weights: Value) -> Value:
    pairs = _pair_sums(inputs, weights)
    return _pmaddwd(total, pairs, pairs.like(1))


def _vpdpbusd(total: Value, inputs: Value, weights: Value) -> Value:
    return total.code.intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", [total, inputs, weights], I32, total.lanes)


_SHORT = Dot(I8, 4, "pmaddubsw", _pmaddubsw, cost=1.25, latency=2, input_bias=128, spare_registers=1)
_SEVEN_BITS = Dot(I8, 4, "pmaddubsw", _widened_pmaddubsw, cost=2, latency=2, input_bias=128, spare_registers=2)
_PAIRS = Dot(I16, 2, "pmaddwd", _pmaddwd, cost=1.25, latency=2, spare_registers=1)
_VNNI = Dot(I8, 4, "vpdpbusd", _vpdpbusd, cost=4 / 1.5, input_bias=128)


def record(name: str, cpu: str, features: frozenset[str], l2_bytes: int = Target.l2_bytes) -> X86:
    lanes = 16 if "avx512bw" in features else 8 if "avx2" in features else 4
    has_vnni = ("avx512vnni" if lanes == 16 else "avxvnni") in features and lanes > 4
    has_amx = has_vnni and lanes == 16 and features >= amx.FEATURES
    needs_pairs = "ssse3" in features and not has_vnni
    return X86(
        name=name,
        triple="x86_64-unknown-linux-gnu",
        cpu=cpu,
        features=features if has_amx else features - amx.FEATURES,
        lanes=lanes,
        registers=32 if lanes == 16 else 16,
        dots=(_VNNI, _PAIRS) if has_vnni else (_PAIRS,),
        short_dot=_SHORT if needs_pairs else None,
        seven_bit_dot=_SEVEN_BITS if needs_pairs else None,
        matrix_unit=amx.Amx() if has_amx else None,
        has_fma="fma" in features,
        converts_halves="f16c" in features,
        l2_bytes=l2_bytes,
        last_cache_bytes=4 * l2_bytes,
    )


_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c"}
_V4 = _V3 | {"avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw"}

RECORDS = (
    record("x86-64-v2", "x86-64-v2", _V2, 256 << 10),
    record("x86-64-v3", "x86-64-v3", _V3),
    record("x86-64-v3+vnni", "x86-64-v3", _V3 | {"avxvnni"}),
    record("x86-64-v4", "x86-64-v4", _V4, 1 << 20),
    record("x86-64-v4+vnni", "x86-64-v4", _V4 | {"avx512vnni"}, 1 << 20),
    record("x86-64-v4+amx", "x86-64-v4", _V4 | {"avx512vnni"} | amx.FEATURES, 1 << 20),
)
