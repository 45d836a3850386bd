"""How far apart two arrays are, and how long two functions take."""

from types import SimpleNamespace

import numpy as np
import pytest

from tosakit.measuring import timing
from tosakit.measuring.differences import difference

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("got", "expected", "error", "agrees"),
    [
        (np.float32([100, 1 / 128]), np.float32([100, 0]), 1 / 128, True),
        (np.float32([100, 1 / 64]), np.float32([100, 0]), 1 / 64, False),
        (np.float32([NAN, INF, 1]), np.float32([NAN, INF, 1]), 0, True),
        (np.float32([INF, 2]), np.float32([INF, 1]), 1, False),
        (np.float32([NAN]), np.float32([1]), INF, False),
        (np.float32([1]), np.float32([NAN]), INF, False),
        (np.float32([-INF]), np.float32([INF]), INF, False),
        (np.uint8([0]), np.uint8([255]), 255, False),
        (np.int64([2**62 + 1]), np.int64([2**62]), 1, False),
        (np.array([True]), np.array([False]), 1, False),
        (np.float32([1, 1]), np.float32([1]), INF, False),
        (np.float64([1]), np.float32([1]), INF, False),
        (np.float32([]), np.float32([]), 0, True),
    ],
)
def test_difference(got, expected, error, agrees):
    found = difference(got, expected)
    assert (found.error, found.agrees) == (error, agrees)


def test_a_slow_start_and_a_change_of_load_do_not_move_the_ratio(monkeypatch):
    clock = SimpleNamespace(now=0.0, sleep=lambda _: None)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)

    def taking(*seconds):
        remaining = list(seconds)

        def function():
            clock.now += (remaining.pop(0) if len(remaining) > 1 else remaining[0]) * (3 if clock.now > 6 else 1)

        return function

    ours, theirs = timing.interleave([taking(5, 0.001), taking(0.004)], seconds=2)
    assert ours.ratio_to(theirs) == pytest.approx(0.25)
    assert len(ours.rounds) == len(theirs.rounds) == 10
    assert max(ours.rounds) == pytest.approx(0.003)
