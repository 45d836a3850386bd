"""How far the answers of several executables lie from the first's, and from the labels, over a data set."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tosakit.compiler.tosa.core.types import Array
from tosakit.inputs.data.datasets import Sample
from tosakit.measuring.timing import restarting
from tosakit.runtime.abi.signature import TensorSpec, type_name
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.executable import Executable, results_of


@dataclass(frozen=True)
class Accuracy:
    """`top1` and `agreement` are shares, of the first output's largest entries. `snr_db` is by output."""

    items: int
    top1: float | None
    agreement: float | None
    snr_db: dict[str, float]


def decibels(signal: float, noise: float) -> float:
    """Infinite where there is no noise."""
    if math.isnan(noise):
        return -math.inf
    return math.inf if noise == 0 else 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def real(array: Array, spec: TensorSpec) -> Array:
    return spec.dequantize(array) if spec.scale and spec.dtype.kind in "iu" else array


def translated(arrays: Sequence[Array], given: Sequence[TensorSpec], wanted: Sequence[TensorSpec]) -> list[Array]:
    """One model's inputs as another takes the same real numbers."""
    if len(given) != len(wanted) or any(a.shape != b.shape for a, b in zip(given, wanted, strict=True)):
        theirs, ours = ("; ".join(type_name(x.dtype, x.shape) for x in specs) for specs in (given, wanted))
        raise UsageError(f"one data set cannot feed a model that takes {theirs} and one that takes {ours}")

    def converted(array: Array, source: TensorSpec, target: TensorSpec) -> Array:
        if replace(source, name=target.name) == target:
            return array
        array = real(array, source)
        if array.dtype.kind != "f":
            return array
        return target.quantize(array) if target.dtype.kind in "iu" else array.astype(target.dtype)

    return list(map(converted, arrays, given, wanted))


class _Tally:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._items = self._labelled = self._right = self._choices = self._same = 0
        self._powers = np.zeros((len(names), 2))

    def add(self, outputs: Sequence[Array], expected: Sequence[Array], sample: Sample) -> None:
        if [y.size for y in outputs] != [y.size for y in expected]:
            shapes = ([list(y.shape) for y in side] for side in (expected, outputs))
            raise UsageError("the models' outputs cannot be compared: they are {} and {}".format(*shapes))
        self._items += len(sample.names)
        for powers, got, wanted in zip(self._powers, outputs, expected, strict=True):
            got, wanted = (y.ravel().astype(np.float64) for y in (got, wanted))
            differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
            powers += np.square(wanted[np.isfinite(wanted)]).sum(), np.square(got[differs] - wanted[differs]).sum()
        classes = next((size for size in expected[0].shape[:0:-1] or expected[0].shape if size > 1), 1)
        if classes > 1:
            chosen, first = (side[0].reshape(-1, classes).argmax(1) for side in (outputs, expected))
            self._choices += len(chosen)
            self._same += int((chosen == first).sum())
            if len(chosen) == len(sample.labels):
                self._labelled += len(chosen)
                self._right += int((chosen == sample.labels).sum())

    def result(self) -> Accuracy:
        top1 = self._right / self._labelled if self._labelled else None
        agreement = self._same / self._choices if self._choices else None
        ratios = {name: decibels(*powers) for name, powers in zip(self._names, self._powers.tolist(), strict=True)}
        return Accuracy(self._items, top1, agreement, ratios)


def accuracies(executables: Sequence[Executable], samples: Iterable[Sample]) -> list[Accuracy]:
    """`samples` fit the first executable, which the others are held against."""
    tallies = [_Tally([spec.name for spec in each.outputs]) for each in executables]
    for executable in executables:
        executable.reset()
    for sample in samples:
        answers = []
        for executable in executables:
            arrays = translated(sample.unpadded, executables[0].inputs, executable.inputs)
            results = restarting(results_of, executable.reset)(executable, arrays)
            rows = len(sample.names) if sample.gathered else None  # a last batch is filled up with repeats
            answers.append(
                [np.atleast_1d(real(y, spec))[:rows] for y, spec in zip(results, executable.outputs, strict=True)]
            )
        for tally, outputs in zip(tallies, answers, strict=True):
            tally.add(outputs, answers[0], sample)
    return [tally.result() for tally in tallies]
