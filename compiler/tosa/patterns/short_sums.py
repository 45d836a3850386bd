"""Int8 weights whose products with int8 inputs can be summed in 16 bits for a while.

CPUs without an int8 dot product multiply two neighbours into each half of a 32-bit lane. That is twice as fast as
widening them, and exact if no pair saturates and no half overflows over a run.
"""

from __future__ import annotations

import numpy as np

from tosakit.compiler.tosa.core.types import Array

RUN = 16  # weights of a channel, of which each half takes four pairs
_MOST_PAIR, _MOST_HALF = 128, 255  # times an unsigned input of 255, and times a signed one of 128


def excess(runs: Array, *, rounding: float = 0) -> Array:
    """For each run along the last axis, how many times too large it is if each weight may yet move by `rounding`."""
    columns = np.moveaxis(runs.reshape(*runs.shape[:-1], -1, RUN), -1, 0).astype(np.float32, order="C")
    first, second = columns[0::2], columns[1::2]
    sizes = np.abs(first) + np.abs(second)
    pair, half = np.abs(first + second).max(0), np.maximum(sizes[0::2].sum(0), sizes[1::2].sum(0))
    return np.asarray(np.maximum(pair / (_MOST_PAIR - 2 * rounding), half / (_MOST_HALF - RUN // 2 * rounding)))


def holds(matrix: Array) -> bool:
    """Of a matrix with a row for each channel. Most that fail do so in their first rows."""
    return matrix.shape[1] % RUN == 0 and all(
        excess(matrix[start : start + 64]).max() <= 1 for start in range(0, len(matrix), 64)
    )
