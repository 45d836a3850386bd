"""The one layout in which a module stores weights, and the code that reads them back.

A strip holds as many channels as a vector has lanes: their scales, their zero points, and then their weights, step
by step along the depth. A tile of any shape reads a few strips side by side, so the layout depends on no tile, and
a weight is stored once however many layers, sizes and functions use it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tosakit.compiler.cpu.codegen import halves
from tosakit.compiler.cpu.codegen.constants import Packing
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Derived, Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.target import Dot
from tosakit.compiler.cpu.codegen.value import F32, I8, I32, Index, Pointer, Value
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns import compact

_NIBBLES = 8  # in the 32 bits of a lane
_RAISING = 1 << 28
_TOP_BIT = -128
_ALIASING_BYTES = 4096  # strips a multiple of this apart would compete for the same sets of the cache
_PACKED_AT_ONCE = 1 << 20


class Sizes(NamedTuple):
    """What places a weight. `stride` is a strip's bytes, `zero_points` and `values` are offsets in it."""

    width: Index
    stride: Index
    zero_points: Index
    values: Index
    block: Index
    weight_zp: Index


@dataclass(frozen=True)
class Strips:
    """A step is `dot.group` weights of each of `width` channels. A channel's `runs` are padded to whole steps.

    With `is_unsigned`, int8 weights are stored plus 128, for instructions that take them so.
    """

    weights: Weights
    width: int
    dot: Dot
    runs: int = 1
    is_unsigned: bool = False

    @property
    def count(self) -> int:
        return ceil_div(self.weights.shape[0], self.width)

    @property
    def steps(self) -> int:
        return self.runs * ceil_div(self.weights.depth // self.runs, self.dot.group)

    @property
    def steps_per_load(self) -> int:
        return _NIBBLES // self.dot.group if self.weights.bits == 4 else 1

    @cached_property
    def raising(self) -> int:
        """An int4 is this much larger at the top of its lane, and a mask there is cheaper than a second shift."""
        weights = self.weights
        if weights.bits != 4 or self.dot.dtype != F32 or weights.zero_points is not None or weights.scales is None:
            return 1
        underflows = (weights.scales != 0) & (np.abs(weights.scales) < F32.type(_RAISING * np.finfo(F32).tiny))
        return 1 if underflows.any() else _RAISING

    @property
    def is_plain(self) -> bool:
        """Whether the stored weights are what the instructions take."""
        return self.weights.bits == 8 * self.dot.dtype.itemsize and not (self.weights.weight_zp or self.is_unsigned)

    @property
    def block(self) -> int:
        """The steps that share a scale."""
        return self.steps // (self.weights.depth // self.weights.block)

    def count_along(self, most: int) -> int:
        """How many weights of one channel can be read at once, from any multiple of that number."""
        most = min(most, _NIBBLES) if self.weights.bits == 4 else most
        return most if self.weights.block == self.weights.depth else math.gcd(most, self.weights.block)

    @cached_property
    def _offsets(self) -> tuple[int, int, int]:
        weights = self.weights
        parts = weights.scales, weights.zero_points
        scales, zero_points = (0 if part is None else round_up(self.width * part[0].nbytes, 4) for part in parts)
        row_bytes = self.width * self.dot.group * self.steps_per_load * weights.bits // 8
        values = round_up(scales + zero_points, min(row_bytes, CACHE_LINE))
        return scales, values, _spaced(round_up(values + ceil_div(self.steps, self.steps_per_load) * row_bytes, 4))

    @property
    def stride(self) -> int:
        return self._offsets[2]

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.width, self.stride, *self._offsets[:2], self.block, self.weights.weight_zp)

    @property
    def nbytes(self) -> int:
        return self.count * self.stride

    @cached_property
    def packing(self) -> Packing:
        weights, digest = self.weights, hashlib.sha256()
        for part in (weights.scales, weights.zero_points):
            digest.update(b"none" if part is None else np.ascontiguousarray(part).data)
        runs = self.runs if weights.depth // self.runs % self.dot.group else 1
        numbers = weights.bits, weights.is_paired, weights.weight_zp, self.is_unsigned, digest.hexdigest()[:16]
        layout = "strips", self.width, self.dot.group, runs, *numbers
        return Packing(weights.stored, layout, self.nbytes, I8, self._pack)

    def _pack(self) -> Array:
        weights, (zero_points, values, stride) = self.weights, self._offsets
        packed = np.zeros((self.count, stride), I8)
        batch = ceil_div(_PACKED_AT_ONCE, stride)
        for first in range(0, self.count, batch):
            strips, channels = packed[first : first + batch], slice(first * self.width, (first + batch) * self.width)
            for start, part in ((0, weights.scales), (zero_points, weights.zero_points)):
                if part is not None:
                    self._interleave(strips[:, start:], part[channels, :, None])
            self._interleave(strips[:, values:], self._by_loads(weights.channels(channels)))
        return packed.ravel()

    def _by_loads(self, ohwi: Array) -> Array:
        """`[channels, loads, elements]`."""
        group, per_load = self.dot.group, self.steps_per_load
        if self.weights.half is not None:
            ohwi = halves.narrowed(ohwi, self.weights.half)
        runs = _padded(ohwi.reshape(len(ohwi), self.runs, -1), 2, group, self.weights.weight_zp)
        steps = runs.reshape(len(ohwi), -1, group)
        if per_load == 1:
            return steps ^ _TOP_BIT if self.is_unsigned else steps
        # Each weight of a group has its own part of the lane, and the steps lie in it from the low bits up.
        nibbles = _padded(steps, 1, per_load).reshape(len(ohwi), -1, per_load, group).swapaxes(2, 3)
        return compact.paired(nibbles).reshape(len(ohwi), -1, _NIBBLES // 2)

    def _interleave(self, strips: Array, by_channel: Array) -> None:
        lanes = np.ascontiguousarray(_padded(by_channel, 0, self.width))
        lanes = lanes.view(f"u{lanes[0, 0].nbytes}").reshape(len(strips), self.width, -1)
        strips[:, : lanes[0].nbytes] = np.ascontiguousarray(lanes.swapaxes(1, 2)).view(I8).reshape(len(strips), -1)

    def stored(self, frame: Frame) -> Reader:
        return Reader(self, frame.packed(self.packing), self.sizes)

    def general_reader(self, frame: Frame, stored: Pointer) -> Reader:
        """Its code is the same for weights of any size, so that LLVM compiles it once for a whole model."""
        return Reader(self, stored.cast(I8), Sizes(*at_run_time(frame, self.sizes)))

    @cached_property
    def expanded(self) -> Strips:
        """The layout of the same weights in the instructions' own type."""
        ohwi = np.broadcast_to(self.dot.dtype.type(0), self.weights.shape)
        return replace(self, weights=Weights(ohwi, 8 * ohwi.itemsize))

    def derived(self, frame: Frame) -> Reader:
        """From a copy that is expanded when the module loads."""
        if self.is_plain:
            return self.stored(frame)
        expanded, layout = self.expanded, ("expanded", self.dot.dtype.name)
        return Reader(
            expanded, frame.packed(Derived(self.packing, layout, expanded.nbytes, I8, self._expand)), expanded.sizes
        )

    def _expand(self, frame: Frame, stored: Pointer, target: Pointer) -> None:
        code, reader, lanes = frame.code, self.general_reader(frame, stored), frame.target.lanes
        count, steps, stride = at_run_time(frame, (self.count, self.steps, self.expanded.stride))
        for strip in code.loop(0, count):
            for step in code.loop(0, steps):
                for lane in code.loop(0, reader.sizes.width, lanes):
                    place = (step * reader.sizes.width + lane) * self.dot.group
                    ((target + strip * stride).cast(self.dot.dtype) + place).store(
                        reader.read(strip, step, lanes, lane)
                    )


@dataclass(frozen=True)
class Reader:
    strips: Strips
    start: Pointer
    sizes: Sizes

    def address(self, strip: Index) -> Pointer:
        return self.start + strip * self.sizes.stride

    def read(self, strip: Index, step: Index, lanes: int, first_lane: Index = 0) -> Value:
        """One step of `lanes` channels, as the instructions take it."""
        value, scale = self.unscaled(strip, step, lanes, first_lane), self.scale(strip, step, lanes, first_lane)
        return value if scale is None else value * scale

    def scale(self, strip: Index, step: Index, lanes: int, first_lane: Index = 0) -> Value | None:
        scale = self._of_block(self.strips.weights.scales, self.address(strip), step, first_lane, lanes)
        return scale and scale.convert(F32)

    def unscaled(self, strip: Index, step: Index, lanes: int, first_lane: Index = 0, *, raised: bool = False) -> Value:
        """With `raised`, times `Strips.raising`."""
        strips, value = self.strips, self._load(strip, step, lanes, first_lane)
        if strips.steps_per_load > 1:
            place = self._nibble_of(step, value)
            value = _on_top(value, place) & -strips.raising if raised and strips.raising > 1 else _nibble(value, place)
        return self._centred(value, self.address(strip), step, first_lane, lanes)

    def plus(self, offset: int, strip: Index, step: Index, lanes: int) -> Value:
        """`unscaled` with an offset. For an int4 one of 8 is a flip of its top bit, which leaves no sign to extend."""
        if self.strips.is_unsigned and offset == -_TOP_BIT:
            return self.place(strip, step).load(lanes * self.strips.dot.group)
        if (offset, self.strips.steps_per_load) != (8, 2) or self.strips.weights.zero_points is not None:
            return self.unscaled(strip, step, lanes) + offset
        pairs = self._load(strip, step, lanes, 0).bitcast(I32) ^ ~0x77777777
        return (pairs >> self._nibble_of(step, pairs) * 4 & 0x0F0F0F0F).bitcast(I8)

    def place(self, strip: Index, step: Index, first_lane: Index = 0) -> Pointer:
        """Of the load that holds this step."""
        group, per_load = self.strips.dot.group, self.strips.steps_per_load
        dtype = self.strips.weights.packed_type if per_load == 1 else np.dtype(f"i{4 // group}")
        values, row = (self.address(strip) + self.sizes.values).cast(dtype), step if per_load == 1 else step // per_load
        return values + (row * self.sizes.width + first_lane) * group

    def _load(self, strip: Index, step: Index, lanes: int, first_lane: Index) -> Value:
        return self._widened(self.place(strip, step, first_lane).load(lanes * self.strips.dot.group))

    def _widened(self, loaded: Value) -> Value:
        if self.strips.is_unsigned:
            return loaded ^ _TOP_BIT
        return loaded if self.strips.weights.half is None else halves.widened(loaded)

    def _nibble_of(self, step: Index, loaded: Value) -> Value:
        """Among the steps that share a load."""
        return loaded.code.index(step % self.strips.steps_per_load).convert(loaded.dtype)

    def read_along(self, channel: Index, first: Index, count: int) -> Value:
        """Weights of one channel as floats, no more than `count_along` allows."""
        strips, width, group, code = self.strips, self.strips.width, self.strips.dot.group, self.start.code
        strip, lane = channel // width, channel % width
        values = self.address(strip) + self.sizes.values
        if strips.steps_per_load > 1:
            word = (values.cast(I32) + (first // _NIBBLES * width + lane)).load()
            places = code.vector([code.constant(i, I32) for i in range(count)]) + code.index(first % _NIBBLES).convert(
                I32
            )
            value = _nibble(word.broadcast(count), places % group * strips.steps_per_load + places // group)
        elif group == 1:
            value = self._widened((values.cast(strips.weights.packed_type) + (first * width + lane)).load(count, width))
        else:
            positions = (((first + i) // group * width + lane) * group + (first + i) % group for i in range(count))
            value = self._widened(code.vector([(values + position).load() for position in positions]))
        value, step = value.convert(F32), first // group
        zero_points = self.address(strip) + self.sizes.zero_points
        if zero_point := self._of_block(strips.weights.zero_points, zero_points, step, lane, 1):
            value -= zero_point.convert(F32)
        scale = self.scale(strip, step, 1, lane)
        return value if scale is None else value * scale

    def _centred(self, value: Value, start: Pointer, step: Index, first_lane: Index, lanes: int) -> Value:
        weights, value = self.strips.weights, value.convert(self.strips.dot.dtype)
        if weights.weight_zp:
            return value - start.code.index(self.sizes.weight_zp).convert(value.dtype)
        zero_point = self._of_block(weights.zero_points, start + self.sizes.zero_points, step, first_lane, lanes)
        if zero_point is None:
            return value
        group = self.strips.dot.group
        return value - zero_point.convert(value.dtype).shuffle([lane // group for lane in range(lanes * group)])

    def _of_block(self, part: Array | None, start: Pointer, step: Index, first_lane: Index, lanes: int) -> Value | None:
        if part is None:
            return None
        place = (
            first_lane
            if part.shape[1] == 1
            else start.code.index(step) // self.sizes.block * self.sizes.width + first_lane
        )
        return (start.cast(part.dtype) + place).load(lanes)


def at_run_time(frame: Frame, numbers: Sequence[Index]) -> list[Value]:
    table = frame.constant(np.array(numbers, frame.code.index_type))
    return [(table + position).load() for position in range(len(numbers))]


def _on_top(lanes: Value, place: Value) -> Value:
    return lanes << (8 * lanes.dtype.itemsize - 4 - place * 4)


def _nibble(lanes: Value, place: Value) -> Value:
    return _on_top(lanes, place) >> (8 * lanes.dtype.itemsize - 4)


def _spaced(size: int) -> int:
    return size + CACHE_LINE * (size % _ALIASING_BYTES == 0)


def _padded(array: Array, axis: int, unit: int, fill: int = 0) -> Array:
    amounts = [(0, -size % unit if each == axis else 0) for each, size in enumerate(array.shape)]
    return np.pad(array, amounts, constant_values=fill) if amounts[axis][1] else array
