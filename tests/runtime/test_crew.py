"""Calls on several threads: the helpers never change a result, and cost nothing while no model runs."""

import gc
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tosakit
from tests import models
from tosakit.runtime.abi import mailbox
from tosakit.runtime.crew import crew_for

X = models.uniform(1, 24, 24, 32)


@pytest.fixture(scope="module")
def vmfb(tmp_path_factory):
    path = tmp_path_factory.mktemp("crew") / "three.vmfb"
    tosakit.compile(models.convolutions(), threads=3).save(path)
    return path


@pytest.fixture(scope="module")
def expected(vmfb):
    alone = tosakit.load_executable(vmfb, threads=1)(X)
    np.testing.assert_allclose(alone, models.litert(models.convolutions())(X)[0], atol=1e-5)
    return alone


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("threads", [2, 3])
def test_work_is_offered_to_helpers_and_the_result_is_the_same(vmfb, expected, threads):
    executable, crew = tosakit.load_executable(vmfb, threads), crew_for(threads)
    tickets = crew._words[mailbox.TICKET]
    for _ in range(50):
        np.testing.assert_array_equal(executable(X), expected)
    assert executable.threads == threads == len(crew._helpers) + 1
    assert crew._words[mailbox.TICKET] >= tickets + 2 * 50


def test_helpers_treat_denormals_as_the_caller_does(vmfb):
    tiny = X * np.float32(3e-38)
    alone, together = (tosakit.load_executable(vmfb, threads) for threads in (1, 2))
    for _ in range(50):
        np.testing.assert_array_equal(together(tiny), alone(tiny))


def test_models_called_at_once_share_the_helpers(vmfb, expected):
    def calls(sign):
        executable = tosakit.load_executable(vmfb, 2)
        return all(np.array_equal(executable(sign * X), sign * expected) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(calls, [1, -1, 1, -1]))


def test_helpers_sleep_between_calls_and_let_the_model_go(vmfb):
    executable = tosakit.load_executable(vmfb, 2)
    for _ in range(20):
        executable(X)
    eventually(lambda: crew_for(2)._asleep == 1)
    contents = weakref.ref(executable._program.vmfb)
    del executable
    gc.collect()
    assert contents() is None


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_gets_helpers_of_its_own(vmfb, expected):
    executable = tosakit.load_executable(vmfb, 2)
    executable(X)
    if (child := os.fork()) == 0:
        sound = False
        try:
            sound = np.array_equal(executable(X), expected) and crew_for(2)._helpers[0].is_alive()
        finally:
            os._exit(0 if sound else 1)
    assert os.waitpid(child, 0)[1] == 0
