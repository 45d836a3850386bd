"""Finding the blocks that a network repeats."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_LONGEST_BLOCK = 1000
_FEWEST_FOLDED = 3  # nodes; fewer are no easier to read as one
_SOURCES_COMPARED = 3


class Repeat(NamedTuple):
    """The `length` nodes from `start` occur so many `times` in a row."""

    start: int
    length: int
    times: int


def repeats_of(kinds: Sequence[Hashable], sources: Sequence[Sequence[int]]) -> list[Repeat]:
    """Runs of equal blocks that do not overlap.

    Two nodes are equal if they are of one kind, and read either the same nodes, such as a mask, or nodes that lie as
    far back. The first block of a run may read from anywhere before it.
    """
    codes: dict[Hashable, int] = {}
    labels = np.array(
        [codes.setdefault((kind, len(read)), len(codes)) for kind, read in zip(kinds, sources, strict=True)]
    )
    padded = [[*read, *[-1] * _SOURCES_COMPARED][:_SOURCES_COMPARED] for read in sources]
    links = np.array(padded, np.int64).reshape(-1, _SOURCES_COMPARED)
    runs = []
    for length in range(1, min(len(kinds) // 2, _LONGEST_BLOCK) + 1):
        earlier, later = links[:-length], links[length:]
        alike = (labels[:-length] == labels[length:]) & ((earlier == later) | (earlier + length == later)).all(1)
        edges = np.flatnonzero(np.diff(alike, prepend=False, append=False)).reshape(-1, 2)
        runs += [(start, end + length, length) for start, end in edges[edges[:, 1] - edges[:, 0] >= length].tolist()]

    live = _live_values(sources)

    def blocks_in(start: int, end: int, length: int) -> Repeat:
        """Blocks begin and end where the fewest values pass, so that no fold cuts through a residual branch."""
        start = min(
            range(start, start + length), key=lambda at: (live[at + length], (at - start) > (end - start) % length)
        )
        times, growth = (end - start) // length, live[start + length] - live[start]
        while times > 1 and live[start + times * length] - live[start + (times - 1) * length] > max(growth, 0):
            times -= 1
        return Repeat(start, length, times)

    found: list[Repeat] = []
    while runs := [run for run in runs if run[1] - run[0] >= 2 * run[2] and _folded(blocks_in(*run)) >= _FEWEST_FOLDED]:
        # Many short blocks say more about a network than two long ones that hold them.
        start, length, times = max(
            (blocks_in(*run) for run in runs), key=lambda run: _folded(run) * (run.times - 1) ** 2
        )
        end, lead = start + times * length, slice(start - length, start)  # a block that reads from elsewhere
        is_free = lead.start >= 0 and not any(at < end and lead.start < at + size * n for at, size, n in found)
        if is_free and (labels[lead] == labels[start : start + length]).all():
            earlier, later = links[lead], links[start : start + length]
            if ((earlier < lead.start) | (earlier + length == later)).all():
                start, times = lead.start, times + 1
        found.append(Repeat(start, length, times))
        runs = [(low, high, size) for a, b, size in runs for low, high in ((a, min(b, start)), (max(a, end), b))]
    return found


def _live_values(sources: Sequence[Sequence[int]]) -> list[int]:
    """How many earlier nodes are still to be read, in front of each node and after the last."""
    last_reader = {source: position for position, read in enumerate(sources) for source in read}
    changes = np.zeros(len(sources) + 1, np.int64)
    for source, position in last_reader.items():
        if source < position:
            changes[source + 1] += 1
            changes[position + 1] -= 1
    return list(changes.cumsum().tolist())


def _folded(repeat: Repeat) -> int:
    return (repeat.times - 1) * repeat.length
