"""Arm's microcontrollers: plain Thumb, the DSP extension's pairs of 16 bits, and Helium's vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.rescale import PerChannel, Range, Rescale
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import I8, I32, Value
from tosakit.compiler.tosa.core.types import Array, DType
from tosakit.runtime.base.errors import UsageError

FLOAT_ABIS = ("hard", "softfp", "soft")  # as GCC's -mfloat-abi has them

_HELIUM_LANES = 4


class _Code(Code):
    def value(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        """LLVM 22 can crash where it joins a vector's conversion to a product by a power of two."""
        value = super().value(text, dtype, lanes)
        return value.call("arithmetic.fence") if lanes > 1 and text.startswith(("sitofp", "uitofp")) else value

    def intrinsic(self, name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
        """Most of these cores cannot round a float, and newlib has no `roundeven` for LLVM to call."""
        if (kind := name.partition(".")[0]) not in ("roundeven", "floor", "ceil"):
            return super().intrinsic(name, operands, dtype, lanes)
        [x], whole = operands, 2.0 ** np.finfo(dtype).nmant  # from here on, a float has no fraction
        size = x.call("fabs")
        y = (size < whole).select(size + whole - whole, size).call("copysign", x)
        if kind == "floor":
            return (y > x).select(y - 1, y)
        return (y < x).select(y + 1, y).call("copysign", x) if kind == "ceil" else y


@dataclass(frozen=True, kw_only=True)
class CortexM(Target):
    extension: Literal["", "dsp", "helium"]
    float_abi: str

    is_microcontroller = True

    def with_float_abi(self, float_abi: str) -> CortexM:
        return _record(self.name, float_abi)

    def new_code(self) -> Code:
        return _Code(self.index_type, converts_halves=self.converts_halves, prefetches=self.prefetches)

    def rescale(self, rescale: Rescale, x: Value, x_range: Range, per_channel: PerChannel) -> Value:
        def from_bytes(array: Array) -> Value:
            """Shifts fit a byte of flash, and a load widens for nothing."""
            narrow = array.astype(I8)
            return per_channel(narrow).convert(array.dtype) if np.array_equal(narrow, array) else per_channel(array)

        y = _rounded_by_helium(rescale, x, x_range, from_bytes) if self.extension == "helium" and x.lanes > 1 else None
        return super().rescale(rescale, x, x_range, from_bytes) if y is None else y

    def high_product(self, a: Value, b: Value) -> Value:
        if self.extension != "helium" or a.lanes == 1:
            return super().high_product(a, b)
        return _on_vectors("vmulh.v4i32", a, b, 0)


def _on_vectors(intrinsic: str, a: Value, b: Value, *flags: int) -> Value:
    """One of Helium's instructions, for any count of int32 lanes."""
    code, b, result = a.code, b.broadcast(a.lanes), a
    for start in range(0, a.lanes, _HELIUM_LANES):
        lanes = [min(start + i, a.lanes - 1) for i in range(_HELIUM_LANES)]
        operands = [a.shuffle(lanes), b.shuffle(lanes), *(code.constant(flag, I32) for flag in flags)]
        part = code.intrinsic(f"arm.mve.{intrinsic}", operands, I32, _HELIUM_LANES)
        spread = part.shuffle([i % _HELIUM_LANES for i in range(a.lanes)])
        result = result.shuffle([i + a.lanes * (start <= i < start + _HELIUM_LANES) for i in range(a.lanes)], spread)
    return result


def _rounded_by_helium(
    rescale: Rescale, x: Value, x_range: Range, per_channel: Callable[[Array], Value]
) -> Value | None:
    """Its rounding product and rounding shift are TOSA's two roundings. None where they do not fit."""

    def int32(array: Array) -> Value:
        return per_channel(np.asarray(array, I32))

    def rounding_shift(y: Value, bits: Array) -> Value:
        return _on_vectors("vshl.vector.v4i32.v4i32", y, int32(-bits), 0, 1, 0)

    shift, multiplier = rescale.shift, rescale.multiplier
    up, down = np.maximum(31 - shift, 0), np.maximum(shift - 31, 0)
    magnitude = np.maximum(np.abs(x_range[0]), np.abs(x_range[1]))
    is_a_shift = np.all((multiplier == 1 << 30) & (shift <= 30))
    least, most = (rescale.exact(bound) for bound in x_range)
    overflows = np.any((up > 0) & (magnitude << up >= 1 << 31)) or least.min() < -(1 << 31) or most.max() >= 1 << 31
    if is_a_shift or overflows or multiplier.min() < 0:
        return None
    if rescale.double_round or not down.any():
        y = _on_vectors("vqrdmulh.v4i32", x << int32(up) if up.any() else x, int32(multiplier))
        # The second rounding takes a tie away from zero. That does not show where negative results are clamped away.
        if down.any() and rescale.low < rescale.zero_point and np.min(x_range[0]) < 0:
            y += x >> 31 if down.all() else x >> 31 & int32(-1 * (down > 0))
        y = rounding_shift(y, down) if down.any() else y
    elif shift.min() > 32:
        y = rounding_shift(_on_vectors("vmulh.v4i32", x, int32(multiplier), 0), shift - 32)
    else:
        return None
    y = y + rescale.zero_point if rescale.zero_point else y
    y = y.at_least(rescale.low) if least.min() < rescale.low else y
    return y.at_most(rescale.high) if most.max() > rescale.high else y


# The architecture, the extension, and the FPU. Double precision is optional on every core, so it is never used.
_CORES: dict[str, tuple[str, Literal["", "dsp", "helium"], bool]] = {
    "cortex-m0plus": ("thumbv6m", "", False),
    "cortex-m3": ("thumbv7m", "", False),
    "cortex-m4": ("thumbv7em", "dsp", True),
    "cortex-m7": ("thumbv7em", "dsp", True),
    "cortex-m33": ("thumbv8m.main", "dsp", True),
    "cortex-m55": ("thumbv8.1m.main", "helium", True),
    "cortex-m85": ("thumbv8.1m.main", "helium", True),
}


def _record(core: str, float_abi: str | None = None) -> CortexM:
    architecture, extension, has_fpu = _CORES[core]
    float_abi = float_abi or ("hard" if has_fpu else "soft")
    if float_abi != "soft" and not has_fpu:
        raise UsageError(f"{core} has no FPU, so its float ABI is soft")
    uses_fpu = float_abi != "soft"
    extension = "dsp" if extension == "helium" and not uses_fpu else extension  # its registers are the FPU's
    features = ["-fp64", "-pacbti"] if uses_fpu else ["-fpregs", "-pacbti"]
    return CortexM(
        name=core,
        triple=f"{architecture}-unknown-none-eabi{'hf' * (float_abi == 'hard')}",
        cpu=core,
        assumed_features=(*features, *["strict-align"] * (architecture == "thumbv6m")),
        is_position_independent=False,
        outputs=("c",),
        pointer_bytes=4,
        lanes=_HELIUM_LANES if extension == "helium" else 1,
        registers=16 if uses_fpu and extension != "helium" else 8,
        has_fma=uses_fpu,
        converts_halves=uses_fpu,
        alignment=16,
        l2_bytes=16 << 10,
        last_cache_bytes=16 << 10,
        prefetches=False,
        has_threads=False,
        extension=extension,
        float_abi=float_abi,
    )


RECORDS = tuple(map(_record, _CORES))
