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
    """Runs of equal blocks, the one that saves the most nodes first. Only a run's first block may hold another run.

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

    crossing = np.zeros(len(kinds) + 1, np.int64)  # how many edges pass in front of each node
    for position, read in enumerate(sources):
        for source in read:
            crossing[source + 1 : position + 1] += 1
    found: list[Repeat] = []
    while runs := [run for run in runs if _saved(*run) >= _FEWEST_FOLDED]:
        start, end, length = max(runs, key=lambda run: _saved(*run))
        count, slack = divmod(end - start, length)
        start = min(range(start + slack, start - 1, -1), key=lambda at: crossing[at + length])  # a block's real start
        end, lead = start + count * length, slice(start - length, start)  # a block that reads from elsewhere
        is_free = lead.start >= 0 and not any(at + size < end and lead.start < at + size * n for at, size, n in found)
        if is_free and (labels[lead] == labels[start : start + length]).all():
            earlier, later = links[lead], links[start : start + length]
            if ((earlier < lead.start) | (earlier + length == later)).all():
                start, count = lead.start, count + 1
        found.append(Repeat(start, length, count))
        runs = [(*span, size) for a, b, size in runs for span in ((a, min(b, start + length)), (max(a, end), b))]
    return found


def _saved(start: int, end: int, length: int) -> int:
    return ((end - start) // length - 1) * length
