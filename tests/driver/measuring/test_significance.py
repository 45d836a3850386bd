import math

import numpy as np
import pytest

from tosakit.measuring.significance import paired_ratio


def rounds(random, scale, count=30):
    """Both sides of a round share a load that varies far more than their difference."""
    load = random.uniform(1, 3, count)
    return scale * load * random.lognormal(0, 0.05, count), load * random.lognormal(0, 0.05, count)


@pytest.mark.parametrize(
    ("scale", "verdict"), [(0.85, "faster"), (1, "no measurable difference"), (1.2, "slower")], ids=str
)
def test_the_verdict_and_an_interval_that_covers_the_truth(scale, verdict):
    random = np.random.default_rng(0)
    ratios = [paired_ratio(*rounds(random, scale)) for _ in range(400)]
    assert sum(ratio.verdict == verdict for ratio in ratios) >= 396
    assert 0.93 <= np.mean([ratio.low <= scale <= ratio.high for ratio in ratios]) <= 0.99


def test_five_rounds_prove_nothing():
    ratio = paired_ratio([1] * 5, [10] * 5)
    assert (ratio.low, ratio.high, ratio.verdict) == (0, math.inf, "no measurable difference")
