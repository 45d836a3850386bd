"""A module's cost as rows: one for each TOSA op, source op or layer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tosakit.compiler.cost import arithmetic
from tosakit.compiler.cost.schedule import Schedule, schedule_of
from tosakit.compiler.cost.traffic import Precision, Traffic, live_bytes, parameter_bytes, traffic_of
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.module import Module

Item = TypeVar("Item")
COUNTS = ("flops", "multiply_adds", "weight_bytes_read", "activation_bytes_read", "bytes_written")


@dataclass(frozen=True)
class Row:
    """What one piece of a model costs in one call. A count is an integer, or a SymPy formula for one.

    `flops` is None when it is unknown. `multiply_adds` are those of matmuls and convolutions alone.
    """

    layer: str
    op: str
    output: str
    flops: Any
    multiply_adds: Any
    weight_bytes_read: Any
    activation_bytes_read: Any
    bytes_written: Any

    @property
    def bytes_read(self) -> Any:
        return self.weight_bytes_read + self.activation_bytes_read

    @property
    def intensity(self) -> Any:
        """FLOPs for each byte read or written. None if they are unknown, or if no byte moves."""
        moved = self.bytes_read + self.bytes_written
        return None if self.flops is None or moved == 0 else self.flops / moved


@dataclass(frozen=True)
class Tally:
    """`live_bytes` has the activations alive at each point where they could be at their peak."""

    rows: tuple[Row, ...]
    parameter_bytes: Any
    peak_activation_bytes: Any
    assumptions: tuple[str, ...]
    live_bytes: tuple[Any, ...] = ()


def total(rows: Sequence[Row], layer: str = "", op: str = "", output: str = "") -> Row:
    """One unknown count makes its sum unknown."""
    columns = ([getattr(row, name) for row in rows] for name in COUNTS)
    return Row(layer, op, output, *(None if None in column else sum(column) for column in columns))


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """In the order in which the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def row_of(runs: Mapping[Op, int], traffic: Traffic, times: int, layer: str, op: str, output: str) -> Row:
    """A kernel with that traffic, launched `times` times. `runs` has its ops, and how often each runs in all."""
    counts = {each: arithmetic.flops(each) for each in runs}
    flops = None if None in counts.values() else sum(runs[each] * (count or 0) for each, count in counts.items())
    multiply_adds = sum(runs[each] * arithmetic.multiply_adds(each) for each in runs)
    moved = (math.ceil(times * count) for count in (traffic.weights_read, traffic.activations_read, traffic.written))
    return Row(layer, op, output, flops, multiply_adds, *moved)


def by_op(module: Module, precision: Precision) -> Tally:
    schedule = schedule_of(module)
    groups = [[op] for op in schedule.times]
    rows = [replace(_row(schedule, group, precision), op=group[0].name) for group in groups]
    return _tally(schedule, groups, rows, precision)


def by_source(module: Module, precision: Precision) -> Tally:
    """A source op is one kernel, or one for each block if it became a loop."""
    schedule = schedule_of(module)
    rows, groups = [], []
    for ops in grouped(schedule.times, lambda op: origin if (origin := op.origin).index >= 0 else op):
        kernels = grouped(ops, lambda op: op.mlir.block)
        parts = [_row(schedule, kernel, precision) for kernel in kernels]
        rows.append(total(parts, parts[0].layer, parts[0].op, _output(ops[-1])))
        groups += kernels
    return _tally(schedule, groups, rows, precision)


def by_layer(module: Module, precision: Precision) -> Tally:
    """Each layer's own source ops, without those of the layers inside it."""
    tally = by_source(module, precision)
    rows = (
        total(parts, parts[0].layer, ", ".join(dict.fromkeys(row.op for row in parts)), parts[-1].output)
        for parts in grouped(tally.rows, lambda row: row.layer)
    )
    return replace(tally, rows=tuple(rows))


def _row(schedule: Schedule, group: Sequence[Op], precision: Precision) -> Row:
    last, origin = group[-1], group[-1].origin
    name = origin.op or last.name
    runs = {op: schedule.times[op] for op in group}
    return row_of(runs, traffic_of(group, precision), schedule.times[last], origin.layer, name, _output(last))


def _output(op: Op) -> str:
    return ", ".join(map(repr, op.results))


def _tally(schedule: Schedule, groups: Sequence[Sequence[Op]], rows: Sequence[Row], precision: Precision) -> Tally:
    parameters = math.ceil(parameter_bytes(schedule.times, precision))
    alive = tuple(map(math.ceil, live_bytes(schedule, groups, precision)))
    return Tally(tuple(rows), parameters, max(alive), tuple(dict.fromkeys(schedule.assumptions)), alive)
