"""Tuning picks the fastest candidate, remembers it, and keeps the numbers whichever it picks."""

import pytest

from tests.compiler.cpu.networks import SAME, Network
from tests.compiler.cpu.stages import plan_of
from tosakit.compiler.cpu.plan import tuning


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setenv("TOSAKIT_CACHE_DIR", str(tmp_path))
    network = Network("float32", 0)
    x = network.conv(network.input((1, 14, 15, 24)), 40, kernel=(3, 3), stride=(1, 1), dilation=(1, 1), padding=SAME)
    return network.returns(network.pointwise(x, 50))


@pytest.fixture
def timed(monkeypatch):
    """The labels of the programs that are timed, on a clock by which each is faster than the one before."""
    labels = []

    class Backwards:
        def __init__(self, stage, program, *_):
            labels.append(program.label)
            rank = len(labels)
            self.seconds = lambda: 4.0**-rank

    monkeypatch.setattr(tuning, "Stopwatch", Backwards)
    return labels


def lowered(network, seconds):
    return str(plan_of(network.module(), target="host", tune_seconds=seconds))


def test_a_tuned_model_is_right(network, tmp_path):
    network.check(network.run(tune_seconds=600))
    assert len(list(tmp_path.glob("tuning/*.json"))) == 2


def test_the_candidates_that_estimates_like_least_are_right_too(network, timed):
    network.check(network.run(tune_seconds=600))
    assert any("winograd" in label for label in timed)
    assert lowered(network, 600) != lowered(network, 0)


def test_winners_are_remembered_and_a_damaged_one_is_timed_again(network, timed, tmp_path):
    first, count = lowered(network, 600), len(timed)
    assert lowered(network, 600) == first and len(timed) == count
    next(tmp_path.glob("tuning/*.json")).write_text("[")
    assert lowered(network, 600) == first and count < len(timed) < 2 * count


def test_without_time_the_estimates_stand(network, timed):
    assert lowered(network, 1e-9) == lowered(network, 0)
    assert not timed
