"""3×3 convolutions by Winograd's F(m×m, 3×3), which needs 2.25 (m = 2) or 4 (m = 4) times fewer multiplications."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Evaluator
from tosakit.compiler.cpu.codegen.frame import Frame, ceil_div, round_up
from tosakit.compiler.cpu.codegen.pool import Packing
from tosakit.compiler.cpu.codegen.value import F32, I8, Index, Pointer, Value, lesser, share, unravel
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.gemm import Tile, choose_dot, ranked_tiles
from tosakit.compiler.cpu.kernels.geometry import Axis
from tosakit.compiler.cpu.kernels.stage import Program, Stage
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa.types import Array

# The points of interpolation are 0, infinity, and plus and minus each of these. Points near 1 keep
# the transforms well conditioned: these err less than the textbook's 1 and 2, and are exact in binary.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_MEMORY_BYTES_PER_CYCLE = 6


def winograd_programs(stage: Stage, source: View, y: Axis, x: Axis, weights: Weights) -> list[Program]:
    suits = all((axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in (y, x))
    if not suits or not weights.is_float or source.shape[3] < stage.machine.lanes:
        return []
    return [_Winograd(stage, source, y, x, weights, size).program() for size in _POINTS]


def _filter_transform(size: int) -> Array:
    points = [0.0, *(sign * point for point in _POINTS[size] for sign in (1, -1))]
    scales = [np.prod([point - other for other in points if other != point]) for point in points]
    rows = [np.array([1, point, point**2]) / scale for point, scale in zip(points, scales, strict=True)]
    return np.array([*rows, [0, 0, 1]])


def _input_transform(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    p, q = _POINTS[4]

    def outer(low: Value, middle: Value, high: Value) -> Value:
        return low.multiply_add((p * q) ** 2, middle.multiply_add(-(p * p + q * q), high))

    def pair(point: float, other: float) -> list[Value]:
        even, odd = d[2].multiply_add(-other * other, d[4]), d[1].multiply_add(-other * other, d[3])
        return [odd.multiply_add(point, even), odd.multiply_add(-point, even)]

    return [outer(d[0], d[2], d[4]), *pair(p, q), *pair(q, p), outer(d[1], d[3], d[5])]


def _output_transform(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    p, q = _POINTS[4]
    even_p, odd_p, even_q, odd_q = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_p + even_q,
        odd_p.multiply_add(p, odd_q * q),
        even_p.multiply_add(p**2, even_q * q**2),
        odd_p.multiply_add(p**3, odd_q.multiply_add(q**3, m[5])),
    ]


@dataclass
class _Winograd:
    """An item transforms a block of patches, and takes them through one of the groups of panels."""

    stage: Stage
    source: View
    y: Axis
    x: Axis
    weights: Weights
    size: int

    def __post_init__(self) -> None:
        machine, threads = self.stage.machine, self.stage.options.threads
        self.span = self.size + 2
        self.planes = self.span**2
        self.depth, self.channels = self.source.shape[3], self.stage.domain[3]
        self.grid = (self.source.shape[0], ceil_div(self.y.outputs, self.size), ceil_div(self.x.outputs, self.size))
        self.patches = int(np.prod(self.grid))
        self.weight_bytes = 4 * self.planes * self.depth * self.channels
        fitting = machine.l2_bytes // 3 // (4 * self.planes * self.depth)
        blocks = max(round(self.patches / max(fitting, 48 if self.weight_bytes > machine.l2_bytes * 2 else 12)), 1)
        self.groups = threads if blocks < threads and self.channels >= 4 * threads * machine.lanes else 1
        blocks = round_up(blocks, threads // self.groups)
        self.block, self.tile = min(self._blockings(blocks), key=lambda choice: self._product_cycles(*choice))
        self.blocks = ceil_div(self.patches, self.block)

    def _blockings(self, blocks: int) -> list[tuple[int, Tile]]:
        least = ceil_div(self.patches, blocks)
        tiles = ranked_tiles(self.stage.machine, choose_dot(self.stage.machine, F32), least, self.channels)
        return [(min(round_up(least, tile.rows), self.patches), tile) for tile in tiles]

    def _product_cycles(self, block: int, tile: Tile) -> float:
        return ceil_div(self.patches, block) * self.planes * (self.depth + 3) * tile.cycles(block, self.channels)

    def program(self) -> Program:
        lanes = self.stage.machine.lanes
        transforms = self.patches * self.planes * 4 * (self.depth * self.groups + self.channels) / lanes
        # Memory is slow, and shared by all threads.
        streaming = self.weight_bytes / _MEMORY_BYTES_PER_CYCLE * self.stage.options.threads**0.5
        product = self._product_cycles(self.block, self.tile)
        cycles = max(product, streaming) + streaming / 2 + transforms
        return Program(
            self.blocks * self.groups, cycles, self.emit, f"winograd {self.size} {self.tile} in {self.block}"
        )

    @property
    def _packed_size(self) -> int:
        return round_up(self.channels, self.stage.machine.lanes) * self.planes * self.depth

    def _packed_weights(self) -> Array:
        transform = _filter_transform(self.size)
        both_axes = np.kron(transform, transform)
        packed = np.zeros(self._packed_size, np.float32)
        for start in range(0, self.channels, self.tile.panel):
            taps = self.weights.ohwi[start : start + self.tile.panel].reshape(-1, 9, self.depth)
            panel = self.tile.pack(both_axes @ taps)
            packed[start * self.planes * self.depth :][: panel.size] = panel
        return packed

    def emit(self, frame: Frame, item: Index) -> None:
        code, tile, lanes, depth = frame.code, self.tile, frame.machine.lanes, self.depth
        block, group = unravel(item, (self.blocks, self.groups))
        first = lesser(block * self.block, self.patches - self.block)
        # An odd number of cache lines between planes keeps them in different cache sets.
        plane, product_plane = (round_up(self.block * width, 32) + 16 for width in (depth, tile.panel))
        inputs, products = frame.scratch(self.planes * plane, F32), frame.scratch(self.planes * product_plane, F32)
        halfway = frame.scratch(self.planes * max(depth, tile.panel), F32)
        source = self.source
        for patch in code.loop(0, self.block):
            self._transform_inputs(frame, source, first + patch, halfway, inputs + patch * depth, plane)

        layout = "winograd", self.size, tile.panel
        weights = frame.packed(Packing(self.weights.ohwi, layout, self._packed_size, F32, self._packed_weights))
        bias = frame.constant(np.pad(self.weights.bias, (0, -self.channels % lanes)))
        epilogue = Evaluator(frame, self.stage.expression, self.stage.domain, self.stage.destination)
        panels, tiles = ceil_div(self.channels, tile.panel), ceil_div(self.block, tile.rows)
        for panel, count in tile.panels(code, *share(group, self.groups, panels), self.channels):
            vectors = ceil_div(count, lanes)
            for index in code.loop(0, self.planes):
                packed = weights + panel * (tile.panel * self.planes * depth) + index * (depth * vectors * lanes)
                step_bytes = ceil_div(4 * vectors * lanes, tiles)
                for number, patch in tile.starts(code, 0, tiles, self.block):
                    totals = [code.constant(0, F32, lanes)] * (vectors * tile.rows)
                    rows = [inputs + index * plane + (patch + p) * depth for p in range(tile.rows)]
                    ahead = (packed + depth * vectors * lanes).cast(I8) + number * (depth * step_bytes), step_bytes
                    is_large = self.weight_bytes > frame.machine.l2_bytes // 2
                    tile.accumulate(totals, rows, packed, depth, prefetch=ahead if is_large else None)
                    for i, total in enumerate(totals):
                        (
                            products + index * product_plane + (patch + i // vectors) * tile.panel + i % vectors * lanes
                        ).store(total)
            for patch in code.loop(0, self.block):
                for offset, width in code.spans(count, lanes):
                    channel, sums = panel * tile.panel + offset, products + patch * tile.panel + offset
                    for column in code.loop(0, self.span):
                        values = [
                            (sums + (column + i * self.span) * product_plane).load(lanes) for i in range(self.span)
                        ]
                        for i, value in enumerate(_output_transform(values)):
                            (halfway + (column + i * self.span) * lanes).store(value)
                    self._finish(epilogue, first + patch, channel, halfway, (bias + channel).load(lanes), width)

    def _transform_inputs(
        self, frame: Frame, source: View, patch: Index, halfway: Pointer, target: Pointer, plane: int
    ) -> None:
        code, span, depth, lanes = frame.code, self.span, self.depth, frame.machine.lanes
        image, patch_y, patch_x = unravel(patch, self.grid)
        zeros = frame.constant(np.zeros(depth, np.float32))
        for column in code.loop(0, span):
            left = code.index(self.x.source(patch_x * self.size, column))
            tops = [code.index(self.y.source(patch_y * self.size, row)) for row in range(span)]
            checks = [top.within(self.y.size) & left.within(self.x.size) for top in tops]
            pixels = [
                frame.address(source, (image, top, left, 0)).where(ok, zeros)
                for top, ok in zip(tops, checks, strict=True)
            ]
            for channel, _ in code.overlapping_spans(depth, lanes):
                for i, value in enumerate(_input_transform([(pixel + channel).load(lanes) for pixel in pixels])):
                    (halfway + (column + i * span) * depth + channel).store(value)
        for row in code.loop(0, span):
            for channel, _ in code.overlapping_spans(depth, lanes):
                values = [(halfway + (row * span + column) * depth + channel).load(lanes) for column in range(span)]
                for column, value in enumerate(_input_transform(values)):
                    (target + (row * span + column) * plane + channel).store(value)

    def _finish(
        self, epilogue: Evaluator, patch: Index, channel: Index, halfway: Pointer, bias: Value, width: int
    ) -> None:
        code = halfway.code
        image, patch_y, patch_x = unravel(patch, self.grid)
        top, left = patch_y * self.size, patch_x * self.size
        for row in code.loop(0, lesser(self.size, self.y.outputs - top)):
            values = [
                (halfway + (row * self.span + column) * bias.lanes).load(bias.lanes) for column in range(self.span)
            ]
            for column, value in enumerate(_output_transform(values)):
                with code.when(code.index(left + column) < self.x.outputs):
                    epilogue.finish((image, top + row, left + column, channel), (value + bias).shuffle(range(width)))
