"""Sharing measured time out among the steps of a program."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from tosakit.compiler.cost.program import Step
from tosakit.compiler.cost.rows import grouped

Samples = Mapping[str, Sequence[float]]


def seconds_by_step(steps: Sequence[Step], calls: int, durations: Samples, waits: Samples, end: str) -> list[float]:
    """The mean time of each step in one call, from each export's launches in order over `calls` calls.

    A run of fills and copies shares, by size, the wait before the dispatch that follows it, or before `end`.
    """
    seconds = [0.0] * len(steps)
    waited: dict[int, float] = {}
    dispatches = [position for position, step in enumerate(steps) if step.is_dispatch]
    for positions in grouped(dispatches, lambda position: steps[position].row.op):
        name, times = steps[positions[0]].row.op, [steps[position].times for position in positions]
        for position, spent in zip(positions, _shared(durations.get(name, ()), calls, times), strict=True):
            seconds[position] = spent
        waited.update(zip(positions, _shared(waits.get(name, ()), calls, times), strict=True))
    waited[len(steps)] = _shared(waits.get(end, ()), calls, [1])[0]

    for previous, following in zip([-1, *dispatches], [*dispatches, len(steps)], strict=True):
        sizes = {position: steps[position].row.bytes_written for position in range(previous + 1, following)}
        for position, size in sizes.items():
            seconds[position] = waited[following] * size / max(sum(sizes.values()), 1)
    return seconds


def _shared(samples: Sequence[float], calls: int, times: Sequence[int]) -> list[float]:
    """Equal layers share an export, and its launches tell them apart by order. In a loop they get equal shares."""
    if len(samples) == calls * len(times) and set(times) == {1}:
        return [statistics.fmean(samples[turn :: len(times)]) for turn in range(len(times))]
    return [sum(samples) / calls * count / max(sum(times), 1) for count in times]
