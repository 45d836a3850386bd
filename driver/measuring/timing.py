"""Timing several functions so that a change in the machine's load falls on all of them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tosakit.runtime.base.errors import Error

Result = TypeVar("Result")

_ROUNDS = 10
_FEWEST_ROUNDS = 3
_PARKING_SECONDS = 0.01  # lets one engine's spinning workers go to sleep before the next is timed


@dataclass(frozen=True)
class Timing:
    """Seconds a call. `rounds` has the median of each round, and the rounds of timings taken together pair up."""

    rounds: tuple[float, ...]
    calls: int

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """The interquartile range of the rounds."""
        first, _, third = statistics.quantiles(self.rounds, n=4, method="inclusive")
        return third - first

    def ratio_to(self, other: Timing) -> float:
        return statistics.median(ours / theirs for ours, theirs in zip(self.rounds, other.rounds, strict=True))


def restarting(run: Callable[..., Result], reset: Callable[[], object]) -> Callable[..., Result]:
    """For calls that we make up or repeat: a language model starts a new text whenever its cache is full."""

    def call(*arrays: object) -> Result:
        try:
            return run(*arrays)
        except Error:
            reset()
            return run(*arrays)

    return call


def interleave(functions: Sequence[Callable[[], object]], seconds: float = 2.0) -> list[Timing]:
    """Warm each function up, then run them in turns for about `seconds` in all."""
    turn = seconds / (_ROUNDS + 1) / len(functions)
    for function in functions:
        function()
        _samples(function, turn)
    deadline = time.perf_counter() + seconds
    rounds: list[list[list[float]]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _ROUNDS and time.perf_counter() < deadline):
        order = 1 if len(rounds) % 2 == 0 else -1  # nobody always goes first
        rounds.append([_samples(function, turn) for function in functions[::order]][::order])
    return [Timing(tuple(map(statistics.median, turns)), sum(map(len, turns))) for turns in zip(*rounds, strict=True)]


def _samples(function: Callable[[], object], seconds: float) -> list[float]:
    time.sleep(_PARKING_SECONDS)
    samples: list[float] = []
    clock = time.perf_counter
    now = clock()
    deadline = now + seconds
    while now < deadline or not samples:
        start = clock()
        function()
        now = clock()
        samples.append(now - start)
    return samples
