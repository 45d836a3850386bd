"""The largest elements of each row, in order: by a heap where they are few, and by a radix sort where they are many."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.code import Code
from tosakit.compiler.cpu.codegen.expression import Expression
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import I32, I64, Index, Pointer, Value
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.stage import Options, Program, Rows, Stage
from tosakit.compiler.tosa import Op, Tensor

_DIGITS = 256
_Keys = Callable[[Index, int], Value]  # those of some lanes from a column


class TopK(Stage):
    """An item is a row. It orders the positions by integer keys, and then fetches the values."""

    name = "top_k"

    def __init__(self, op: Op, options: Options) -> None:
        values, self.positions = op.results
        super().__init__([op], values, Expression([], values, values.shape, seed=values), options)
        self.source = View.of(op.operands[0])
        (self.rows, self.size), self.count = self.source.shape, values.shape[1]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.output, self.positions]

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.source, None)]

    @property
    def _heap_cycles(self) -> float:
        """For elements in random order, of which ever fewer displace one."""
        entries = self.count * (2 + math.log(self.size / self.count))
        return self.size / 2 + entries * 12 * self.count.bit_length()

    @property
    def _radix_cycles(self) -> float:
        return self.source.dtype.itemsize * (6 * self.size + 2 * _DIGITS)

    def program(self) -> Program:
        return Program(self.rows, self.rows * min(self._heap_cycles, self._radix_cycles), self._emit)

    def _emit(self, frame: Frame, row: Index) -> None:
        source = frame.placed(self.source)

        def keys(column: Index, lanes: int) -> Value:
            return _key(frame.load(source, (row, column), lanes).broadcast(lanes))

        order = (self._by_heap if self._heap_cycles < self._radix_cycles else self._by_radix)(frame, keys)
        for column in frame.code.loop(0, self.count):
            position = (order + column).load()
            frame.store(View.whole(self.positions), (row, column), position)
            frame.store(self.destination, (row, column), frame.load(source, (row, frame.code.index(position)), 1))

    def _entries(self, frame: Frame, count: int) -> _Entries:
        return _Entries(frame.scratch(count, np.dtype(f"i{self.source.dtype.itemsize}")), frame.scratch(count, I32))

    def _by_heap(self, frame: Frame, keys: _Keys) -> Pointer:
        """The heap's root is the worst entry so far, so one comparison turns a whole vector away."""
        code, count, heap = frame.code, self.count, self._entries(frame, self.count)
        for done in code.loop(0, count):
            column = count - 1 - done
            _sink(code, heap, (keys(column, 1), code.index(column).convert(I32)), column, count, count)
        for start, lanes in code.spans(self.size - count, 2 * frame.target.lanes):
            with code.when((keys(start + count, lanes) > heap.keys.load()).any()):
                for column in code.loop(start + count, start + count + lanes):
                    key = keys(column, 1)
                    with code.when(key > heap.keys.load()):
                        _sink(code, heap, (key, code.index(column).convert(I32)), 0, count, count)
        for done in code.loop(0, count - 1):
            last = count - 1 - done
            entry, heap[last] = heap[last], heap[0]
            _sink(code, heap, entry, 0, last, count)
        return heap.positions

    def _by_radix(self, frame: Frame, keys: _Keys) -> Pointer:
        """A byte at a time from the lowest, back and forth between the halves of one buffer. Each pass is stable."""
        code, size, entries = frame.code, self.size, self._entries(frame, 2 * self.size)
        starts, passes = frame.scratch(_DIGITS, I32), self.source.dtype.itemsize
        for column in code.loop(0, size):  # as unsigned numbers, these rise where the keys fall
            entries[column] = keys(column, 1) ^ np.iinfo(entries.keys.dtype).max, code.index(column).convert(I32)
        for number in map(code.index, code.loop(0, passes)):
            source, target = (number & 1) * size, (number + 1 & 1) * size

            def start_of(key: Value, number: Value = number) -> Pointer:
                return starts + code.index(key.convert(I64) >> (number * 8).convert(I64) & (_DIGITS - 1))

            for digit, lanes in code.spans(_DIGITS, frame.target.lanes):
                (starts + digit).store(code.constant(0, I32, lanes))
            for column in code.loop(0, size):
                counter = start_of((entries.keys + source + column).load())
                counter.store(counter.load() + 1)
            before = [code.constant(0, I32)]
            for digit in code.loop(0, _DIGITS, carrying=before):
                held = (starts + digit).load()
                (starts + digit).store(before[0])
                before[0] += held
            for column in code.loop(0, size):
                entry = entries[source + column]
                place = (start := start_of(entry[0])).load()
                start.store(place + 1)
                entries[target + code.index(place)] = entry
        return entries.positions + passes % 2 * size


def _key(x: Value) -> Value:
    """An integer that is ordered as `x` is, with both zeros equal and every NaN the largest."""
    if x.dtype.kind != "f":
        return x
    integer = np.dtype(f"i{x.dtype.itemsize}")
    bits, largest, infinity = x.bitcast(integer), np.iinfo(integer).max, int(np.array(np.inf, x.dtype).view(integer))
    size = bits & largest
    return (size > infinity).select(bits.like(largest), (bits < 0).select(0 - size, size))


@dataclass(frozen=True)
class _Entries:
    """An array of (key, position)."""

    keys: Pointer
    positions: Pointer

    def __getitem__(self, index: Index) -> tuple[Value, Value]:
        return (self.keys + index).load(), (self.positions + index).load()

    def __setitem__(self, index: Index, entry: tuple[Value, Value]) -> None:
        (self.keys + index).store(entry[0])
        (self.positions + index).store(entry[1])


def _is_worse(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    return (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] > b[1]))


def _sink(code: Code, heap: _Entries, entry: tuple[Value, Value], top: Index, size: Index, most: int) -> None:
    """Put `entry` at `top` or below it. A fixed count of steps leaves the CPU no branch to mispredict."""
    hole, last = [code.index(top)], code.index(size - 1)
    for _ in code.loop(0, most.bit_length() - 1, carrying=hole):
        first = hole[0] * 2 + 1
        left, right = first.at_most(last), (first + 1).at_most(last)
        child = _is_worse(heap[right], heap[left]).select(right, left)
        heap[hole[0]] = risen = heap[child]
        hole[0] = ((last >= first) & _is_worse(risen, entry)).select(child, hole[0])
    heap[hole[0]] = entry
