"""A classifier's best guesses, by name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import open_file

_NUMBERED = re.compile(r"(\d+)[:,\s]\s*(\S.*)")
_SHOWN = 5


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    score: float


def read_labels(path: str) -> list[str]:
    """One label a line. Where every line starts with its own number, from 0, the numbers are dropped."""
    with open_file(path) as file:
        data = file.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text; a label file has one label a line") from None
    if not text.strip():
        raise FileError(f"{path} is empty; a label file has one label a line")
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    numbered = [found[2] for i, line in enumerate(lines) if (found := _NUMBERED.fullmatch(line)) and found[1] == str(i)]
    return numbered if len(numbered) == len(lines) else lines


def best_guesses(labels: Sequence[str], specs: Sequence[TensorSpec], outputs: Sequence[NDArray[Any]]) -> list[Guess]:
    """From the first output that has one score for each label. A count that is off by one would shift every name."""
    for spec, output in zip(specs, outputs, strict=True):
        if output.size == len(labels) == max(output.shape, default=1):
            scores = (spec.dequantize(output) if spec.scale else output).astype(np.float64).reshape(-1)
            order = np.argsort(-scores, kind="stable")[:_SHOWN]
            return [Guess(int(index), labels[index], float(scores[index])) for index in order]
    raise UsageError(
        f"there are {len(labels)} labels, and no output has that many scores: {'; '.join(map(str, specs))}. "
        "Some lists begin with a background class, and some do not"
    )
