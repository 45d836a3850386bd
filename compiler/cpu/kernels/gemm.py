"""The register tile at the heart of every convolution and matrix product, float and integer alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import product

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.frame import CACHE_LINE, Frame, ceil_div
from tosakit.compiler.cpu.codegen.target import Dot, Target
from tosakit.compiler.cpu.codegen.value import F32, I8, I32, Index, Pointer, Value, lesser
from tosakit.compiler.cpu.codegen.views import View

# One running total loses the low bits of its later terms. A float sum of more terms is made of blocks.
LONG_SUM = 2048
_BLOCK_STEPS = 512
_PACE_BITS = 6


@dataclass(frozen=True)
class Columns:
    """The right side of a product. `read` takes a vector's number and a step, and `unroll` steps share a load.

    With `scale`, which is read in the same way, each `block` of steps is summed first and scaled afterwards.
    `place` gives their address, where they lie in memory as they are read.
    """

    read: Callable[[int, Index], Value]
    unroll: int = 1
    scale: Callable[[int, Index], Value] | None = None
    block: int = 0
    place: Callable[[int, Index], Pointer] | None = None

    def after(self, steps: Index) -> Columns:
        read, place = self.read, self.place
        return Columns(
            lambda vector, step: read(vector, steps + step),
            self.unroll,
            place=(lambda vector, step: place(vector, steps + step)) if place else None,
        )

    @classmethod
    def at(cls, start: Pointer, size: int, step_stride: int, vector_stride: int) -> Columns:
        return cls.placed(lambda vector, step: start + step * step_stride + vector * vector_stride, size)

    @classmethod
    def placed(cls, place: Callable[[int, Index], Pointer], size: int) -> Columns:
        return cls(lambda vector, step: place(vector, step).load(size), place=place)

    @classmethod
    def of(cls, frame: Frame, view: View, corner: Sequence[Index], count: int) -> Columns:
        """`count` columns of a batch of float matrices, where they are."""
        (*batch, row, column), lanes = corner, frame.target.lanes

        def read(vector: int, step: Index) -> Value:
            width = min(lanes, count - vector * lanes)
            return widened(frame.load(view, (*batch, row + step, column + vector * lanes), width).convert(F32), lanes)

        return cls(read)


def widened(x: Value, lanes: int) -> Value:
    """The added lanes repeat the last, since stale bytes could be denormals, which are slow."""
    return x.broadcast(lanes) if x.lanes == 1 else x.shuffle([min(lane, x.lanes - 1) for lane in range(lanes)])


def any_is_not_finite(x: Value) -> Value:
    difference = x - x
    return difference.compare("uno", difference).any()


@dataclass(frozen=True)
class Prefetch:
    """Where to start fetching, and how many bytes further to go for each step."""

    start: Pointer
    pace: float

    def after(self, steps: Index) -> Prefetch:
        distance = (
            steps * math.ceil(self.pace * (1 << _PACE_BITS)) >> _PACE_BITS if self.pace % 1 else steps * int(self.pace)
        )
        return Prefetch(self.start.cast(I8) + distance, self.pace)

    def emit(self, first: Index, count: int) -> None:
        start = self.after(first).start
        for offset in range(0, math.ceil(count * self.pace), CACHE_LINE):
            (start + offset).prefetch()


@dataclass(frozen=True)
class SharedPrefetch(Prefetch):
    """For tiles that take turns, and whose number is known only at run time. `share` is one's pace, in fixed point."""

    share: Value

    @classmethod
    def among(cls, whole: Prefetch, tiles: Value) -> SharedPrefetch:
        return cls(whole.start.cast(I8), whole.pace, (tiles + (math.ceil(whole.pace * (1 << _PACE_BITS)) - 1)) // tiles)

    def after(self, steps: Index) -> SharedPrefetch:
        return replace(self, start=self.start + (self.share * steps >> _PACE_BITS))

    def emit(self, first: Index, count: int) -> None:
        start = self.after(first).start
        for offset in start.code.loop(0, self.share * count >> _PACE_BITS, CACHE_LINE) if start.code.prefetches else ():
            (start + offset).prefetch()


@dataclass(frozen=True)
class Panel:
    """`count` channels, in strips of `lanes`, which lie `spacing` strips apart from the `first` on."""

    first: Index
    count: int
    lanes: int
    spacing: int = 1

    @property
    def vectors(self) -> int:
        return ceil_div(self.count, self.lanes)

    def strip(self, vector: Index) -> Index:
        return self.first + vector * self.spacing

    def channel(self, offset: int = 0) -> Index:
        """For an offset in the panel at which a strip starts."""
        return self.strip(offset // self.lanes) * self.lanes


@dataclass(frozen=True)
class Tile:
    """`rows` pixels by `vectors` vectors of output channels, all held in registers."""

    target: Target
    dot: Dot
    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.vectors}"

    @property
    def panel(self) -> int:
        return self.vectors * self.target.lanes

    def cycles(self, pixels: int, channels: int) -> float:
        """For one step along the depth of a whole product."""
        panels, rest = divmod(ceil_div(channels, self.target.lanes), self.vectors)
        return ceil_div(pixels, self.rows) * (panels * self._step_cycles(self.vectors) + self._step_cycles(rest))

    def _step_cycles(self, vectors: int) -> float:
        loads, products = self.rows + vectors, self.rows * vectors
        slowest = max(products / 2, loads / 2, 0.8 * self.rows, self.dot.latency)
        return slowest + 0.08 * loads + 0.05 * vectors if vectors else 0

    def ready(self, frame: Frame, depth: int) -> AbstractContextManager[Tile]:
        """The tile to `accumulate` with, for runs of `depth` inputs."""
        return nullcontext(self)

    def starts(self, code: Code, first: Index, stop: Index, pixels: int) -> Iterator[tuple[Index, Index]]:
        """Each tile's number and first pixel. The last tile overlaps its neighbour, so one size serves."""
        for number in code.loop(first, stop):
            start = number * self.rows
            yield number, lesser(start, pixels - self.rows) if pixels % self.rows else start

    def panels(self, code: Code, first: Index, stop: Index, channels: int, *, apart: bool = False) -> Iterator[Panel]:
        """The last may have fewer channels.

        With `apart`, each vector of the tile walks through a long stretch of strips by itself. The CPU fetches such
        streams from memory faster than neighbouring strips, with or without our prefetches.
        """
        (whole, rest), lanes = divmod(channels, self.panel), self.target.lanes
        for number in code.loop(first, lesser(stop, whole)) if whole else ():
            yield Panel(number, self.panel, lanes, whole) if apart else Panel(number * self.vectors, self.panel, lanes)
        last = Panel(whole * self.vectors, rest, lanes)
        if rest and isinstance(stop, Value):
            with code.when(stop > whole):
                yield last
        elif rest:
            yield last

    def accumulate(
        self,
        totals: list[Value],
        inputs: Sequence[Pointer],
        columns: Columns,
        depth: int,
        stride: int = 1,
        prefetch: Prefetch | None = None,
        *,
        is_long: bool = False,
    ) -> None:
        """Add `depth` inputs of each pixel, `stride` apart, times the columns to `totals`, pixel by pixel.

        `is_long` says that the whole sum, of which this may be a part, has more than `LONG_SUM` terms.
        """
        code, steps = inputs[0].code, ceil_div(depth, self.dot.group)
        if not (columns.scale or (is_long and self.dot.dtype == F32)):
            self._add_steps(totals, inputs, columns, 0, steps, stride, prefetch)
            return
        vectors, before = len(totals) // len(inputs), list(totals)
        for first, count in code.spans(steps, columns.block or _block_of(steps), totals):
            sums = [code.constant(0, F32, self.target.lanes)] * len(totals)
            self._add_steps(sums, inputs, columns, first, count, stride, prefetch)
            factors = [columns.scale(vector, first) for vector in range(vectors)] if columns.scale else None
            for i, part in enumerate(sums):
                totals[i] = part.multiply_add(factors[i % vectors], totals[i]) if factors else totals[i] + part
        if columns.scale:
            # A sum that waits for its scale may overflow where the product does not. Then each weight is scaled first.
            for _ in code.loop(0, any_is_not_finite(sum(totals[1:], totals[0])), carrying=totals):
                totals[:] = before
                for step in code.loop(0, steps, carrying=totals):
                    scaled = [columns.read(vector, step) * columns.scale(vector, step) for vector in range(vectors)]
                    for i, (pixel, weights) in enumerate(product(inputs, scaled)):
                        totals[i] = weights.multiply_add((pixel + step * stride).load(), totals[i])

    def _add_steps(
        self,
        totals: list[Value],
        inputs: Sequence[Pointer],
        columns: Columns,
        start: Index,
        steps: int,
        stride: int,
        prefetch: Prefetch | None,
    ) -> None:
        code, dot, lanes = inputs[0].code, self.dot, self.target.lanes
        vectors = len(totals) // len(inputs)
        by_lane = self.target.multiplies_by_lane and stride == 1
        # A full tile hides the cost of its loop, and less code compiles sooner.
        unroll = max(4 if by_lane or len(totals) < 8 else 2 if prefetch else 1, columns.unroll)
        # The operands of the shorter side stay in registers while those of the longer pass by.
        pairs = sorted(product(range(len(inputs)), range(vectors)), key=lambda pair: pair[vectors > len(inputs)])
        for done, count in code.spans(steps, steps if steps <= 4 else unroll, totals):
            first = start + done
            if prefetch and count > 1:
                prefetch.emit(first, count)
            blocks = [(pixel + first * dot.group).load(count * dot.group) for pixel in inputs] if by_lane else []
            for step in range(count):
                weights: dict[int, Value] = {}
                spreads: dict[int, Value] = {}
                for p, v in pairs:
                    if v not in weights:
                        weights[v] = columns.read(v, first + step)
                    if p not in spreads and by_lane and count > 1:
                        words = blocks[p] if dot.group == 1 else blocks[p].bitcast(I32)
                        spreads[p] = words.shuffle([step] * lanes).bitcast(dot.dtype)
                    elif p not in spreads:
                        spreads[p] = self._spread(inputs[p] + (first + step) * (dot.group * stride))
                    totals[p * vectors + v] = dot.step(totals[p * vectors + v], spreads[p], weights[v])

    def _spread(self, inputs: Pointer) -> Value:
        if self.dot.group == 1:
            return inputs.load().broadcast(self.target.lanes)
        return inputs.load(self.dot.group).bitcast(I32).broadcast(self.target.lanes).bitcast(self.dot.dtype)


def _block_of(steps: int) -> int:
    """About the square root of a long sum's length. One that divides it saves code for the rest."""
    if steps < 2 * _BLOCK_STEPS:
        return steps
    block = next((size for size in range(_BLOCK_STEPS, _BLOCK_STEPS // 2, -32) if steps % size == 0), _BLOCK_STEPS)
    return block * ceil_div(math.isqrt(steps), _BLOCK_STEPS)


@functools.lru_cache(maxsize=4096)
def ranked_tiles(target: Target, dot: Dot, pixels: int, channels: int) -> list[Tile]:
    """Every tile that fits the registers, the fastest by estimate first."""
    tiles = []
    for rows in range(1, min(pixels, 12) + 1):
        for vectors in range(1, min(ceil_div(channels, target.lanes), 8) + 1):
            operands = rows + 2 * vectors if target.multiplies_by_lane else min(rows, vectors) + 1
            spare = dot.spare_registers + vectors * dot.registers_per_vector
            if rows * vectors + operands + spare <= target.registers and (rows == 1 or vectors <= 4):
                tiles.append(Tile(target, dot, rows, vectors))
    return sorted(tiles, key=lambda tile: tile.cycles(pixels, channels))
