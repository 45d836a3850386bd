"""WebAssembly with 128-bit SIMD. An engine compiles it again, for a CPU that we do not know."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.rescale import PerChannel, Range, Rescale
from tosakit.compiler.cpu.codegen.target import Dot, Target
from tosakit.compiler.cpu.codegen.value import F32, I8, I16, I32, I64, Value, type_name
from tosakit.compiler.tosa.core.types import Array, DType

# A load holds its own offset only where adding that cannot wrap. So no tensor is placed below this address, and no
# pointer that an offset of up to half as much is added to lies near zero.
FIRST_ADDRESS = 8 << 20

# A call to one of these marks an instruction, which the emitter puts in its place. LLVM is not told of relaxed SIMD:
# it would also use it for minima and maxima, whose NaNs would then depend on the engine.
MULTIPLY_ADD, TRUNCATE = "tosakit.multiply_add", "tosakit.truncate"
# LLVM finds these widening products only if it has hoisted neither factor from a loop, and has no intrinsics for them.
LOW_PRODUCTS, HIGH_PRODUCTS = "tosakit.low_products", "tosakit.high_products"

_LANES = 4
_UNKNOWN_TO_LLVM = "nounwind willreturn memory(none) {\nunreachable\n}"  # since it does not look into what is weak


class _Code(Code):
    def intrinsic(self, name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
        if name.startswith("fmuladd.") and _fills_registers(operands[0]):
            return _by_registers(partial(_marked, MULTIPLY_ADD, F32), *operands)
        return super().intrinsic(name, operands, dtype, lanes)

    def truncated(self, x: Value, dtype: DType) -> Value:
        if dtype == I32 and _fills_registers(x):
            return _by_registers(partial(_marked, TRUNCATE, I32), x)
        return super().truncated(x, dtype)

    def at_least(self, x: Value, bound: Value) -> Value:
        if _fills_registers(x):
            return _by_registers(lambda a, b: a.call("wasm.pmax", b), x, bound)
        return super().at_least(x, bound)

    def at_most(self, x: Value, bound: Value) -> Value:
        if _fills_registers(x):
            return _by_registers(lambda a, b: a.call("wasm.pmin", b), x, bound)
        return super().at_most(x, bound)

    def moved(self, address: str, offset: int) -> str:
        if 0 < offset < FIRST_ADDRESS // 2:
            return self.define(f"getelementptr nuw i8, ptr {address}, i32 {offset}")
        return super().moved(address, offset)


def _marked(symbol: str, dtype: DType, *operands: Value) -> Value:
    code, lanes = operands[0].code, 4 * _LANES // dtype.itemsize
    function = f"{type_name(dtype, lanes)} @{symbol}"
    code.declarations.add(f"define weak {function}({', '.join(x.type for x in operands)}) {_UNKNOWN_TO_LLVM}")
    return code.value(f"call {function}({', '.join(map(str, operands))})", dtype, lanes)


def _high_product(a: Value, b: Value) -> Value:
    low, high = (_marked(symbol, I64, a, b).bitcast(I32) for symbol in (LOW_PRODUCTS, HIGH_PRODUCTS))
    return low.shuffle(range(1, 2 * _LANES, 2), high)


def _fills_registers(x: Value) -> bool:
    return x.dtype.itemsize == 4 and x.lanes >= _LANES and x.lanes.bit_count() == 1


def _by_registers(rule: Callable[..., Value], *operands: Value) -> Value:
    if (lanes := operands[0].lanes) == _LANES:
        return rule(*operands)
    halves = range(lanes // 2), range(lanes // 2, lanes)
    low, high = (_by_registers(rule, *(x.shuffle(half) for x in operands)) for half in halves)
    return low.shuffle(range(lanes), high)


class WebAssembly(Target):
    def new_code(self) -> Code:
        return _Code(self.index_type, prefetches=False)

    def high_product(self, a: Value, b: Value) -> Value:
        return _by_registers(_high_product, a, a.like(b)) if _fills_registers(a) else super().high_product(a, b)

    def rescale(self, rescale: Rescale, x: Value, x_range: Range, per_channel: PerChannel) -> Value:
        y = _scaled(rescale, x, x_range, per_channel, self.high_product) if x.lanes > 1 else None
        return super().rescale(rescale, x, x_range, per_channel) if y is None else _clamped(y, rescale)


def _scaled(
    rescale: Rescale, x: Value, x_range: Range, per_channel: PerChannel, high_product: Callable[[Value, Value], Value]
) -> Value | None:
    """Before the clamp, or None if 32 bits will not do.

    No instruction shifts each lane by its own amount. So all shift `down` by the most that any channel needs, and each
    channel's input is first shifted `up`, by a product. A dead channel's constant result is added to zero.
    """

    def int32(array: object) -> Value:
        return per_channel(np.asarray(array).astype(np.int32))

    least, most = rescale.range(x_range)
    dead, nudged = least == most, rescale.double_round & (rescale.shift > 31)
    down = max(int(np.where(dead, 0, rescale.shift + 2 * nudged).max()) - 32, 1)
    up = np.where(dead, 2, 32 + down - rescale.shift)
    is_a_shift = np.all((rescale.multiplier == 1 << 30) & (rescale.shift <= 30))
    if is_a_shift or np.all(dead) or down > 29 or up.max() > 30:
        return None
    addend = np.where(dead, least, rescale.zero_point) * (1 << down) + (1 << down - 1)
    nudge = np.where(nudged & ~dead, 1 << up >> 2, 0)  # away from zero, for TOSA's double rounding
    magnitude = np.where(dead, 0, np.maximum(np.abs(x_range[0]), np.abs(x_range[1])))
    bound = np.minimum(magnitude, _saturating_input(rescale))
    if np.ldexp(bound, up).max() >= 1 << 31 or np.abs(addend).max() + nudge.max() >= 1 << 30:
        return None
    if (magnitude << up).max() >= 1 << 31:
        x = x.at_least(int32(-bound)).at_most(int32(bound))
    y = high_product(x * int32(1 << up), int32(np.where(dead, 0, rescale.multiplier))) + int32(addend + nudge)
    if nudge.any() and rescale.low < rescale.zero_point and np.min(x_range[0]) < 0:  # or they are clamped away
        y -= (x >> 31) & int32(2 * nudge)
    return y >> down


def _saturating_input(rescale: Rescale) -> Array:
    """For each channel, a magnitude from which on the clamp decides the result."""
    steps = max(abs(end - rescale.zero_point) for end in (rescale.low, rescale.high)) + 2.0
    return np.asarray(np.ceil(np.ldexp(steps, rescale.shift) / np.maximum(rescale.multiplier, 1)))


def _clamped(y: Value, rescale: Rescale) -> Value:
    """Two saturating packs make bytes, which LLVM does not find."""
    if y.lanes not in (_LANES, 2 * _LANES) or rescale.low < -128 or rescale.high > 127:
        return y.at_least(rescale.low).at_most(rescale.high)
    shorts = _packed(y.shuffle(range(_LANES)), y.shuffle(range(y.lanes - _LANES, y.lanes)), I16)
    packed = _packed(shorts, shorts, I8).at_least(rescale.low).at_most(rescale.high)
    return packed.shuffle(range(y.lanes)).convert(I32)


def _packed(low: Value, high: Value, dtype: DType) -> Value:
    name = f"wasm.narrow.signed.v{2 * low.lanes}i{8 * dtype.itemsize}.v{low.lanes}i{8 * low.dtype.itemsize}"
    return low.code.intrinsic(name, [low, high], dtype, 2 * low.lanes)


def _dot(total: Value, inputs: Value, weights: Value) -> Value:
    return total + total.code.intrinsic("wasm.dot", [inputs, weights], I32, total.lanes)


RECORDS = (
    WebAssembly(
        name="wasm32",
        triple="wasm32-unknown-unknown",
        cpu="mvp",
        assumed_features=("simd128", "sign-ext", "nontrapping-fptoint", "bulk-memory"),
        llvm_options=("-disable-lsr",),  # which would take the offsets out of loads again
        is_position_independent=False,
        outputs=("js",),
        pointer_bytes=4,
        registers=15,  # x86-64 has the fewest, and V8 keeps one for itself
        most_derived_bytes=8 << 20,
        dots=(Dot(I16, 2, "i32x4.dot_i16x8_s", _dot, cost=1.25, latency=2, spare_registers=1),),
        last_cache_bytes=2 << 20,
        prefetches=False,
        has_threads=False,
    ),
)
