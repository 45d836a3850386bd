"""A detector's boxes, by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.inputs.data.labels import numbers_of, own_labels
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import UsageError

_NOT_A_CLASS = ("???", "background", "__background__")  # heads TensorFlow's lists, whose detectors do not count it


@dataclass(frozen=True)
class Detection:
    """`box` is as the model gives it: from TFLite's own post-processing, top, left, bottom and right in 0..1."""

    index: int
    label: str
    score: float
    box: tuple[float, ...]


def detections(
    labels: Sequence[str], specs: Sequence[TensorSpec], outputs: Sequence[NDArray[Any]]
) -> list[Detection] | None:
    """The best first, or None if the outputs are not a detector's.

    Those are boxes, classes, scores and perhaps a count, in any order; or one table with a row of all three for each.
    """
    arrays = [np.asarray(s.dequantize(y) if s.scale else y, np.float64) for s, y in zip(specs, outputs, strict=True)]
    if len(arrays) == 1 and _is_list_of(arrays[0], 6) and _is_whole(arrays[0][..., 5]):
        rows = arrays[0].reshape(-1, 6)
        arrays = [rows[:, :4], rows[:, 5], rows[:, 4]]
    boxes = next((y for y in arrays if _is_list_of(y, 4) and y.size > 4), None)
    boxes = next((y for y in arrays if y.shape == (1, 1, 4)), None) if boxes is None else boxes
    if boxes is None:
        return None
    places = boxes.size // 4
    columns = [y.reshape(-1) for y in arrays if y is not boxes and y.size == places and y.ndim == boxes.ndim - 1]
    counts = [int(y.item()) for y in arrays if y.shape == (1,) and boxes.ndim == 3 and _is_whole(y)]
    if len(columns) != 2 or not any(map(_is_whole, columns)):
        return None
    classes, scores = sorted(columns, key=lambda column: (not _is_whole(column), -column.max()))
    if numbers := numbers_of(labels):
        raise UsageError(
            f"the labels are numbered from {min(numbers)}, and a detector may count its classes either way; "
            "number them as the model does, with a line for 0"
        )
    if counts and labels[0].lower() in _NOT_A_CLASS and labels != own_labels(specs):
        labels = labels[1:]
    found = [at for at in np.argsort(-scores[: min([places, *counts])], kind="stable") if scores[at] > 0]
    if beyond := [int(classes[at]) for at in found if classes[at] >= len(labels)]:
        raise UsageError(f"the model found the class {beyond[0]}, and there are only {len(labels)} labels")
    corners = boxes.reshape(-1, 4).tolist()
    return [
        Detection(int(classes[at]), labels[int(classes[at])], float(scores[at]), tuple(corners[at])) for at in found
    ]


def _is_list_of(array: NDArray[Any], width: int) -> bool:
    return array.shape[-1:] == (width,) and array.ndim > 1 and array.shape[:-2] in ((), (1,))


def _is_whole(array: NDArray[Any]) -> bool:
    return bool((np.isfinite(array) & (array >= 0) & (array == np.floor(array))).all())
