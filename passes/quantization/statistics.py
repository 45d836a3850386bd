"""What calibration keeps of a tensor, in memory that does not grow with the data."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import numpy as np

from tosakit.passes.quantization.grids import Array

_ELEMENTS, _FEWEST_ROWS = 1 << 17, 128  # the sample holds between this much and twice as much
_FEWEST_CALLS = 8


class Statistics:
    """The extremes of each channel, and an even sample of the rows."""

    def __init__(self, channels: int) -> None:
        self.low, self.high = np.full(channels, np.inf, np.float32), np.full(channels, -np.inf, np.float32)
        self.calls = 0
        self.share = 1.0  # of the rows, that are in the sample
        self._rows = np.empty((0, channels), np.float32)
        self._bounds = -np.inf, np.inf
        self._random = np.random.default_rng(0)
        self._peaks: list[float] = []  # so far, after each call

    @classmethod
    def spanning(cls, parts: Iterable[Statistics], constants: Iterable[Array]) -> Statistics:
        """The extremes of several tensors, as one channel."""
        whole = cls(1)
        for array in (*constants, *(side for part in parts for side in (part.low, part.high))):
            whole.add(np.array([array.min(), array.max()], np.float32))
        return whole

    def add(self, array: Array) -> None:
        rows = array.reshape(-1, len(self.low))
        # NumPy reduces short rows slowly, so several are laid side by side first.
        wide = rows.reshape(-1, len(self.low) * int(np.gcd(len(rows), 64)))
        self.low = np.minimum(self.low, wide.min(0).reshape(-1, len(self.low)).min(0))
        self.high = np.maximum(self.high, wide.max(0).reshape(-1, len(self.low)).max(0))
        self.calls += len(array) if array.ndim > 1 else 1
        self._peaks.append(self.peak)
        most = 2 * max(_ELEMENTS // len(self.low), _FEWEST_ROWS)
        while len(self._rows) + self.share * len(rows) > most:
            self.share /= 2
            self._rows = self._some(self._rows, 0.5)
        self._rows = np.concatenate([self._rows, self._some(rows, self.share)])

    def _some(self, rows: Array, share: float) -> Array:
        count = int(len(rows) * share + self._random.random())
        return rows if share == 1 else rows[self._random.choice(len(rows), count, replace=False, shuffle=False)]

    @property
    def rows(self) -> Array:
        return np.asarray(self._rows.clip(*self._bounds))

    @property
    def peak(self) -> float:
        """NaN if there was one."""
        return float(np.abs([self.low, self.high]).max())

    @property
    def is_growing(self) -> bool:
        """Whether the extremes moved out steadily to the end of the data, as they do not in a settled signal."""
        count = len(self._peaks)
        half, most, last = (self._peaks[count * quarters // 4 - 1] for quarters in (2, 3, 4))
        return count >= _FEWEST_CALLS and most > 1.2 * half and last > 1.1 * most

    def clamped(self, low: float, high: float) -> Statistics:
        """Of the tensor after a clamp."""
        other = copy.copy(self)
        other.low, other.high = self.low.clip(low, high), self.high.clip(low, high)
        other._bounds = tuple(np.clip(self._bounds, low, high).tolist())
        return other

    def likely_extremes(self) -> tuple[Array, Array]:
        """Of each channel on other data. One that rarely got past its ReLU may yet do so."""
        mean, spread = self._rows.mean(0), 4 * self._rows.std(0)
        low, high = np.minimum(self.low, mean - spread), np.maximum(self.high, mean + spread)
        return low.clip(*self._bounds), high.clip(*self._bounds)
