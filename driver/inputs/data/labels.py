"""A classifier's best guesses, by name."""

from __future__ import annotations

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

_NUMBERED = re.compile(r"(\d{1,6})[:,\s]\s*(\S.*)")
_SHOWN = 5


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    score: float


def read_labels(path: str) -> list[str]:
    """One label a line. Where every line starts with a number, rising from 0, that is its class."""
    with open_file(path) as file:
        data = file.read()
    try:
        text = decoded(data)
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text; a label file has one label a line") from None
    if not text.strip():
        raise FileError(f"{path} is empty; a label file has one label a line")
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    numbered = {int(found[1]): found[2] for line in lines if (found := _NUMBERED.fullmatch(line))}
    if len(numbered) < len(lines) or list(numbered) != sorted(numbered) or min(numbered) != 0:
        return lines
    return [numbered.get(index, "") for index in range(max(numbered) + 1)]


def best_guesses(labels: Sequence[str], specs: Sequence[TensorSpec], outputs: Sequence[NDArray[Any]]) -> list[Guess]:
    """From the first output that has one score for each label. A count that is off by one would shift every name."""
    for spec, output in zip(specs, outputs, strict=True):
        if output.size == len(labels) == max(output.shape, default=1):
            scores = (spec.dequantize(output) if spec.scale else output).astype(np.float64).reshape(-1)
            order = np.argsort(-scores, kind="stable")[:_SHOWN]
            return [Guess(int(index), labels[index], float(scores[index])) for index in order]
    if any(output.shape[-1:] == (len(labels),) for output in outputs):
        raise UsageError("the results are of several items, and --labels names those of one; give them as --dataset")
    found = [replace(spec, shape=output.shape) for spec, output in zip(specs, outputs, strict=True)]
    raise UsageError(f"{_miscounted(labels, found)}. A detector needs its suppression step")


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
    """
    places: dict[str, int] = {}
    for spellings in (lambda label: [label], lambda label: label.split(","), lambda label: label.split()[:1]):
        for index, label in enumerate(labels or ()):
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
    if len(unknown) < len(folders):
        raise UsageError(f"the data set has a folder {unknown[0]!r}, and no label has that name; rename or remove it")
    complete = any(spec.shape[-1:] == (len(folders),) for spec in outputs) and len(folders) > 1
    return {folder: index for index, folder in enumerate(sorted(folders))} if complete else {}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("_", " ").strip().casefold()
