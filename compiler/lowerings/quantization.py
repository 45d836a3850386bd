"""Quantizing and dequantizing, spelled as the pass `lower-quantized` expects. Weights stay compact."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import real
from tosakit.compiler.tosa.patterns import compact


@dataclass(frozen=True)
class Grid:
    """The reals `(q - zero_point) * scale` for `low <= q <= high`. Both tensors have a value for each block."""

    scale: Tensor
    zero_point: Tensor
    low: int
    high: int
    rounds_last: bool = False  # after the zero point is added, which decides a tie
    divides: bool = False  # by the scale, where that is not a constant

    @property
    def shift(self) -> int:
        """What takes an unsigned grid of 8 bits into int8."""
        return 128 if self.low >= 0 and self.high < 256 else 0

    def _blocks(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All three, in shapes that broadcast."""
        counts = np.broadcast_shapes(self.scale.shape, self.zero_point.shape)
        split, spread = compact.in_blocks(x.shape, counts)
        scale, zero_point = (y.reshape(spread if y.size > 1 else ()) for y in (self.scale, self.zero_point))
        return x.reshape(split), scale, zero_point - self.shift

    def quantize(self, x: Tensor) -> Tensor:
        """Shifted."""
        blocks, scale, zero_point = self._blocks(tosa.cast(x, np.float32))
        # torch multiplies by the rounded inverse. The clamp keeps the back end from making that a division, which
        # would tip the tie that a symmetric grid puts at each row's peak.
        scaled = blocks / scale if self.divides else blocks * tosa.clamp(tosa.reciprocal(scale), 0)
        is_narrow = self.high - self.low < 256 and -128 <= self.low - self.shift <= self.high - self.shift < 128
        if self.rounds_last:
            steps = real.round_half_even(scaled + tosa.cast(zero_point + self.shift, np.float32)) - self.shift
        elif is_narrow:  # this cast saturates far below the point where the sum would wrap
            steps = tosa.cast(tosa.cast(scaled, np.int16), np.int32) + zero_point
        else:
            steps = real.round_half_even(scaled) + tosa.cast(zero_point, np.float32)
        clamped = tosa.clamp(steps, self.low - self.shift, self.high - self.shift)
        return tosa.cast(clamped, np.int8 if is_narrow else np.int32).reshape(x.shape)

    def dequantize(self, q: Tensor) -> Tensor:
        known = self.scale.constant is not None and self.zero_point.constant is not None
        if q.dtype == np.int8 and q.constant is not None and known:
            return self._weights(q.constant).tensor()
        blocks, scale, zero_point = self._blocks(q)
        is_centred = zero_point.constant is not None and not zero_point.constant.any()
        steps = blocks if is_centred else tosa.cast(blocks, np.int32) - zero_point
        return (tosa.cast(steps, np.float32) * scale).reshape(q.shape)

    def _weights(self, values: Any) -> compact.Weights:
        lowest = self.low - self.shift
        is_int4 = self.high - self.low < 16 and lowest <= values.min() and values.max() < lowest + 16
        offset = lowest + 8 if is_int4 and not -8 <= values.min() <= values.max() < 8 else 0
        zero_point = self.zero_point.numpy() - self.shift - offset
        zero_point = zero_point.astype(np.int8) if np.abs(zero_point).max() < 128 else zero_point
        values = values - np.int8(offset) if offset else values
        return compact.Weights(
            values, self.scale.numpy(), zero_point if zero_point.any() else None, 4 if is_int4 else 8
        )
