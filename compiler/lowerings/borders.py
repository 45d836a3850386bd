"""Padding that is made of a tensor's own elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor


def pad(x: Tensor, padding: Sequence[Sequence[int]], border: Callable[[Tensor, int, int, bool], Tensor]) -> Tensor:
    """`border(x, axis, width, at_start)` makes what goes on one side. Negative amounts crop afterwards."""
    for axis, (before, after) in enumerate(padding):
        head = [border(x, axis, before, True)] if before > 0 else []
        tail = [border(x, axis, after, False)] if after > 0 else []
        x = tosa.concat([*head, x, *tail], axis)
    return tosa.pad(x, np.minimum(padding, 0).tolist())


def mirrored(x: Tensor, axis: int, width: int, at_start: bool) -> Tensor:
    return tosa.reverse(tosa.narrow(x, axis, 1 if at_start else x.shape[axis] - 1 - width, width), axis)


def repeated(x: Tensor, axis: int, width: int, at_start: bool) -> Tensor:
    edge = tosa.narrow(x, axis, 0 if at_start else x.shape[axis] - 1, 1)
    return tosa.tile(edge, [width if i == axis else 1 for i in range(x.rank)])


def wrapped(x: Tensor, axis: int, width: int, at_start: bool) -> Tensor:
    return tosa.narrow(x, axis, x.shape[axis] - width if at_start else 0, width)
