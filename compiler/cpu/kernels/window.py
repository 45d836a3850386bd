"""Windows that keep channels apart: depthwise convolutions and pools."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.elementwise import maximum
from tosakit.compiler.cpu.codegen.expression import Evaluator, Expression, reshaped
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.sums import long_sum
from tosakit.compiler.cpu.codegen.target import Dot
from tosakit.compiler.cpu.codegen.value import F32, I32, I64, Index, Pointer, Value, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.geometry import Axis, window_axes
from tosakit.compiler.cpu.kernels.padded import unless_padding
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa import Op, Tensor

_UNROLLED_TAPS = 11  # along a row; wider windows get a loop
_SHORT_WINDOW = 128  # one running total is accurate enough for so many taps

# For a tap, a channel and a count of lanes: what takes a total and an input to the next total.
_Combiners = Callable[[Index, Index, int], Callable[[Value, Value], Value]]


@dataclass(frozen=True)
class _Tile:
    """The pixels from `pixel` on, which meet the padding as those from `like` do."""

    image: Index
    row: Index
    pixel: Index
    like: int
    channel: Index
    padding: Pointer | None
    combiners: _Combiners


class Window(Stage):
    """An item is an output row. Neighbouring pixels are computed together, and share their loads."""

    fill: float = 0
    is_float_sum = False

    def __init__(
        self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options, kernel: tuple[int, ...]
    ):
        super().__init__(ops, result, expression, options)
        self.source = View.channels_last(ops[0].operands[0])
        self.y, self.x = window_axes(ops[0], kernel)
        self.attrs = ops[0].attrs

    @abstractmethod
    def _initial(self, frame: Frame, channel: Index, lanes: int) -> Value: ...

    @abstractmethod
    def _combiners(self, frame: Frame) -> _Combiners: ...

    def _widen(self, value: Value) -> Value:
        return value

    def _conclude(self, frame: Frame, total: Value, row: Index, pixel: Index, channel: Index) -> Value:
        return total

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.source, self.y.reach)]

    def program(self) -> Program:
        vectors = math.prod(self.domain[:3]) * ceil_div(self.domain[3], self.target.lanes)
        cycles = vectors * (0.7 * self.y.taps * self.x.taps + 1 + self.expression.cost / 2)
        return Program(math.prod(self.domain[:2]), cycles, self._emit)

    def row_program(self) -> Program | None:
        return replace(self.program(), emit=partial(self._emit, in_order=True)) if self.is_image else None

    def _emit(self, frame: Frame, item: Index, *, in_order: bool = False) -> None:
        y = self.y
        image, row = unravel(item, self.domain[:2])
        if y.dilation > 1 and frame.is_far(self.source) and not in_order:  # rows that share their inputs come together
            rows = np.argsort(np.arange(y.outputs) % y.dilation, kind="stable")
            row = (frame.constant(rows.astype(frame.code.index_type)) + row).load()
        with unless_padding(frame, self.padded, self.domain, (image, row), self.domain[2] * self.domain[3]):
            self._emit_row(frame, image, row, in_order)

    def _emit_row(self, frame: Frame, image: Index, row: Index, in_order: bool) -> None:
        code, y, x, channels = frame.code, self.y, self.x, self.domain[3]
        following = row + (1 if in_order else y.dilation)
        epilogue = Evaluator(frame, self.expression, self.domain, self.destination)
        padding = self._padding(frame, row) if y.is_padded else None
        is_inline = self.expression.is_short
        seed, combiners = self.expression.seed.dtype, self._combiners(frame)
        spilled = frame.scratch(0 if is_inline else x.outputs * channels, seed)

        for pixel, count, static_pixel in self._pixel_tiles(frame):
            for channel, lanes in code.overlapping_spans(channels, frame.target.lanes):
                self._prefetch(frame, (image, following, pixel * channels + channel * count), count * lanes)
                tile = _Tile(image, row, pixel, static_pixel, channel, padding, combiners)
                totals = [self._initial(frame, channel, lanes)] * count
                totals = self._over(code, y.taps, totals, partial(self._add_row, frame, tile))
                for p, total in enumerate(totals):
                    value = self._conclude(frame, total, row, pixel + p, channel)
                    if is_inline:
                        epilogue.finish((image, row, pixel + p, channel), value)
                    else:
                        (spilled + (pixel + p) * channels + channel).store(value)
        if not is_inline:
            for channel, lanes in code.overlapping_spans(channels, frame.target.lanes * (1 if seed == F32 else 2)):
                for pixel in code.loop(0, x.outputs):
                    epilogue.finish((image, row, pixel, channel), (spilled + pixel * channels + channel).load(lanes))

    def _padding(self, frame: Frame, row: Index) -> Pointer:
        """Rows of padding are read from here. Columns of padding are known while the code is written."""
        code, y, stride = frame.code, self.y, self.source.strides[2]
        size = (self.x.size - 1) * abs(stride) + self.domain[3]
        padding = frame.scratch(size, self.source.dtype)
        top, bottom = (code.index(y.source(row, tap)) for tap in (0, y.taps - 1))
        with code.when((top < 0) | (bottom >= y.size)):
            for start, count in code.overlapping_spans(size, 2 * CACHE_LINE // padding.dtype.itemsize):
                (padding + start).store(code.constant(self.fill, padding.dtype, count))
        return padding + max(-stride, 0) * (self.x.size - 1)

    def _over(
        self, code: Code, taps: int, totals: list[Value], add: Callable[[list[Value], Index], list[Value]]
    ) -> list[Value]:
        """The totals after `add` has taken each tap of one axis."""
        if self.is_float_sum and self.y.taps * self.x.taps > _SHORT_WINDOW:
            parts = long_sum(code, taps, [total.like(0) for total in totals], add)
            return [total + part for total, part in zip(totals, parts, strict=True)]
        totals = list(totals)
        for tap in code.loop(0, taps, carrying=totals):
            totals[:] = add(totals, tap)
        return totals

    def _prefetch(self, frame: Frame, place: tuple[Index, Index, Index], count: int) -> None:
        """A tile touches too many pixels for the CPU to follow, so each fetches its part of the next row, in order."""
        (image, following, done), y = place, self.y
        fresh_taps = range(y.taps - min(y.stride, y.taps) if y.dilation == 1 else y.taps - 1, y.taps)
        rows = [(self.source, y.source(following, tap), self.x.stride) for tap in fresh_taps]
        for view, upcoming, pace in [*rows, (reshaped(self.destination, self.domain), following, 1)]:
            if frame.is_far(view) and view.strides[2:] == (view.shape[3], 1):
                first = frame.address(view, (image, upcoming, 0, 0)) + done * pace
                for offset in range(0, count * pace, CACHE_LINE // view.dtype.itemsize):
                    (first + offset).prefetch()

    def _add_row(self, frame: Frame, tile: _Tile, totals: list[Value], tap_y: Index) -> list[Value]:
        code, x, lanes, stride = frame.code, self.x, totals[0].lanes, self.source.strides[2]
        top = code.index(self.y.source(tile.row, tap_y))
        start = frame.address(self.source, (tile.image, top, 0, 0))
        inputs = (start.where(top.within(self.y.size), tile.padding) if tile.padding else start) + tile.channel
        fill = code.constant(self.fill, inputs.dtype, lanes)

        def add_tap(totals: list[Value], tap: Index) -> list[Value]:
            combine, results = tile.combiners(tap_y * x.taps + tap, tile.channel, lanes), []
            for p, total in enumerate(totals):
                left = code.index(x.source(tile.pixel + p, tap))
                inside = left.within(x.size)
                value = (inputs + (inside.select(left, 0) if x.is_padded else left) * stride).load(lanes)
                results.append(combine(total, self._widen(inside.select(value, fill) if x.is_padded else value)))
            return results

        if x.taps > _UNROLLED_TAPS:
            return self._over(code, x.taps, totals, add_tap)
        totals, combiners = (
            list(totals),
            [tile.combiners(tap_y * x.taps + tap, tile.channel, lanes) for tap in range(x.taps)],
        )
        uses: dict[int, list[tuple[int, int]]] = {}
        for p in range(len(totals)):
            for tap in range(x.taps):
                uses.setdefault(p * x.stride + tap * x.dilation, []).append((p, tap))
        for column in sorted(uses):
            is_inside = 0 <= x.reach(tile.like)[0] + column < x.size
            value = self._widen((inputs + (x.source(tile.pixel) + column) * stride).load(lanes) if is_inside else fill)
            for p, tap in uses[column]:
                totals[p] = combiners[tap](totals[p], value)
        return totals

    def _pixel_tiles(self, frame: Frame) -> Iterator[tuple[Index, int, int]]:
        """Each tile's first pixel and size, and a pixel whose tile meets the padding in the same way."""
        x = self.x
        most = min(max(frame.target.registers - min(x.taps, 7) - 4, 4), 8)
        count = ceil_div(x.outputs, ceil_div(x.outputs, most))
        starts = range(0, x.outputs, count)
        inner = [s for s in starts if s + count <= x.outputs and (x.taps > _UNROLLED_TAPS or _is_inside(x, s, count))]
        for start in starts:
            if start not in inner:
                yield start, min(count, x.outputs - start), start
            elif start == inner[0]:
                for pixel in frame.code.loop(start, inner[-1] + 1, count):
                    yield pixel, count, start


def _is_inside(x: Axis, start: int, count: int) -> bool:
    return x.reach(start)[0] >= 0 and x.reach(start + count - 1)[1] < x.size


class Depthwise(Window):
    """int8 is summed in float32 where that is exact, since it is faster than multiplying 32-bit integers."""

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options, weights: Weights):
        super().__init__(ops, result, expression, options, weights.shape[1:3])
        self.name = f"depthwise{self.y.taps}x{self.x.taps}"
        self.fill = weights.input_zp
        self.is_float = self.is_float_sum = weights.is_float
        self.bias = weights.folded_bias()
        self.dtype = F32 if self.is_float or weights.largest_sum <= 1 << 24 else I32
        # One strip holds all the channels, so a vector can start at any of them.
        self.strips = Strips(weights, round_up(self.domain[3], self.target.lanes), Dot(self.dtype))
        self.weight_bytes = (self.strips if options.small else self.strips.expanded).nbytes

    def _initial(self, frame: Frame, channel: Index, lanes: int) -> Value:
        if self.is_float:
            return (frame.constant(self.bias) + channel).load(lanes)
        return frame.code.constant(0, self.dtype, lanes)

    def _widen(self, value: Value) -> Value:
        return value.convert(self.dtype)

    def _combiners(self, frame: Frame) -> _Combiners:
        reader = self.strips.stored(frame) if self.options.small else self.strips.derived(frame)

        def combiner(tap: Index, channel: Index, lanes: int) -> Callable[[Value, Value], Value]:
            weights = reader.read(0, tap, lanes, channel)
            return lambda total, value: value.multiply_add(weights, total)

        return combiner

    def _conclude(self, frame: Frame, total: Value, row: Index, pixel: Index, channel: Index) -> Value:
        return total if self.is_float else total.convert(I32) + (frame.constant(self.bias) + channel).load(total.lanes)


class MaxPool(Window):
    name = "max_pool"

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options) -> None:
        super().__init__(ops, result, expression, options, ops[0].attrs["kernel"])
        self.nan_mode = self.attrs.get("nan_mode", "PROPAGATE")
        lowest = np.nan if self.nan_mode == "IGNORE" else -np.inf
        self.fill = lowest if self.source.dtype.kind == "f" else np.iinfo(self.source.dtype).min

    def _initial(self, frame: Frame, channel: Index, lanes: int) -> Value:
        return frame.code.constant(self.fill, self.source.dtype, lanes)

    def _combiners(self, frame: Frame) -> _Combiners:
        return lambda *_: partial(maximum, nan_mode=self.nan_mode)


class AveragePool(Window):
    name = "average_pool"

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options) -> None:
        super().__init__(ops, result, expression, options, ops[0].attrs["kernel"])
        self.fill, self.output_zp = (zero_point.numpy().item() for zero_point in ops[0].operands[1:])
        self.is_float_sum = self.source.dtype.kind == "f"
        self.accumulator = self.source.dtype if self.is_float_sum else I32

    def _initial(self, frame: Frame, channel: Index, lanes: int) -> Value:
        return frame.code.constant(-self.fill * self.y.taps * self.x.taps, self.accumulator, lanes)

    def _widen(self, value: Value) -> Value:
        return value.convert(self.accumulator)

    def _combiners(self, frame: Frame) -> _Combiners:
        return lambda *_: Value.__add__

    def _conclude(self, frame: Frame, total: Value, row: Index, pixel: Index, channel: Index) -> Value:
        def taps_inside(axis: Axis, output: Index) -> Value:
            first = frame.code.index(axis.source(output))
            return (first + axis.taps).at_most(axis.size) - first.at_least(0)

        count = taps_inside(self.y, row) * taps_inside(self.x, pixel)
        if self.accumulator.kind == "f":
            return total / count.convert(self.accumulator)
        # TOSA divides by way of a multiplier and a shift, which depend on the count.
        most = self.y.taps * self.x.taps
        counts = range(most, 0 if self.y.is_padded or self.x.is_padded else most - 1, -1)
        bits = np.array([(n - 1).bit_length() for n in counts])
        scales = (((1 << 30) + 1) << bits) // counts, bits + 30
        multiplier, shift = ((frame.constant(array) + (most - count)).load() for array in scales)
        mean = (total.convert(I64) * multiplier + (shift.like(1) << shift - 1)) >> shift
        limits = np.iinfo(self.source.dtype)
        return (mean.convert(I32) + self.output_zp).at_least(limits.min).at_most(limits.max).convert(self.source.dtype)
