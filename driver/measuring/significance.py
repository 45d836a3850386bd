"""Whether two interleaved timings differ by more than chance."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95
# Two copies of one program can differ this much, round after round, by where their memory happens to lie.
_SMALLEST_DIFFERENCE = 0.03


@dataclass(frozen=True)
class Ratio:
    """The median ratio of paired timings, and its confidence interval."""

    median: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.high < 1 / (1 + _SMALLEST_DIFFERENCE):
            return "faster"
        return "slower" if self.low > 1 + _SMALLEST_DIFFERENCE else "no measurable difference"


def paired_ratio(seconds: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """The interval is the sign test's, which assumes nothing about the shape of the noise."""
    ratios = sorted(ours / theirs for ours, theirs in zip(seconds, baseline, strict=True))
    count, dropped, tail = len(ratios), -1, 0.0
    while (tail := tail + math.comb(count, dropped + 1) / 2**count) <= (1 - CONFIDENCE) / 2:
        dropped += 1
    if dropped < 0:
        return Ratio(statistics.median(ratios), 0.0, math.inf)
    return Ratio(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped])
