"""Finding the few layers to give more bits, so that a quantized module meets its standard."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from tosakit.building.quantization.judge import Judge, Trial
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.types import Array
from tosakit.passes.quantization.choices import EQUALIZED, Choices, Knob, Switchboard
from tosakit.runtime.base import progress

Notes = TypeVar("Notes")

_WORK = 3 * 10**11  # multiply-adds, for finding where the noise comes from
_FEWEST_CALLS, _MOST_CALLS = 4, 32
_ENOUGH_VALUES = 2000  # for a few calls to tell
_FEWEST_TRIALS = 48
_MOST_RECONSIDERED = 16
_TIGHTENING = 0.85  # each round asks for more, since a raised layer is seldom exact
_SLACK_OF_SHARES = 2  # a softmax magnifies noise that changes no answer
_WORTH_EQUALIZING_DB = 1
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

    def measured(levels: Counter[Hashable]) -> Outcome[Notes]:
        with progress.step("Measuring the result"):
            result, notes = quantized(module.clone(), choices := Choices(levels))
            return Outcome(result, notes, choices, judge.noise(Trial(result)))

    def is_done(outcome: Outcome[Notes]) -> bool:
        return outcome.noise.max(initial=0) <= aim * (slack if lenient else 1) or not outcome.choices.rounded

    outcome = measured(levels)
    uneven = Counter(key for key, knob in outcome.choices.rounded.items() if EQUALIZED in knob.forms)
    # Equalizing costs next to no time, so it is tried on all these layers at once.
    if uneven and not is_done(outcome) and (trial := measured(uneven)).snr_db > outcome.snr_db + _WORTH_EQUALIZING_DB:
        levels, outcome = uneven, trial
    while not is_done(outcome):
        is_ruined = outcome.snr_db < standard.floor
        lenient &= not is_ruined
        with progress.step("Finding the layers that lose the most"):
            board = Switchboard(levels, copy := module.clone())
            model = _NoiseModel(quantized(copy, board)[0], board, judge, outcome.noise)
            if lenient:
                raised = _culprits(model, board, standard, aim * slack)
            else:
                raised = _cure(model, board, standard, allowed, floor if is_ruined else math.inf)
            if not raised:
                return replace(outcome, culprits=_beyond_repair(model, board, floor) if is_ruined else ())
        levels.update(knob.key for knob in raised)
        allowed *= 1 if lenient else _TIGHTENING
        outcome = measured(levels)
    return outcome


def _culprits(model: _NoiseModel, choices: Choices, standard: Standard, allowed: float) -> list[Knob]:
    """Those that are too noisy on their own."""
    blame = model.blame(lambda share: allowed)
    return [x for x in blame if blame[x] > allowed and choices.next_form(x) not in (None, *standard.last_resorts)]


def _cure(model: _NoiseModel, choices: Choices, standard: Standard, allowed: float, floor: float) -> list[Knob]:
    """The knobs to raise next. None if nothing is to be gained, or if even all of them would not reach the `floor`."""
    blame = model.blame(lambda share: allowed * min(share, 0.25))
    able = sorted(filter(choices.next_form, blame), key=lambda knob: -min(blame[knob], 4 * allowed) / knob.cost)
    gentle = [knob for knob in able if choices.next_form(knob) not in standard.last_resorts]
    if model.noise_without(able) > floor:
        return []
    raised = _first_few(model, gentle, allowed)
    if raised or floor == math.inf:
        return raised
    return (gentle if model.noise_without(gentle) <= floor else _first_few(model, able, allowed)) or able


def _first_few(model: _NoiseModel, knobs: Sequence[Knob], allowed: float) -> list[Knob]:
    """As many as bring the noise down far enough, less those that the rest make needless."""
    goal = max(allowed, _WORTH_IT * model.noise_without(knobs))
    count = bisect.bisect_left(range(len(knobs)), True, key=lambda n: model.noise_without(knobs[:n]) <= goal)
    chosen = list(knobs[:count])
    for knob in chosen[::-1][:_MOST_RECONSIDERED]:
        rest = [other for other in chosen if other != knob]
        chosen = rest if model.noise_without(rest) <= goal else chosen
    return chosen


def _beyond_repair(model: _NoiseModel, choices: Choices, floor: float) -> list[Knob]:
    """The noisiest of those that have no further form."""
    blame = model.blame(lambda share: floor * min(share, 0.25))
    stuck = sorted([knob for knob in blame if not choices.next_form(knob)] or blame, key=lambda knob: -blame[knob])
    return [knob for knob in stuck if blame[knob] >= min(blame[stuck[0]] / 4, floor)]


class _NoiseModel:
    """The noise of any subset of the knobs, from one compiled module in which each can be switched off."""

    def __init__(self, module: Module, board: Switchboard, judge: Judge, measured: Array) -> None:
        board.add_setter(module)
        self._trial, self._board, self._judge = Trial(module), board, judge
        self._knobs = list(board.rounded.values())
        affordable = _WORK // max(2 * judge.work * len(self._knobs), 1)
        fewest = min(math.ceil(_ENOUGH_VALUES / max(judge.values_per_call, 1)), _FEWEST_CALLS)
        self._calls = judge.some(judge.calls, min(max(affordable, fewest), _MOST_CALLS))
        self._most_trials = max(2 * _WORK // max(judge.work * len(self._calls), 1), _FEWEST_TRIALS)
        self._known: dict[frozenset[Knob], Array] = {}
        # The real module, on all the calls, has the last word.
        self._correction = (measured / np.maximum(self._by_part(self._knobs), 1e-30)).clip(0.25, 16)

    def _by_part(self, on: Iterable[Knob]) -> Array:
        if (knobs := frozenset(on)) not in self._known:
            setting = self._board.setting(knobs)
            self._trial.prepare = lambda executable: executable.signatures[self._board.setter](setting)
            self._known[knobs] = self._judge.noise(self._trial, self._calls)
        return self._known[knobs]

    def noise(self, on: Iterable[Knob]) -> float:
        return float((self._by_part(on) * self._correction).max(initial=0))

    def noise_without(self, exact: Iterable[Knob]) -> float:
        return self.noise(set(self._knobs).difference(exact))

    def blame(self, negligible: Callable[[float], float]) -> dict[Knob, float]:
        """Each knob's noise alone. A group is not looked into if its noise is `negligible` for its share of them.

        The noisiest goes first, so that what a large model cannot afford to split matters least.
        """
        found: dict[Knob, float] = {}
        groups, trials = [self._knobs] if self._knobs else [], 1
        while groups:
            groups.remove(group := max(groups, key=self.noise))
            noise, is_spent = self.noise(group), trials >= self._most_trials
            if len(group) == 1 or is_spent or noise < negligible(len(group) / len(self._knobs)):
                found |= dict.fromkeys(group, noise / len(group))
            else:
                groups += group[: len(group) // 2], group[len(group) // 2 :]
                trials += 2
        return found
