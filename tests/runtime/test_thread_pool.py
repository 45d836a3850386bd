"""Calls on several threads: the helpers never change a result, and cost nothing while no model runs."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tosakit
from tests import models
from tests.building import build
from tests.compiler.frontends.tflite.harness import assert_agree
from tests.environment import eventually
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.backend import compile_module
from tosakit.compiler.cpu.codegen.elementwise import RULES
from tosakit.runtime.abi import mailbox
from tosakit.runtime.executable import Executable, manifest_of
from tosakit.runtime.thread_pool import ThreadPool, pool_for

X = models.uniform(1, 24, 24, 32)


@pytest.fixture(scope="module")
def vmfb(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "three.vmfb"
    tosakit.compile(models.convolutions(), threads=3).save(path)
    return path


@pytest.fixture(scope="module")
def expected(vmfb):
    alone = tosakit.load_executable(vmfb, threads=1)(X)
    np.testing.assert_allclose(alone, models.litert(models.convolutions())(X)[0], atol=1e-5)
    return alone


@pytest.mark.parametrize("threads", [2, 3])
def test_helpers_do_part_of_the_work_and_the_result_is_the_same(vmfb, expected, threads):
    executable, pool = tosakit.load_executable(vmfb, threads), pool_for(threads, 2)
    before = pool._words[mailbox.FINISHED]

    def helpers_did_fifty_tasks():
        for _ in range(50):
            np.testing.assert_array_equal(executable(X), expected)
        return pool._words[mailbox.FINISHED] >= before + 50

    eventually(helpers_did_fifty_tasks)
    assert executable.threads == threads == len(pool._helpers) + 1


def test_an_op_that_is_left_to_iree_leaves_the_others_to_the_helpers(monkeypatch):
    monkeypatch.delitem(RULES, "tosa.abs")
    weight = models.uniform(32, 3, 3, 32)
    module = build(lambda x: tosa.conv2d(abs(tosa.conv2d(x, weight)), weight), X)
    executable, pool = Executable(compile_module(module, threads=2), 2), pool_for(2, 2)
    before = pool._words[mailbox.FINISHED]
    eventually(lambda: [executable(X) for _ in range(50)] and pool._words[mailbox.FINISHED] > before)
    [left] = manifest_of(executable).kernels.left_to_iree
    assert left.startswith("tosa.abs")
    assert_agree(executable(X), interpret(module, X)[0], 1e-4)


def test_an_interrupted_start_gives_no_two_helpers_one_number(vmfb, expected, monkeypatch):
    pool, start = ThreadPool(3, 2), threading.Thread.start
    monkeypatch.setattr("tosakit.runtime.executable.pool_for", lambda *_: pool)

    def interrupted(thread):
        monkeypatch.setattr(threading.Thread, "start", start)
        start(thread)
        raise KeyboardInterrupt

    executable, others = tosakit.load_executable(vmfb, 3), threading.active_count()
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        executable(X)
    for _ in range(50):
        np.testing.assert_array_equal(executable(X), expected)
    eventually(lambda: len(pool._helpers) == 2 and threading.active_count() <= others + 2)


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
    eventually(lambda: pool_for(2, 2)._asleep == 1)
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
            sound = np.array_equal(executable(X), expected) and pool_for(2, 2)._helpers[0].is_alive()
        finally:
            os._exit(0 if sound else 1)
    assert os.waitpid(child, 0)[1] == 0
