"""The fast Fourier transform of each row, for a length with small prime factors.

A row is a grid. Its columns are transformed, multiplied by twiddle factors and transposed, and then transformed again.
A vector spans neighbouring columns, so no butterfly crosses lanes. An even number of real samples is transformed as
half as many complex ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.expression import Expression
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import Index, Pointer, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.lowerings.fourier import roots_of_unity
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import Array

_LARGEST_RADIX = 10  # a larger butterfly spills more than another pass costs


@dataclass(frozen=True)
class _Complex:
    real: Value
    imag: Value

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def map(self, function: Callable[[Value], Value]) -> _Complex:
        return _Complex(function(self.real), function(self.imag))

    def conjugate(self) -> _Complex:
        return _Complex(self.real, self.imag.apply("fneg"))

    def turned(self) -> _Complex:
        """Times -i."""
        return _Complex(self.imag, self.real.apply("fneg"))

    def times(self, real: Value | float, imag: Value | float) -> _Complex:
        a, b = self.real, self.imag
        return _Complex(a.multiply_add(real, (b * imag).apply("fneg")), a.multiply_add(imag, b * real))

    def scaled(self, factor: float) -> _Complex:
        return _Complex(self.real * factor, self.imag * factor)

    def plus(self, other: _Complex, factor: float) -> _Complex:
        return _Complex(other.real.multiply_add(factor, self.real), other.imag.multiply_add(factor, self.imag))


@dataclass(frozen=True)
class _Array:
    """Complex numbers in memory. `step` elements lie between two positions."""

    real: Pointer
    imag: Pointer
    lanes: int
    step: int = 1

    def __getitem__(self, position: Index) -> _Complex:
        return _Complex(*((part + position * self.step).load(self.lanes) for part in (self.real, self.imag)))

    def __setitem__(self, position: Index, z: _Complex) -> None:
        (self.real + position * self.step).store(z.real)
        (self.imag + position * self.step).store(z.imag)


_Load = Callable[[Index], _Complex]
_Store = Callable[[Index, _Complex], None]


class Fourier(Stage):
    """An item is a row."""

    name = "fft"

    def __init__(self, op: Op, options: Options) -> None:
        real, self.imag = op.results
        super().__init__([op], real, Expression([], real, real.shape, seed=real), options)
        self.parts = list(map(View.channels_last, op.operands))
        (self.rows, length), self.bins, self.dtype = op.operands[0].shape, real.shape[1], real.dtype
        self.is_packed = len(self.parts) == 1 and length % 2 == 0
        self.points = length // 2 if self.is_packed else length
        self.height, self.width, self.lanes = _grid(self.points, max(self.target.lanes * 4 // self.dtype.itemsize, 1))

    @property
    def outputs(self) -> list[Tensor]:
        return [self.output, self.imag]

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(part, None) for part in self.parts]

    def program(self) -> Program:
        return Program(self.rows, self.rows * 3 * self.points * math.log2(self.points) / self.lanes, self._emit)

    def _emit(self, frame: Frame, row: Index) -> None:
        code, height, width, lanes = frame.code, self.height, self.width, self.lanes
        real, imag = (frame.address(View.whole(y), (row, 0)) for y in self.outputs)
        result, grid = _Array(real, imag, lanes), self._scratch(frame, self.points)
        spectrum = result if len(self.parts) == 2 else self._scratch(frame, self.points + 1)
        strips = [self._strip(frame) for _ in range(2)]
        twiddles = self._table(frame, np.outer(np.arange(height), np.arange(width)), self.points, lanes)
        samples = self._samples(frame, row)

        def first_transform(column: Index) -> None:
            def store(k: Index, z: _Complex) -> None:
                factor = twiddles[k * width + column]
                grid[k * width + column] = z.times(factor.real, factor.imag)

            self._columns(frame, height, lambda j: samples(j * width + column), store, strips)

        def second_transform(top: Index) -> None:
            for left, _ in code.overlapping_spans(width, lanes):
                block = [grid[(top + i) * width + left] for i in range(lanes)]
                columns = (_transposed(part) for part in ([z.real for z in block], [z.imag for z in block]))
                for i, z in enumerate(map(_Complex, *columns)):
                    strips[1][left + i] = z
            self._columns(
                frame, width, strips[1].__getitem__, lambda k, z: spectrum.__setitem__(k * height + top, z), strips
            )

        for column, _ in code.overlapping_spans(width, lanes):
            first_transform(column)
        for top, _ in code.overlapping_spans(height, lanes):
            second_transform(top)
        if self.is_packed:
            self._unpack(frame, spectrum, result)
        elif spectrum is not result:
            for k, _ in code.overlapping_spans(self.bins, lanes):
                result[k] = spectrum[k]

    def _samples(self, frame: Frame, row: Index) -> _Load:
        parts, lanes = list(map(frame.placed, self.parts)), self.lanes

        def load(position: Index) -> _Complex:
            if self.is_packed:
                pairs = frame.load(parts[0], (row, position * 2), 2 * lanes)
                return _Complex(pairs.shuffle(range(0, 2 * lanes, 2)), pairs.shuffle(range(1, 2 * lanes, 2)))
            real, *imag = (frame.load(part, (row, position), lanes) for part in parts)
            return _Complex(real, imag[0] if imag else real.like(0))

        return load

    def _columns(self, frame: Frame, count: int, load: _Load, store: _Store, strips: Sequence[_Array]) -> None:
        """Stockham's passes, which need no reordering, to and fro between two strips. The first writes to the first."""
        radices, done = _radices(count), 1
        for number, radix in enumerate(radices):
            source = strips[(number + 1) % 2].__getitem__ if number else load
            target = strips[number % 2].__setitem__ if number + 1 < len(radices) else store
            turns = self._table(frame, np.outer(np.arange(done), np.arange(radix)), done * radix, 1)
            for k in frame.code.loop(0, done):
                for group in frame.code.loop(0, count // (done * radix)):
                    terms = [source(group * done + k + i * (count // radix)) for i in range(radix)]
                    for i in range(1, radix if number else 0):
                        factor = turns[k * radix + i]
                        terms[i] = terms[i].times(factor.real, factor.imag)
                    for i, z in enumerate(_butterfly(terms)):
                        target(group * (done * radix) + k + i * done, z)
            done *= radix

    def _unpack(self, frame: Frame, packed: _Array, result: _Array) -> None:
        """Bins `k` and `n - k` of the packed transform give those of the even samples and of the odd ones."""
        points, lanes = self.points, self.lanes
        (packed.real + points).store(packed.real.load())
        (packed.imag + points).store(packed.imag.load())
        turns = self._table(frame, np.arange(points // 2 + 1), 2 * points, lanes)

        def flipped(z: _Complex) -> _Complex:
            return z.map(lambda part: part.shuffle(range(lanes - 1, -1, -1))).conjugate()

        for k, _ in frame.code.overlapping_spans(points // 2 + 1, lanes):
            mirror, factor = points - (lanes - 1) - k, turns[k]
            a, b = (z.scaled(0.5) for z in (packed[k], flipped(packed[mirror])))
            even, odd = a + b, (a - b).turned().times(factor.real, factor.imag)
            result[k], result[mirror] = even + odd, flipped(even - odd)

    def _scratch(self, frame: Frame, count: int) -> _Array:
        return _Array(frame.scratch(count, self.dtype), frame.scratch(count, self.dtype), self.lanes)

    def _strip(self, frame: Frame) -> _Array:
        """A vector for each point of a column, with its two parts side by side."""
        start = frame.scratch(2 * self.lanes * max(self.height, self.width), self.dtype)
        return _Array(start, start + self.lanes, self.lanes, 2 * self.lanes)

    def _table(self, frame: Frame, powers: Array, length: int, lanes: int) -> _Array:
        real, imag = (frame.copy_of(part.astype(self.dtype).ravel()) for part in roots_of_unity(powers, length))
        return _Array(real, imag, lanes)


def _grid(points: int, most_lanes: int) -> tuple[int, int, int]:
    """The height, the width and the lanes that need the fewest vectors in all the passes."""

    def with_lanes(height: int) -> tuple[int, int, int]:
        return height, points // height, 1 << min(most_lanes, height, points // height).bit_length() - 1

    def cost(grid: tuple[int, int, int]) -> tuple[int, int]:
        height, width, lanes = grid
        sides = ((height, width), (width, height))
        return sum((len(_radices(a)) + 1) * a * -(-b // lanes) for a, b in sides), abs(height - width)

    heights = [n for n in range(2, math.isqrt(points) + 1) if points % n == 0] or [1]
    return min(map(with_lanes, heights), key=cost)


@functools.cache
def _radices(count: int) -> tuple[int, ...]:
    """As few passes as there can be, and those alike."""
    firsts = [radix for radix in range(2, min(count, _LARGEST_RADIX + 1)) if count % radix == 0]
    if count <= _LARGEST_RADIX or (smallest := _least_factor(count)) == count:
        return (count,)
    return min(((radix, *_radices(count // radix)) for radix in firsts or [smallest]), key=lambda x: (len(x), sum(x)))


def _least_factor(count: int) -> int:
    return next((factor for factor in range(2, math.isqrt(count) + 1) if count % factor == 0), count)


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """The transform of a few points, in registers."""
    count, factor = len(x), _least_factor(len(x))
    if count <= 2:
        return [x[0] + x[1], x[0] - x[1]] if count == 2 else list(x)
    if factor == count:
        return _odd_butterfly(x)
    parts = [_butterfly(x[start::factor]) for start in range(factor)]
    columns = [
        _butterfly([_rotated(z, i * k, count) for i, z in enumerate(zs)])
        for k, zs in enumerate(zip(*parts, strict=True))
    ]
    return [column[i] for i in range(factor) for column in columns]


def _odd_butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """Points equally far from the two ends share a cosine, and a sine but for its sign."""
    count, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
    y = [sum(sums, x[0])] * count
    for k in half:
        cosines, sines = (part.tolist() for part in roots_of_unity(np.array(half) * k, count))
        even, odd = x[0], differences[0].scaled(sines[0])
        for z, cosine in zip(sums, cosines, strict=True):
            even = even.plus(z, cosine)
        for z, sine in zip(differences[1:], sines[1:], strict=True):
            odd = odd.plus(z, sine)
        y[k], y[-k] = even - odd.turned(), even + odd.turned()
    return y


def _rotated(z: _Complex, power: int, count: int) -> _Complex:
    if 4 * power in (0, count):
        return z.turned() if power else z
    return z.times(*map(float, roots_of_unity(np.array(power), count)))


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """Of a square. Each step exchanges one bit of the row's number with that bit of the lane's."""
    rows, lanes = list(rows), len(rows)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        for top in (top for top in range(lanes) if not top & bit):
            a, b = rows[top], rows[top + bit]
            rows[top], rows[top + bit] = a.shuffle(low, b), a.shuffle(high, b)
    return rows
