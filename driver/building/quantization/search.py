"""Finding the few layers to give more bits, so that a quantized module meets its standard."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tosakit.building.quantization.judge import Judge, Trial
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.types import Array
from tosakit.passes.quantization.choices import Choices, Knob, Switchboard
from tosakit.runtime.base import progress

Notes = TypeVar("Notes")

_WORK = 3 * 10**11  # multiply-adds, for finding where the noise comes from
_FEWEST_CALLS, _MOST_CALLS = 4, 32
_ENOUGH_VALUES = 4096  # for one call to tell
_MOST_RECONSIDERED = 16
_TIGHTENING = 0.85  # each round asks for more, since a raised layer is seldom exact
_SLACK_OF_SHARES = 2  # a softmax magnifies noise that changes no answer
_WORTH_IT = 1.25  # where the aim is out of reach: how near to come to the best that can be had


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


@dataclass(frozen=True)
class Standard:
    """In dB. Below the `floor` a module is repaired up to the `aim`, which leaves room for other data.

    Between the two, a `lenient` standard repairs only layers that miss the aim on their own.
    The forms in `last_resorts` are taken only if nothing else reaches the floor.
    """

    floor: float
    aim: float
    lenient: bool
    last_resorts: Collection[str]


@dataclass(frozen=True)
class Outcome(Generic[Notes]):
    """`noise` is for each of the judge's parts. `culprits` are known where the floor is missed."""

    module: Module
    notes: Notes
    choices: Choices
    noise: Array
    culprits: Sequence[Knob] = ()

    @property
    def snr_db(self) -> float:
        return decibels(self.noise.max(initial=0))


def search(
    module: Module, quantized: Callable[[Module, Choices], tuple[Module, Notes]], judge: Judge, standard: Standard
) -> Outcome[Notes]:
    """`quantized` changes a copy of `module`. Each round raises some knobs by one form, and measures the result."""
    floor, aim = (10 ** (-level / 10) for level in (standard.floor, standard.aim))
    levels, allowed, lenient = Counter[Hashable](), aim, standard.lenient
    slack = _SLACK_OF_SHARES if judge.gives_only_shares else 1
    while True:
        with progress.step("Measuring the result"):
            choices = Choices(levels)
            result, notes = quantized(module.clone(), choices)
            outcome = Outcome(result, notes, choices, judge.noise(Trial(result)))
        if outcome.noise.max(initial=0) <= aim * (slack if lenient else 1) or not choices.rounded:
            return outcome
        is_ruined = outcome.snr_db < standard.floor
        lenient &= not is_ruined
        with progress.step("Finding the layers that lose the most"):
            board = Switchboard(levels, copy := module.clone())
            model = _NoiseModel(quantized(copy, board)[0], board, judge, outcome.noise, allowed)
            able = [knob for knob in model.ranking if board.next_form(knob)]
            gentle = [knob for knob in able if board.next_form(knob) not in standard.last_resorts]
            raised = [knob for knob in gentle if model.share(knob) > slack] if lenient else model.cheapest_cure(gentle)
            if is_ruined and model.noise_without(gentle) > floor:
                is_hopeless = model.noise_without(able) > floor
                raised = [] if is_hopeless else raised or model.cheapest_cure(able)
            elif is_ruined:
                raised = raised or able  # the noise arises where the model cannot see it
        if not raised:
            stuck = [knob for knob in model.ranking if knob not in able] or model.ranking
            culprits = sorted(stuck, key=model.share, reverse=True)
            worst = [knob for knob in culprits if model.share(knob) >= min(model.share(culprits[0]) / 4, 1)]
            return Outcome(result, notes, choices, outcome.noise, worst)
        levels.update(knob.key for knob in raised)
        allowed *= 1 if lenient else _TIGHTENING


class _NoiseModel:
    """The noise of any subset of the knobs, from one compiled module in which each can be switched off."""

    def __init__(self, module: Module, board: Switchboard, judge: Judge, measured: Array, allowed: float) -> None:
        board.add_setter(module)
        self._trial, self._board, self._judge, self._allowed = Trial(module), board, judge, allowed
        self._knobs = list(board.rounded.values())
        affordable = _WORK // max(2 * judge.work * len(self._knobs), 1)
        fewest = 1 if judge.values_per_call >= _ENOUGH_VALUES else _FEWEST_CALLS
        self._calls = judge.some(judge.calls, min(max(affordable, fewest), _MOST_CALLS))
        self._known: dict[frozenset[Knob], Array] = {}
        # The real module on all the calls has the last word.
        self._correction = np.ones_like(measured)
        self._correction = (measured / np.maximum(self._noise(self._knobs), 1e-30)).clip(0.25, 16)
        self._blame: dict[Knob, float] = {}
        self._apportion(self._knobs)
        self.ranking = sorted(self._knobs, key=lambda knob: -min(self.share(knob), 4) / knob.cost)

    def _noise(self, on: Iterable[Knob]) -> Array:
        if (knobs := frozenset(on)) not in self._known:
            setting = self._board.setting(knobs)
            self._trial.prepare = lambda executable: executable.signatures[self._board.setter](setting)
            self._known[knobs] = self._judge.noise(self._trial, self._calls)
        return np.asarray(self._known[knobs] * self._correction)

    def _apportion(self, knobs: Sequence[Knob]) -> None:
        """A group that keeps within its share of what is allowed is not looked into."""
        noise = self._noise(knobs).max(initial=0)
        if len(knobs) < 2 or noise < self._allowed * min(len(knobs) / len(self._knobs), 0.25):
            self._blame |= dict.fromkeys(knobs, noise / max(len(knobs), 1))
        else:
            self._apportion(knobs[: len(knobs) // 2])
            self._apportion(knobs[len(knobs) // 2 :])

    def share(self, knob: Knob) -> float:
        """Its noise alone, over all that is allowed."""
        return self._blame[knob] / self._allowed

    def noise_without(self, exact: Iterable[Knob]) -> float:
        return float(self._noise(set(self._knobs).difference(exact)).max(initial=0))

    def cheapest_cure(self, knobs: Sequence[Knob]) -> list[Knob]:
        """The first few of `knobs` that bring the noise down far enough, less those that the rest make needless."""
        goal = max(self._allowed, _WORTH_IT * self.noise_without(knobs))
        count = bisect.bisect_left(range(len(knobs)), True, key=lambda n: self.noise_without(knobs[:n]) <= goal)
        chosen = list(knobs[:count])
        for knob in sorted(chosen, key=lambda knob: self.share(knob) / knob.cost)[:_MOST_RECONSIDERED]:
            rest = [other for other in chosen if other != knob]
            chosen = rest if self.noise_without(rest) <= goal else chosen
        return chosen
