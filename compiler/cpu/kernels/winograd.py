"""3×3 convolutions by Winograd's F(m×m, 3×3), which needs 2.25 (m = 2) or 4 (m = 4) times fewer multiplications."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Derived, Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import I8, Index, Pointer, Value, lesser, share, unravel
from tosakit.compiler.cpu.kernels.gemm import LONG_SUM, Columns, Prefetch, Tile, any_is_not_finite, ranked_tiles
from tosakit.compiler.cpu.kernels.padded import unless_padding
from tosakit.compiler.cpu.kernels.stage import Program
from tosakit.compiler.cpu.kernels.strips import Reader, Strips, at_run_time
from tosakit.compiler.cpu.kernels.transforms import TRANSFORMS, Transform
from tosakit.compiler.cpu.kernels.weighted import WeightedStage

_MEMORY_BYTES_PER_CYCLE = 6


def winograd_programs(stage: WeightedStage) -> list[Program]:
    """Instructions that multiply int8 directly gain as much as the transforms, which need int16."""
    depth, dot = stage.source.shape[3], stage.dot
    suits = all((axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in (stage.y, stage.x))
    if not suits or dot.dtype == I8 or depth < 4 * stage.target.lanes // dot.dtype.itemsize or depth % dot.group:
        return []
    ways = (_Winograd(stage, transform) for transform in TRANSFORMS if transform.suits(stage.weights))
    return [way.program() for way in ways if way.weight_bytes <= stage.target.most_derived_bytes]


@dataclass
class _Winograd:
    """An item transforms a block of patches, and takes them through one of the groups of panels."""

    stage: WeightedStage
    transform: Transform

    def __post_init__(self) -> None:
        stage = self.stage
        target, threads = stage.target, stage.options.threads
        self.source, self.y, self.x, self.size = stage.source, stage.y, stage.x, self.transform.size
        self.dot = stage.dot
        self.strips = Strips(stage.weights, target.lanes, self.dot)
        self.span = self.size + 2
        self.planes = self.span**2
        self.depth, self.channels = self.source.shape[3], stage.domain[3]
        self.steps = self.depth // self.dot.group
        self.grid = (self.source.shape[0], ceil_div(self.y.outputs, self.size), ceil_div(self.x.outputs, self.size))
        self.patches = int(np.prod(self.grid))
        patch_bytes = self.dot.dtype.itemsize * self.planes * self.depth
        self.weight_bytes = patch_bytes * self.channels
        fitting = min(target.l2_bytes // 3 // patch_bytes, 48)
        blocks = max(round(self.patches / max(fitting, 48 if self.weight_bytes > target.l2_bytes * 2 else 12)), 1)
        self.groups = threads if blocks < threads and self.channels >= 4 * threads * target.lanes else 1
        blocks = round_up(blocks, threads // self.groups)
        self.block, self.tile = min(self._blockings(blocks), key=lambda choice: self._product_cycles(*choice))
        self.blocks = ceil_div(self.patches, self.block)

    def _blockings(self, blocks: int) -> list[tuple[int, Tile]]:
        least = ceil_div(self.patches, blocks)
        tiles = ranked_tiles(self.stage.target, self.dot, least, self.channels)
        return [(min(round_up(least, tile.rows), self.patches), tile) for tile in tiles]

    def _product_cycles(self, block: int, tile: Tile) -> float:
        steps = self.steps * self.dot.cost + 3
        return ceil_div(self.patches, block) * self.planes * steps * tile.cycles(block, self.channels)

    def program(self) -> Program:
        stage, lanes = self.stage, self.stage.target.lanes
        transforms = self.patches * self.planes * 4 * (self.steps * self.groups + self.channels) / lanes
        epilogue = np.prod(stage.domain) / lanes * stage.expression.cost / 2
        # Memory is slow, and shared by all threads.
        streaming = self.weight_bytes / _MEMORY_BYTES_PER_CYCLE * stage.options.threads**0.5
        product = self._product_cycles(self.block, self.tile)
        cycles = max(product, streaming) + streaming / 2 + transforms + float(epilogue)
        return Program(
            self.blocks * self.groups, cycles, self.emit, f"winograd {self.size} {self.tile} in {self.block}"
        )

    def _transform_weights(self, frame: Frame, stored: Pointer, target: Pointer) -> None:
        """Into `[planes, strips, steps]` vectors."""
        code, lanes, matrix = frame.code, frame.target.lanes, self.transform.filter_matrix
        reader, factors = self.strips.general_reader(frame, stored), frame.constant(matrix.astype(self.dot.dtype))
        strips, steps = at_run_time(frame, (self.strips.count, self.steps))

        def combined(row: Index, values: Sequence[Value]) -> Value:
            first, *rest = (value * (factors + row * 3 + tap).load() for tap, value in enumerate(values))
            return sum(rest, first)

        for strip in code.loop(0, strips):
            for row in code.loop(0, self.span):
                for step in code.loop(0, steps):
                    taps = [reader.read(strip, steps * tap + step, lanes) for tap in range(9)]
                    halfway = [combined(row, taps[column::3]) for column in range(3)]
                    for column in code.loop(0, self.span):
                        place = (strips * (row * self.span + column) + strip) * steps + step
                        (target + place * (lanes * self.dot.group)).store(combined(column, halfway))

    def emit(self, frame: Frame, item: Index) -> None:
        block, group = unravel(item, (self.blocks, self.groups))
        first = lesser(block * self.block, self.patches - self.block)
        (image, top, _), domain = unravel(first, self.grid), self.stage.domain
        rows = (ceil_div(self.block - 1, self.grid[2]) + 1) * self.size
        with unless_padding(frame, self.stage.padded, domain, (image, top * self.size), rows * domain[2] * domain[3]):
            self._emit_block(frame, first, group)

    def _emit_block(self, frame: Frame, first: Index, group: Index) -> None:
        code, stage, tile, dot, lanes = frame.code, self.stage, self.tile, self.dot, frame.target.lanes
        inputs = _Planes.of(frame, self.planes, self.block, self.depth, dot.dtype)
        products = _Planes.of(frame, self.planes, self.block, tile.panel, dot.accumulator)
        halfway = frame.scratch(self.planes * max(self.depth, lanes), dot.accumulator)
        sums = frame.scratch(self.size**2 * tile.panel, dot.accumulator)
        for patch in code.loop(0, self.block):
            self._transform_inputs(frame, first + patch, halfway.cast(dot.dtype), inputs, patch)

        size = self.planes * self.strips.count * lanes * self.depth
        weights = frame.packed(
            Derived(self.strips.packing, ("winograd", self.size), size, dot.dtype, self._transform_weights)
        )
        stored = self.strips.stored(frame) if stage.weights.is_float else None
        bias = frame.constant(np.pad(stage.weights.folded_bias(), (0, -self.channels % lanes)))
        epilogue = Evaluator(frame, stage.expression, stage.domain, stage.destination)
        panels = share(group, self.groups, ceil_div(self.channels, tile.panel))
        for panel in tile.panels(code, *panels, self.channels):
            self._multiply(inputs, weights + panel.channel() * self.depth, panel.vectors, products)
            for patch in code.loop(0, self.block):
                for vector in code.loop(0, panel.vectors):
                    strip, target = panel.strip(vector), sums + vector * lanes
                    start = (bias + strip * lanes).load(lanes)
                    corners = self._transform_products(products, patch, vector * lanes, halfway, start, target)
                    if stored:
                        with code.when(any_is_not_finite(corners)):
                            self._convolve_directly(frame, first + patch, stored, strip, start, target)
                self._finish(epilogue, first + patch, panel.channel(), panel.count, sums)

    def _pixel(self, frame: Frame, patch: Index, row: Index, column: Index) -> Pointer:
        """The inputs at this place in a patch, or padding."""
        image, patch_y, patch_x = unravel(patch, self.grid)
        padding = frame.constant(np.full(self.depth, self.stage.weights.input_zp, self.source.dtype))
        top = frame.code.index(self.y.source(patch_y * self.size, row))
        left = frame.code.index(self.x.source(patch_x * self.size, column))
        is_inside = top.within(self.y.size) & left.within(self.x.size)
        return frame.address(self.source, (image, top, left, 0)).where(is_inside, padding)

    def _transform_inputs(self, frame: Frame, patch: Index, halfway: Pointer, target: _Planes, place: Index) -> None:
        code, span, depth, dtype = frame.code, self.span, self.depth, self.dot.dtype
        lanes = 4 * frame.target.lanes // dtype.itemsize
        for column in code.loop(0, span):
            pixels = [self._pixel(frame, patch, row, column) for row in range(span)]
            for channel, _ in code.overlapping_spans(depth, lanes):
                values = [(pixel + channel).load(lanes).convert(dtype) for pixel in pixels]
                for i, value in enumerate(self.transform.inputs(values)):
                    (halfway + (column + i * span) * depth + channel).store(value)
        for row in code.loop(0, span):
            for channel, _ in code.overlapping_spans(depth, lanes):
                values = [(halfway + (row * span + column) * depth + channel).load(lanes) for column in range(span)]
                for column, value in enumerate(self.transform.inputs(values)):
                    (target.at(row * span + column, place) + channel).store(value)

    def _multiply(self, inputs: _Planes, weights: Pointer, vectors: int, products: _Planes) -> None:
        code, tile, lanes = weights.code, self.tile, self.stage.target.lanes
        strip, size, tiles = lanes * self.depth, lanes * self.dot.group, ceil_div(self.block, tile.rows)
        plane_size, is_large = self.strips.count * strip, self.weight_bytes > self.stage.target.l2_bytes // 2
        for plane in code.loop(0, self.planes):
            columns = Columns.at(weights + plane * plane_size, size, size, strip)
            is_last = code.index(plane) >= self.planes - 1
            upcoming = (weights + vectors * strip).where(is_last, weights + (plane + 1) * plane_size)
            for number, patch in tile.starts(code, 0, tiles, self.block):
                totals = [code.constant(0, self.dot.accumulator, lanes)] * (vectors * tile.rows)
                rows = [inputs.at(plane, patch + p) for p in range(tile.rows)]
                ahead = (
                    Prefetch(upcoming, ceil_div(4 * vectors * lanes, tiles)).after(number * self.steps)
                    if is_large
                    else None
                )
                tile.accumulate(totals, rows, columns, self.depth, prefetch=ahead, is_long=self.depth > LONG_SUM)
                for i, total in enumerate(totals):
                    (products.at(plane, patch + i // vectors) + i % vectors * lanes).store(total)

    def _transform_products(
        self, products: _Planes, patch: Index, offset: Index, halfway: Pointer, bias: Value, sums: Pointer
    ) -> Value:
        """Returns a sum of outputs whose windows cover the whole patch."""
        code, span, lanes = halfway.code, self.span, bias.lanes
        for column in code.loop(0, span):
            values = [(products.at(column + i * span, patch) + offset).load(lanes) for i in range(span)]
            for i, value in enumerate(self.transform.outputs(values)):
                (halfway + (column + i * span) * lanes).store(value)
        corners = [bias.like(0)]
        for row in code.loop(0, self.size, carrying=corners):
            outputs = self.transform.outputs([(halfway + (row * span + i) * lanes).load(lanes) for i in range(span)])
            for column, value in enumerate(outputs):
                (sums + (row * self.size + column) * self.tile.panel).store(self.transform.conclude(value) + bias)
            corners[0] += outputs[0] + outputs[-1]
        return corners[0]

    def _convolve_directly(
        self, frame: Frame, patch: Index, weights: Reader, strip: Index, bias: Value, sums: Pointer
    ) -> None:
        """The transforms would spread a NaN over the patch, and turn an infinity into one."""
        code = frame.code
        for output in code.loop(0, self.size**2):
            total = [bias]
            for tap in code.loop(0, 9, carrying=total):
                pixel = self._pixel(frame, patch, output // self.size + tap // 3, output % self.size + tap % 3)
                for step in code.loop(0, self.depth, carrying=total):
                    column = weights.read(strip, tap * self.depth + step, bias.lanes)
                    total[0] = column.multiply_add((pixel + step).load(), total[0])
            (sums + output * self.tile.panel).store(total[0])

    def _finish(self, epilogue: Evaluator, patch: Index, channel: Index, count: int, sums: Pointer) -> None:
        code, width = sums.code, self.stage.target.lanes * (1 if self.stage.weights.is_float else 2)
        image, patch_y, patch_x = unravel(patch, self.grid)
        top, left = patch_y * self.size, patch_x * self.size
        for row in code.loop(0, lesser(self.size, self.y.outputs - top)):
            for column in code.loop(0, lesser(self.size, self.x.outputs - left)):
                for offset in range(0, count, width):
                    total = (sums + (row * self.size + column) * self.tile.panel + offset).load(
                        min(width, count - offset)
                    )
                    epilogue.finish((image, top + row, left + column, channel + offset), total)


@dataclass(frozen=True)
class _Planes:
    """A matrix of patches for each position in a transformed patch."""

    start: Pointer
    stride: int
    width: int

    @classmethod
    def of(cls, frame: Frame, count: int, patches: int, width: int, dtype: np.dtype) -> _Planes:
        """An odd number of cache lines between planes keeps them in different cache sets."""
        line = CACHE_LINE // dtype.itemsize
        stride = round_up(patches * width, 2 * line) + line
        return cls(frame.scratch(count * stride, dtype), stride, width)

    def at(self, plane: Index, patch: Index) -> Pointer:
        return self.start + plane * self.stride + patch * self.width
