"""32-bit Arm with NEON, from the Cortex-A8 on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.target import Dot, Target
from tosakit.compiler.cpu.codegen.value import BOOL, I16, I32, I64, Value
from tosakit.compiler.tosa.core.types import DType

_HARDWARE_CAPABILITIES, _NEON_BIT = 16, 12  # the entry of Linux's auxiliary vector
_STEPS = {"floor": -1, "ceil": 1, "roundeven": 0}


class _Code(Code):
    def intrinsic(self, name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
        if (step := _STEPS.get(name.partition(".")[0])) is not None:
            return _rounded(operands[0], step)
        return super().intrinsic(name, operands, dtype, lanes)


def _rounded(x: Value, step: int) -> Value:
    """No instruction rounds a float, and LLVM would call the C library for each lane. `step` is the direction."""
    size, whole_from = x.call("fabs"), 2.0 ** np.finfo(x.dtype).nmant
    y = (size < whole_from).select(size + whole_from - whole_from, size).call("copysign", x)
    return (y > x if step < 0 else y < x).select(y + step, y).call("copysign", x) if step else y


class Armv7(Target):
    flush_denormals = 1 << 24  # for scalars; NEON always does

    @property
    def checked_features(self) -> tuple[str, ...]:
        return ("neon",)

    def new_code(self) -> Code:
        return _Code(self.index_type)

    def high_product(self, a: Value, b: Value) -> Value:
        """VQDMULH gives one more bit. It saturates only if both factors are -2³¹, and `b` is not negative."""
        if a.lanes in (2, 4):
            return a.call("arm.neon.vqdmulh", b) >> 1
        if a.lanes != 8:
            return super().high_product(a, b)
        low, high = (self.high_product(a.shuffle(half), a.like(b).shuffle(half)) for half in (range(4), range(4, 8)))
        return low.shuffle(range(8), high)

    def pause(self, code: Code) -> None:
        code.external("llvm.arm.hint", code.constant(1, I32))  # YIELD

    def float_mode(self, code: Code) -> Value:
        return code.external("llvm.arm.get.fpscr", returns=I32).convert(I64)

    def set_float_mode(self, mode: Value) -> None:
        mode.code.external("llvm.arm.set.fpscr", mode.convert(I32))

    def has_features(self, code: Code) -> Value:
        capabilities = code.external("getauxval", code.constant(_HARDWARE_CAPABILITIES, I32), returns=I32)
        return (capabilities >> _NEON_BIT & 1).convert(BOOL)


RECORDS = (
    Armv7(
        name="armv7",
        triple="armv7-unknown-linux-gnueabihf",
        cpu="generic",
        features=frozenset({"neon"}),
        assumed_features=("-neon", "-d32"),  # which the triple implies, even for the code that asks for them
        outputs=("c",),
        pointer_bytes=4,
        dots=(Dot(I16, name="vmlal"),),
        multiplies_by_lane=True,
        l2_bytes=256 << 10,
        last_cache_bytes=256 << 10,
    ),
)
