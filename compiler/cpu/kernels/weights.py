"""The constant side of a convolution, a dense layer or an embedding, in the type that the model has."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tosakit.compiler.cpu.codegen import halves
from tosakit.compiler.cpu.codegen.rescale import Range
from tosakit.compiler.cpu.codegen.target import Target
from tosakit.compiler.cpu.codegen.value import F16, F32, I8
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Array, DType
from tosakit.compiler.tosa.patterns import compact, short_sums


@dataclass(frozen=True, eq=False)
class Weights:
    """The numbers `(ohwi - weight_zp)` of an integer layer, or `(ohwi - zero_points) * scales` of a float one.

    `scales` and `zero_points` are `[O, blocks]`, with the blocks in the order of a channel's weights.
    A depthwise convolution has one input channel.
    """

    stored: Array
    bits: int = 32
    scales: Array | None = None
    zero_points: Array | None = None
    weight_zp: int = 0
    input_zp: int = 0
    bias: Array = field(default_factory=lambda: np.zeros(1, F32))
    is_paired: bool = False  # `stored` has two int4 in a byte: a large model's would not fit in memory one by one
    half: DType | None = None  # which holds every float32 of `stored`, and is what a module keeps

    @classmethod
    def of(cls, op: Op) -> Weights | None:
        """None unless the op is float32 or int8, and all but its input is constant."""
        x, operand, *others = op.operands
        arrays = [array for other in others if (array := _value_of(other)) is not None]
        if len(arrays) < len(others) or x.dtype not in (F32, I8) or operand.dtype != x.dtype:
            return None
        if op.name == "tosa.matmul" and operand.shape[0] > 1:
            return None
        if op.name == "tosa.matmul":
            weights = cls._arranged(operand, (2, 0, 1), (operand.shape[2], 1, 1, operand.shape[1]))
        elif op.name == "tosa.depthwise_conv2d":
            weights = cls._arranged(operand, (2, 3, 0, 1), (op.result.shape[3], *operand.shape[:2], 1))
        else:
            weights = cls._arranged(operand, (0, 1, 2, 3), operand.shape)
        if weights is None:
            return None
        bias = np.zeros(1, op.result.dtype) if op.name == "tosa.matmul" else arrays[0]
        input_zp, weight_zp = (int(array.item()) for array in arrays[-2:])
        return replace(weights, bias=np.broadcast_to(bias, weights.shape[0]), input_zp=input_zp, weight_zp=weight_zp)

    @classmethod
    def of_table(cls, table: Tensor) -> Weights | None:
        """Each row of a constant float32 table as a channel."""
        batch, rows, columns = table.shape
        return cls._arranged(table, (1, 0, 2), (rows, 1, 1, columns)) if batch == 1 and table.dtype == F32 else None

    @classmethod
    def _arranged(cls, operand: Tensor, perms: tuple[int, ...], shape: tuple[int, ...]) -> Weights | None:
        if (array := View.of(operand).constant) is not None:
            return cls(array.transpose(perms).reshape(shape), 8 * array.itemsize)
        matched = compact.match(operand)
        if matched is None:
            return None
        record = matched.transpose(perms).reshape((shape[0], math.prod(shape[1:])))
        blocks = math.lcm(*(part.shape[1] for part in (record.scale, record.zero_point) if part is not None))

        def by_channel(part: Array | None, neutral: int) -> Array | None:
            if part is None or (part == neutral).all():
                return None
            part = _narrowest(part)
            if part.shape == (shape[0], blocks):
                return part
            return part.repeat(shape[0] // part.shape[0], 0).repeat(blocks // part.shape[1], 1)

        scales, zero_points = by_channel(record.scale, 1), by_channel(record.zero_point, 0)
        ohwi = record.values.reshape(shape)
        if record.bits != 4 or shape[3] % 2:
            return cls(ohwi, record.bits, scales, zero_points)
        pairs = compact.paired(ohwi)
        in_module = (x.numpy().reshape(pairs.shape) for x in compact.storage_of(operand) if x.size == pairs.size)
        stored = next((each for each in in_module if each.dtype == I8 and np.array_equal(each, pairs)), pairs)
        return cls(stored, 4, scales, zero_points, is_paired=True)

    def halved(self, target: Target) -> Weights:
        """Most large checkpoints were saved in 16 bits. Kept so, they give the same result for half the traffic."""
        if self.stored.dtype != F32 or self.stored.nbytes <= target.l2_bytes // 2:
            return self
        half = halves.exact_type(self.stored)
        return (
            self if half is None or (half == F16 and not target.converts_halves) else replace(self, bits=16, half=half)
        )

    @property
    def packed_type(self) -> DType:
        return self.stored.dtype if self.half is None else self.half

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:3], self.stored.shape[3] << self.is_paired)

    @property
    def ohwi(self) -> Array:
        return self.channels(slice(None))

    def channels(self, which: slice) -> Array:
        stored = self.stored[which]
        return np.stack(compact.halves(stored), -1).reshape(len(stored), *self.shape[1:]) if self.is_paired else stored

    @property
    def is_float(self) -> bool:
        return bool(self.bias.dtype == F32)

    @property
    def depth(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def block(self) -> int:
        """How many of a channel's weights share a scale and a zero point."""
        parts = [part for part in (self.scales, self.zero_points) if part is not None]
        return self.depth // parts[0].shape[1] if parts else self.depth

    @property
    def are_whole_numbers(self) -> bool:
        """Before they are scaled."""
        return all(part is None or part.dtype == I8 for part in (self.stored, self.zero_points))

    @cached_property
    def extremes(self) -> tuple[int, int]:
        """Of the weights of an integer layer."""
        return int(self.ohwi.min()) - self.weight_zp, int(self.ohwi.max()) - self.weight_zp

    @property
    def fit_int8(self) -> bool:
        """Whether those of an integer layer do, once their zero point is taken off."""
        return not self.is_float and self.extremes[0] >= -128 and self.extremes[1] <= 127

    @property
    def bounds(self) -> tuple[int, int]:
        """Of the whole numbers that a float layer scales."""
        half, zero_points = 1 << self.bits - 1, np.zeros(1) if self.zero_points is None else self.zero_points
        return -half - int(zero_points.max()), half - 1 - int(zero_points.min())

    @property
    def have_short_sums(self) -> bool:
        """Of the whole numbers that a float layer scales."""
        return self.bits == 8 and self.zero_points is None and short_sums.holds(self.stored.reshape(self.shape[0], -1))

    @cached_property
    def signed_sums(self) -> tuple[Array, Array]:
        """Of each channel's positive weights, and of its negative ones."""
        above, below = (
            side(self.ohwi, self.weight_zp).sum((1, 2, 3), dtype=np.int64) for side in (np.maximum, np.minimum)
        )
        return above - self.weight_zp * self.depth, below - self.weight_zp * self.depth

    @cached_property
    def real_sums(self) -> Array:
        """Of each channel of a float layer, in float64."""
        sums = self.ohwi.reshape(self.shape[0], -1, self.block).sum(2, dtype=np.float64)
        sums -= 0 if self.zero_points is None else self.zero_points * np.float64(self.block)
        return np.asarray((sums if self.scales is None else sums * self.scales).sum(1))

    @property
    def largest_sum(self) -> int:
        """Of the products of one channel with int8 inputs, in magnitude."""
        positive, negative = self.signed_sums
        return 128 * int((positive - negative).max())

    def folded_bias(self, input_bias: int = 0) -> Array:
        """What to start from when the inputs keep their zero point, and gain `input_bias`."""
        if self.is_float:
            return self.bias
        return np.asarray((self.bias - sum(self.signed_sums) * (self.input_zp + input_bias)).astype(np.int32))

    @property
    def range(self) -> Range:
        """Of the accumulator of each channel, over all inputs."""
        if self.is_float:
            return None, None
        positive, negative = self.signed_sums
        below, above = -128 - self.input_zp, 127 - self.input_zp
        low, high = self.bias + positive * below + negative * above, self.bias + positive * above + negative * below
        wraps = (low < -(1 << 31)) | (high >= 1 << 31)
        return np.where(wraps, -(1 << 31), low), np.where(wraps, (1 << 31) - 1, high)

    def can_serve(self, table: Weights) -> bool:
        """Whether these are the table's weights, but perhaps for its rows' scales, which integer layers lack."""
        if self.weight_zp or (self.shape, self.bits) != (table.shape, table.bits):
            return False
        lacks_row_scales = self.scales is None and table.block == table.depth
        pairs: list[tuple[Any, Any]]
        pairs = [(self.stored[0], table.stored[0]), (self.zero_points, table.zero_points), (self.stored, table.stored)]
        pairs += [] if lacks_row_scales else [(self.scales, table.scales)]
        return all(np.array_equal(*pair) for pair in pairs)


def _value_of(x: Tensor) -> Array | None:
    array = View.of(x).constant
    return compact.value_of(x) if array is None else array


def _narrowest(array: Array) -> Array:
    """In the smallest type that loses nothing."""
    exact = array.astype(F32)
    with np.errstate(all="ignore"):
        narrower = (array.astype(kind, copy=False) for kind in (I8, np.float16))
        return next((each for each in narrower if np.array_equal(each, exact)), exact)
