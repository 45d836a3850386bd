"""A classifier's best guesses, by name."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import decoded, open_file

_NUMBERED = re.compile(r"([0-9]{1,6})(?:\s*[:,;=|]|[.)]\s|\s+-\s|\s)\s*(\S.*)")
_SHOWN = 5


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    score: float


def read_labels(path: str) -> list[str]:
    """One label a line. Lines that are numbered from 0, under a heading or not, stand for those classes."""
    with open_file(path) as file:
        data = file.read()
    try:
        text = decoded(data)
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text; a label file has one label a line") from None
    if not text.strip():
        raise FileError(f"{path} is empty; a label file has one label a line")
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    rows = list(itertools.dropwhile(lambda line: not _NUMBERED.fullmatch(line), filter(None, lines)))
    numbers = numbers_of(rows)
    if len(numbers) <= sum(map(bool, lines)) - len(rows):  # more heading than list
        return lines
    if min(numbers) > 0:  # which may be part of the names, as in "2 euros"
        return (
            sorted(rows, key=lambda row: numbers_of([row])) if set(numbers) == set(range(1, len(rows) + 1)) else lines
        )
    labels = [""] * (max(numbers) + 1)
    for number, row in zip(numbers, rows, strict=True):
        if labels[number]:
            raise FileError(f"{path} gives the number {number} twice, the second time in {row!r}; mend one of them")
        labels[number] = _NUMBERED.sub(r"\2", row)
    return labels


def numbers_of(lines: Sequence[str]) -> list[int]:
    """The number that each line starts with, if they all do."""
    numbers = [int(found[1]) for line in lines if (found := _NUMBERED.fullmatch(line))]
    return numbers if len(numbers) == len(lines) else []


def own_labels(outputs: Sequence[TensorSpec]) -> Sequence[str]:
    """Those in the model's metadata, of the first output that has some."""
    return next((spec.metadata.labels for spec in outputs if spec.metadata.labels), ())


def best_guesses(labels: Sequence[str], specs: Sequence[TensorSpec], outputs: Sequence[NDArray[Any]]) -> list[Guess]:
    """From the first output that has one score for each label. A count that is off by one would shift every name."""
    for spec, output in zip(specs, outputs, strict=True):
        if guesses := _guesses(labels, spec, output):
            return guesses
    if any(output.shape[-1:] == (len(labels),) for output in outputs):
        raise UsageError("the results are of several items, and --labels names those of one; give them as --dataset")
    found = [replace(spec, shape=output.shape) for spec, output in zip(specs, outputs, strict=True)]
    raise UsageError(f"{_miscounted(labels, found)}. A detector needs its suppression step")


def own_guesses(specs: Sequence[TensorSpec], outputs: Sequence[NDArray[Any]]) -> list[Guess]:
    """From the first output whose scores the model's metadata names. A segmenter, for one, has none."""
    found = (_guesses(spec.metadata.labels, spec, output) for spec, output in zip(specs, outputs, strict=True))
    return next(filter(None, found), [])


def _guesses(labels: Sequence[str], spec: TensorSpec, output: NDArray[Any]) -> list[Guess]:
    if not output.size == len(labels) == max(output.shape, default=1):
        return []
    scores = (spec.dequantize(output) if spec.scale else output).astype(np.float64).reshape(-1)
    order = np.argsort(-scores, kind="stable")[:_SHOWN]
    return [Guess(int(index), labels[index], float(scores[index])) for index in order]


def _miscounted(labels: Sequence[str], outputs: Sequence[TensorSpec]) -> str:
    return (
        f"there are {len(labels)} labels, and no output has that many scores: {'; '.join(map(str, outputs))}. "
        "Some lists begin with a background class, and some do not"
    )


def classes_of_folders(
    folders: Sequence[str], labels: Sequence[str] | None, outputs: Sequence[TensorSpec]
) -> dict[str, int]:
    """The class that each subfolder stands for: its place among the `labels`, its own number, or its place by name.

    The last is how training tools count, which holds only if every class has a folder. Otherwise there are none.
    Without `labels`, those in the model's metadata count if they name every folder.
    """
    places: dict[str, int] = {}
    for spellings in (lambda label: [label], lambda label: label.split(","), lambda label: label.split()[:1]):
        for index, label in enumerate(labels or own_labels(outputs)):
            places = {_folded(name): index for name in spellings(label)} | places
    if all(_folded(folder) in places for folder in folders):
        if labels and folders and not any(len(labels) in spec.shape for spec in outputs):
            raise UsageError(_miscounted(labels, outputs))
        return {folder: places[_folded(folder)] for folder in folders}
    if all(re.fullmatch("[0-9]+", folder) for folder in folders):
        most = max((size for spec in outputs for size in spec.shape), default=0)
        if all(int(folder) < most for folder in folders):  # and not years, or classes that are counted from 1
            return {folder: int(folder) for folder in folders}
        return {}
    unknown = [folder for folder in folders if _folded(folder) not in places]
    if labels and len(unknown) < len(folders):
        raise UsageError(f"the data set has a folder {unknown[0]!r}, and no label has that name; rename or remove it")
    complete = any(spec.shape[-1:] == (len(folders),) for spec in outputs) and len(folders) > 1
    complete &= len(unknown) == len(folders)
    return {folder: index for index, folder in enumerate(sorted(folders))} if complete else {}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("_", " ").strip().casefold()
