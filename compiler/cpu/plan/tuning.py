"""Choosing each stage's program by timing the candidates, and remembering the winners for this CPU."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from tosakit.compiler.cpu.kernels.stage import Program, Stage
from tosakit.compiler.cpu.plan.schedule import Phase
from tosakit.compiler.cpu.plan.stopwatch import Stopwatch
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.files import atomic_write, cache_folder

_ROUNDS = 9
_MARGIN = 0.98  # a smaller gain than this is noise, and the estimate's choice stays


class Tuner:
    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._winners: dict[str, str] = {}

    def tune(self, phases: Sequence[Phase]) -> None:
        """The costliest stages come first, since time may run out."""
        places = [(phase, position) for phase in phases for position in range(len(phase.stages))]
        model_bytes = sum(stage.weight_bytes for phase in phases for stage in phase.stages)
        for phase, position in sorted(places, key=lambda place: -place[0].programs[place[1]].cycles):
            stage = phase.stages[position]
            candidates = {program.label: program for program in stage.candidates(by_rows=len(phase.stages) > 1)}
            if len(candidates) < 2:
                continue
            key = _key(stage, list(candidates))
            winner = self._winners.get(key) or _recall(key)
            if winner not in candidates:
                winner = self._fastest(stage, list(candidates.values()), phase, model_bytes)
                if winner is None:
                    continue
                _remember(key, winner)
            self._winners[key] = winner
            phase.use(position, candidates[winner])

    def _fastest(self, stage: Stage, programs: list[Program], phase: Phase, model_bytes: int) -> str | None:
        """None if time runs out. The candidates take turns, so that a busy moment slows them all."""
        watches = []
        for program in programs:
            if time.monotonic() > self._deadline:
                return None
            watches.append(Stopwatch(stage, program, phase.rings, model_bytes))
        rounds: list[list[float]] = []
        while len(rounds) < _ROUNDS and (len(rounds) < 3 or time.monotonic() < self._deadline):
            rounds.append([watch.seconds() for watch in watches])
        threads = stage.options.threads
        scores = [
            statistics.median(seconds) * math.ceil(program.items / threads) / program.items
            for program, seconds in zip(programs, zip(*rounds[1:], strict=True), strict=True)
        ]
        scores[0] *= _MARGIN
        return programs[scores.index(min(scores))].label


def _key(stage: Stage, labels: list[str]) -> str:
    layouts = [(view.shape, view.strides, view.dtype.name) for view, _ in stage.reads]
    facts = (host.identity(), stage.name, layouts, stage.domain, stage.expression.cost, stage.options.threads, labels)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _path(key: str) -> Path | None:
    folder = cache_folder()
    return folder and folder / "tuning" / f"{key}.json"


def _recall(key: str) -> str | None:
    """A damaged entry counts as none."""
    try:
        return str(json.loads(path.read_bytes())["winner"]) if (path := _path(key)) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _remember(key: str, winner: str) -> None:
    if path := _path(key):
        with contextlib.suppress(OSError, FileError):  # a cache that cannot be written only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path, durable=False) as file:
                file.write(json.dumps({"winner": winner}).encode())
