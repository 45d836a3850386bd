"""The inputs of a dense layer, rounded to int8 into scratch memory, with a scale for each block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame, round_up
from tosakit.compiler.cpu.codegen.target import Dot
from tosakit.compiler.cpu.codegen.value import F32, I32, Index, Pointer, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.tosa.patterns import dynamic_range

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


@dataclass(frozen=True)
class Source:
    """`rows` are floats, or integers that come with their `scales`. `block` of them share a scale."""

    rows: View
    scales: View | None
    block: int


class RoundedRows:
    """Each row has a slot. They are summed `block` at a time, by `dot`, with weights that have gained `offset`."""

    def __init__(self, frame: Frame, source: Source, slots: int, block: int, dot: Dot, offset: int) -> None:
        self.frame, self.code, self.source = frame, frame.code, source
        self.block, self.dot, self.offset, self.depth = block, dot, offset, source.rows.shape[1]
        self.blocks, self._scale_count = self.depth // block, self.depth // source.block
        line = CACHE_LINE // dot.dtype.itemsize
        self.stride = round_up(self.depth, 2 * line) + line  # an odd number of lines keeps rows in different cache sets
        self._inputs = frame.scratch(slots * self.stride, dot.dtype)
        self._scales = frame.scratch(slots * self._scale_count, F32)
        self._corrections = frame.scratch(slots * self.blocks * bool(offset), I32)

    def inputs(self, slot: Index, step: Index) -> Pointer:
        return self._inputs + slot * self.stride + step * self.dot.group

    def scale(self, slot: Index, block: Index) -> Value:
        return (self._scales + slot * self._scale_count + self._scale_of(block)).load()

    def correction(self, slot: Index, block: Index) -> Value:
        """What undoes the weights' offset in a block's sum."""
        return (self._corrections + slot * self.blocks + block).load() if self.offset else self.code.constant(0, I32)

    def fill(self, slot: Index, row: Index) -> None:
        code, inputs, read = self.code, self.inputs(slot, 0), self._given if self.source.scales else self._rounded
        integers = read(row, self._scales + slot * self._scale_count)
        width = min(4 * self.frame.target.lanes // inputs.dtype.itemsize, self.block)
        for block in code.loop(0, self.blocks):
            sums = [code.constant(0, I32, width), code.constant(0, I32)]
            for start, count in code.spans(self.block, width, sums):
                x = integers(block, block * self.block + start, count)
                (inputs + block * self.block + start).store((x + self.dot.input_bias).convert(inputs.dtype))
                sums[count < width] += x if count == width else x.fold(Value.__add__)
            if self.offset:
                total = sums[0].fold(Value.__add__) + sums[1]
                (self._corrections + slot * self.blocks + block).store(total * -self.offset)
        if rest := -self.depth % self.dot.group:
            (inputs + self.depth).store(code.constant(0, inputs.dtype, rest))

    def _given(self, row: Index, scales: Pointer) -> Callable[[Index, Index, int], Value]:
        """Store the row's scales. The result takes a block, a column and a count to those inputs, in int32."""
        assert self.source.scales
        frame = self.frame
        source, given = frame.placed(self.source.rows), frame.placed(self.source.scales)
        for start, count in self.code.overlapping_spans(self._scale_count, frame.target.lanes):
            (scales + start).store(frame.load(given, (row, start), count))
        return lambda _, column, count: frame.load(source, (row, column), count).convert(I32)

    def _rounded(self, row: Index, scales: Pointer) -> Callable[[Index, Index, int], Value]:
        """The same from floats, as `dynamic_range.quantize_rows` defines it."""
        code, size, lanes = self.code, self.source.block, self.frame.target.lanes
        floats = self.frame.address(self.frame.placed(self.source.rows), (row, 0))
        inverses, width = self.frame.scratch(self._scale_count, F32), min(lanes, size)
        for block in code.loop(0, self._scale_count):
            # Magnitudes are ordered as their bits are, and a NaN is above all.
            largest = [code.constant(0, I32, width)]
            for start, count in code.spans(size, 4 * width, largest):
                for offset in range(0, count, width):
                    place = floats + block * size + start + min(offset, count - width)
                    largest[0] = largest[0].at_least(place.load(width).bitcast(I32) & 0x7FFFFFFF)
            (scales + block).store(largest[0].fold(Value.at_least).bitcast(F32))
        for start, count in code.spans(self._scale_count, lanes):
            scale = ((scales + start).load(count) * dynamic_range.STEP).at_least(dynamic_range.LEAST_SCALE)
            (scales + start).store(scale)
            (inverses + start).store(scale.like(1) / scale)

        def integers(block: Index, column: Index, count: int) -> Value:
            steps = (floats + column).load(count) * (inverses + self._scale_of(block)).load()
            return (steps + _ROUNDER).bitcast(I32) - int(F32.type(_ROUNDER).view(I32))

        return integers

    def _scale_of(self, block: Index) -> Index:
        return 0 if self._scale_count == 1 else block // (self.blocks // self._scale_count)
