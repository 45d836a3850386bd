"""TOSA's RESCALE on vectors, bit for bit.

The definition needs 64 bits. Knowing the range of the input, we can nearly always shift it left
until all the rounding happens in the product's high half, which 32-bit lanes can hold.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler.cpu.codegen.value import I32, I64, Value
from tosakit.compiler.tosa.core.types import Array

# The least and the greatest value, for the whole tensor or for each channel.
Range = tuple[Any, Any]
PerChannel = Callable[[Array], Value]  # loads the current channels of an array
_Product = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Rescale:
    """`clamp(scale(x) + zero_point, low, high)` for an int32 `x`."""

    multiplier: Array
    shift: Array
    double_round: bool
    zero_point: int
    low: int
    high: int

    def exact(self, x: Any) -> Array:
        """Before the clamp."""
        bias = (1 << (self.shift - 1)) + self._nudged * np.where(x >= 0, 1 << 30, -(1 << 30))
        return np.asarray(((x * self.multiplier + bias) >> self.shift) + self.zero_point)

    def range(self, x: Range) -> Range:
        return np.clip(self.exact(x[0]), self.low, self.high), np.clip(self.exact(x[1]), self.low, self.high)

    @property
    def _nudged(self) -> Array:
        return np.asarray(self.double_round & (self.shift > 31))

    def emit(self, x: Value, x_range: Range, per_channel: PerChannel, high_product: _Product) -> Value:
        least, most = self.exact(x_range[0]), self.exact(x_range[1])
        y = self._emit_narrow(x, x_range, per_channel, high_product)
        if y is None:
            y = self._emit_wide(x, per_channel)
        # Narrow results always get both bounds, which LLVM turns into saturating packs.
        if self.high < 1 << 15 or least.min() < self.low or most.max() > self.high:
            y = y.at_least(self.low).at_most(self.high)
        return y.convert(I32)

    def _emit_narrow(self, x: Value, x_range: Range, per_channel: PerChannel, high_product: _Product) -> Value | None:
        def int32(array: Any) -> Value:
            return per_channel(np.asarray(array).astype(np.int32))

        magnitude = np.maximum(np.abs(x_range[0]), np.abs(x_range[1]))
        if np.all((self.multiplier == 1 << 30) & (self.shift <= 30)):
            fits = np.all(magnitude << (30 - self.shift) < 1 << 30)
            return (x << int32(30 - self.shift)) + self.zero_point if fits else None
        # Dead channels have tiny scales and huge biases. Their result is a constant, which we add to zero.
        least, most = self.range(x_range)
        dead = least == most
        up = np.where(dead, 0, np.maximum(2 * self._nudged, 33 - self.shift))
        down = np.where(dead, 2, self.shift + up - 32)
        if np.any(~dead & ((magnitude << up >= 1 << 31) | (down > 29))):
            return None
        addend = np.where(dead, 2 + ((least - self.zero_point) << 2), 1 << (down - 1))
        if np.abs(addend).max() >= 1 << 30:
            return None
        nudge = self._nudged & ~dead
        shifted = x << int32(up) if up.any() else x
        y = high_product(shifted, int32(np.where(dead, 0, self.multiplier)))
        if nudge.any() and self.low < self.zero_point and np.min(x_range[0]) < 0:
            sign = (x >> 31) | 1
            y += sign if np.all(nudge | dead) else sign & int32(-1 * nudge)
        else:  # a negative input is clamped away however it is rounded
            addend = addend + nudge
        if np.abs(addend + (self.zero_point << down)).max() < 1 << 30:
            return (y + int32(addend + (self.zero_point << down))) >> int32(down)
        return ((y + int32(addend)) >> int32(down)) + self.zero_point

    def _emit_wide(self, x: Value, per_channel: PerChannel) -> Value:
        wide = x.convert(I64)
        y = wide * per_channel(self.multiplier.astype(np.int32)).convert(I64) + per_channel(1 << (self.shift - 1))
        if self._nudged.any():
            y += (wide >> 63 & per_channel(self._nudged * -(1 << 31))) + per_channel(self._nudged * (1 << 30))
        return (y >> per_channel(self.shift)) + self.zero_point
