"""64-bit RISC-V under Linux: RV64GC, alone or with version 1.0 of the vector extension."""

from __future__ import annotations

from dataclasses import replace

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import BOOL, I32, I64, Value
from tosakit.compiler.tosa.core.types import DType, element_name

_HARDWARE_CAPABILITIES = 16  # the entry of Linux's auxiliary vector, with a bit for each letter


class _Code(Code):
    def truncated(self, x: Value, dtype: DType) -> Value:
        """By rounding and stepping back, since QEMU before 8.0 crashes on the vector instruction that truncates."""
        if x.lanes == 1:
            return super().truncated(x, dtype)
        wide = dtype if dtype.itemsize > 2 else I32
        types = (f"v{x.lanes}{element_name(each)}" for each in (wide, x.dtype))
        y = self.intrinsic(".".join(["lrint", *types]), [x], wide, x.lanes)
        overshot = y.convert(x.dtype).call("fabs") > x.call("fabs")
        return overshot.select(y - (y >> 8 * wide.itemsize - 1 | 1), y).convert(dtype)


class RiscV(Target):
    def new_code(self) -> Code:
        return _Code(prefetches=self.prefetches)

    @property
    def checked_features(self) -> tuple[str, ...]:
        return tuple(sorted(self.features))

    def has_features(self, code: Code) -> Value:
        if not (wanted := sum(1 << ord(letter) - ord("a") for letter in self.checked_features)):
            return code.constant(True, BOOL)
        capabilities = code.external("getauxval", code.constant(_HARDWARE_CAPABILITIES, I64), returns=I64)
        return (capabilities & wanted).equals(wanted)


_SCALAR = RiscV(
    name="riscv64",
    triple="riscv64-unknown-linux-gnu",
    cpu="generic-rv64",
    assumed_features=("m", "a", "f", "d", "c"),
    abi="lp64d",
    outputs=("c",),
    lanes=1,
    registers=22,  # integer sums share theirs with addresses
    l2_bytes=256 << 10,
    prefetches=False,
)

# The extension promises registers of 128 bits, and the code is right on wider ones.
RECORDS = (_SCALAR, replace(_SCALAR, name="riscv64+v", features=frozenset("v"), lanes=4, registers=31))
