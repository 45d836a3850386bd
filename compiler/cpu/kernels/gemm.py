"""The register tile at the heart of every convolution and matrix product, float and integer alike."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.frame import ceil_div, round_up
from tosakit.compiler.cpu.codegen.value import F32, I8, I16, I32, Index, Pointer, Value, lesser
from tosakit.compiler.cpu.machine import Machine
from tosakit.compiler.tosa.types import Array, DType

_PAIR_INTRINSICS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Dot:
    """How one lane multiplies `group` inputs by as many weights, both of `dtype`, and adds them up."""

    dtype: DType
    group: int = 1
    intrinsic: str | None = None
    input_bias: int = 0  # added to the inputs, for instructions that take them unsigned
    spare_registers: int = 0
    widens_weights: bool = False  # from int8, as they are loaded

    @property
    def stored(self) -> DType:
        return I8 if self.widens_weights else self.dtype

    @property
    def accumulator(self) -> DType:
        return F32 if self.dtype == F32 else I32

    def step(self, total: Value, inputs: Value, weights: Value) -> Value:
        code = total.code
        if self.intrinsic is None:
            if self.dtype == F32:
                return inputs.multiply_add(weights, total)
            products = inputs.convert(I32, unsigned=bool(self.input_bias)) * weights.convert(I32)
            return sum((products.shuffle(range(i, products.lanes, self.group)) for i in range(self.group)), total)
        if self.group == 2:
            return total + code.intrinsic(self.intrinsic, [inputs, weights], I32, total.lanes)
        # Only the first factor may be unsigned on x86, and only the second a single lane on Arm.
        factors = (inputs, weights) if self.input_bias else (weights, inputs)
        return code.intrinsic(self.intrinsic, [total, *factors], I32, total.lanes)


def choose_dot(machine: Machine, dtype: DType, weights_fit_int8: bool = True) -> Dot:
    """Weights with a zero point need nine bits, which rules out the int8 instructions."""
    if dtype == F32:
        return Dot(F32, spare_registers=machine.architecture == "x86_64" and "fma" not in machine.features)
    if weights_fit_int8 and "dotprod" in machine.features:
        return Dot(I8, 4, "aarch64.neon.sdot")
    if weights_fit_int8 and "avx512vnni" in machine.features:
        return Dot(I8, 4, "x86.avx512.vpdpbusd.512", input_bias=128)
    if machine.architecture == "x86_64":
        return Dot(I16, 2, _PAIR_INTRINSICS[machine.lanes], spare_registers=1)
    return Dot(I16)


@dataclass(frozen=True)
class Tile:
    """`rows` pixels by `vectors` vectors of output channels, all held in registers."""

    machine: Machine
    dot: Dot
    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.vectors}"

    @property
    def panel(self) -> int:
        return self.vectors * self.machine.lanes

    def cycles(self, pixels: int, channels: int) -> float:
        """For one step along the depth of a whole product."""
        panels, rest = divmod(ceil_div(channels, self.machine.lanes), self.vectors)
        return ceil_div(pixels, self.rows) * (panels * self._step_cycles(self.vectors) + self._step_cycles(rest))

    def _step_cycles(self, vectors: int) -> float:
        loads, products = self.rows + vectors, self.rows * vectors
        latency = 2 if self.dot.group == 2 else 4.5
        return max(products / 2, loads / 2, 0.8 * self.rows, latency) + 0.08 * loads + 0.05 * vectors if vectors else 0

    def starts(self, code: Code, first: Index, stop: Index, pixels: int) -> Iterator[tuple[Index, Index]]:
        """Each tile's number and first pixel. The last tile overlaps its neighbour, so one size serves."""
        for number in code.loop(first, stop):
            start = number * self.rows
            yield number, lesser(start, pixels - self.rows) if pixels % self.rows else start

    def panels(self, code: Code, first: Index, stop: Index, channels: int) -> Iterator[tuple[Index, int]]:
        """Each panel's number and its count of channels, which is less for the last."""
        whole, rest = divmod(channels, self.panel)
        for number in code.loop(first, lesser(stop, whole)) if whole else ():
            yield number, self.panel
        if rest and isinstance(stop, Value):
            with code.when(stop > whole):
                yield whole, rest
        elif rest:
            yield whole, rest

    def pack(self, weights_nrk: Array) -> Array:
        """Weights `[channels, runs, depth]` in the order that `accumulate` reads them, panel after panel."""
        channels, runs, depth = weights_nrk.shape
        group, lanes = self.dot.group, self.machine.lanes
        steps = ceil_div(depth, group)
        packed = np.zeros(round_up(channels, lanes) * runs * steps * group, self.dot.stored)
        for start in range(0, channels, self.panel):
            panel = weights_nrk[start : start + self.panel]
            width = round_up(len(panel), lanes)
            if depth % group:
                panel = np.pad(panel, [(0, 0), (0, 0), (0, -depth % group)])
            target = packed[start * runs * steps * group :][: width * runs * steps * group]
            grouped = panel.reshape(len(panel), runs, steps, group).transpose(1, 2, 0, 3)
            target.reshape(runs, steps, width, group)[:, :, : len(panel)] = grouped
        return packed

    def accumulate(
        self,
        totals: list[Value],
        inputs: Sequence[Pointer],
        weights: Pointer,
        depth: int,
        stride: int = 1,
        prefetch: tuple[Pointer, int] | None = None,
    ) -> None:
        """Add `depth` inputs of each pixel, `stride` apart, times the packed weights to `totals`, pixel by pixel.

        `prefetch` is where to start fetching, and how many bytes further to go for each step.
        """
        code, dot, lanes = weights.code, self.dot, self.machine.lanes
        vectors, steps = len(totals) // len(inputs), ceil_div(depth, dot.group)
        # Arm multiplies by one lane of a register, so a single load brings the inputs of four steps.
        by_lane = self.machine.architecture == "aarch64" and stride == 1
        unroll = 4 if by_lane or len(totals) < 8 else 2
        # The operands of the shorter side stay in registers while those of the longer pass by.
        pairs = sorted(product(range(len(inputs)), range(vectors)), key=lambda pair: pair[vectors > len(inputs)])
        for first, count in code.spans(steps, steps if steps <= 4 else unroll, totals):
            if prefetch and count > 1:
                (prefetch[0] + first * prefetch[1]).prefetch()
            blocks = [(pixel + first * dot.group).load(count * dot.group) for pixel in inputs] if by_lane else []
            for step in range(count):
                row = weights + (first + step) * (vectors * lanes * dot.group)
                columns: dict[int, Value] = {}
                spreads: dict[int, Value] = {}
                for p, v in pairs:
                    if v not in columns:
                        columns[v] = (row + v * lanes * dot.group).load(lanes * dot.group).convert(dot.dtype)
                    if p not in spreads and by_lane and count > 1:
                        words = blocks[p] if dot.group == 1 else blocks[p].bitcast(I32)
                        spreads[p] = words.shuffle([step] * lanes).bitcast(dot.dtype)
                    elif p not in spreads:
                        spreads[p] = self._spread(inputs[p] + (first + step) * (dot.group * stride))
                    totals[p * vectors + v] = dot.step(totals[p * vectors + v], spreads[p], columns[v])

    def _spread(self, inputs: Pointer) -> Value:
        if self.dot.group == 1:
            return inputs.load().broadcast(self.machine.lanes)
        return inputs.cast(I32).load().broadcast(self.machine.lanes).bitcast(self.dot.dtype)


@functools.lru_cache(maxsize=4096)
def ranked_tiles(machine: Machine, dot: Dot, pixels: int, channels: int) -> list[Tile]:
    """Every tile that fits the registers, the fastest by estimate first."""
    tiles = []
    for rows in range(1, min(pixels, 12) + 1):
        for vectors in range(1, min(ceil_div(channels, machine.lanes), 8) + 1):
            operands = rows + 2 * vectors if machine.architecture == "aarch64" else min(rows, vectors) + 1
            if rows * vectors + operands + dot.spare_registers <= machine.registers and (rows == 1 or vectors <= 4):
                tiles.append(Tile(machine, dot, rows, vectors))
    return sorted(tiles, key=lambda tile: tile.cycles(pixels, channels))
