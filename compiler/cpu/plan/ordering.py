"""An order of the stages in which fewer tensors wait in memory at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from tosakit.compiler.cpu.fusion.statements import Control
from tosakit.compiler.cpu.kernels.stage import Stage
from tosakit.compiler.cpu.plan.memory import Lifetime
from tosakit.compiler.tosa import Tensor

_WIDEST_BEAM = 32
_EFFORT = 2_000_000  # the beam narrows for a long run, so that its width times the stages squared stays below this


class _Start(NamedTuple):
    """The first stages of an order, and the bytes that they need at most and at their end."""

    peak: int
    size: int
    order: tuple[int, ...]


def reordered(steps: Sequence[Stage | Control], lives: Mapping[Tensor, Lifetime]) -> list[Stage | Control]:
    """Nothing moves across a jump or a check. A run keeps its order unless another has a lower peak."""
    result: list[Stage | Control] = []
    for _, group in groupby(steps, lambda step: isinstance(step, Stage)):
        run = list(group)
        stages = [step for step in run if isinstance(step, Stage)]
        result += [stages[i] for i in _Run(stages, len(result), lives).best_order()] or run
    return result


class _Run:
    """A set of stages is the bits of an int."""

    def __init__(self, stages: Sequence[Stage], start: int, lives: Mapping[Tensor, Lifetime]) -> None:
        self._steps = range(start, start + len(stages))
        self._needs = list(_predecessors(stages))
        self._touched = [{lives[x] for x in stage.tensors if x in lives} for stage in stages]
        self._users: dict[Lifetime, int] = defaultdict(int)
        for position, touched in enumerate(self._touched):
            for life in touched:
                self._users[life] |= 1 << position

    def best_order(self) -> Sequence[int]:
        count = len(self._needs)
        given = _Start(0, 0, ())
        beam, width = {0: given}, min(max(_EFFORT // max(count, 1) ** 2, 1), _WIDEST_BEAM)
        for step in range(count):
            given = self._after(given, (1 << step) - 1, step)
            longer: dict[int, _Start] = {}
            for done, start in beam.items():
                for stage in (i for i, needs in enumerate(self._needs) if not (done >> i & 1 or needs & ~done)):
                    following = self._after(start, done, stage)
                    longer[done | 1 << stage] = min(following, longer.get(done | 1 << stage, following))
            beam = dict(sorted(longer.items(), key=lambda item: item[1])[:width])
        [best] = beam.values()
        return best.order if best.peak < given.peak else given.order

    def _after(self, start: _Start, done: int, stage: int) -> _Start:
        touched, users = self._touched[stage], self._users
        size = start.size + sum(life.size for life in touched if life.first in self._steps and not users[life] & done)
        rest = ~(done | 1 << stage)
        freed = sum(life.size for life in touched if life.last in self._steps and not users[life] & rest)
        return _Start(max(start.peak, size), size - freed, (*start.order, stage))


def _predecessors(stages: Sequence[Stage]) -> Iterator[int]:
    """A tensor may be written more than once, so a write also waits for the reads and the writes before it."""
    readers: dict[Tensor, int] = defaultdict(int)
    writers: dict[Tensor, int] = defaultdict(int)
    for position, stage in enumerate(stages):
        needs = 0
        for x in stage.tensors:
            needs |= writers[x] | (readers[x] if x in stage.outputs else 0)
        yield needs
        for x in stage.tensors:
            (writers if x in stage.outputs else readers)[x] |= 1 << position
