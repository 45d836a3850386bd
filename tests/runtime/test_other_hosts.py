"""What macOS and Windows do otherwise, as far as Linux can show it."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

import tosakit
from tests import models
from tests.environment import DIGITS, eventually, require_tool
from tosakit.passes import build, tosa
from tosakit.runtime import direct, thread_pool
from tosakit.runtime.abi import mailbox
from tosakit.runtime.base import host

WITHOUT_POSIX = """
import os, signal, subprocess, sys
import numpy, tosakit
sys.modules["resource"] = sys.modules["fcntl"] = None
subprocess.Popen.kill = subprocess.Popen.terminate
del signal.SIGKILL, signal.SIGXFSZ, signal.SIGHUP, os.sched_getaffinity
from tosakit.passes import build
assert tosakit.verify(sys.argv[1])
try:
    tosakit.compile(build(lambda x: x * x, numpy.float64([1, 2])), target="metal")
except tosakit.Error as error:
    print(error)
"""
AS_WINDOWS_CALLS = """
long run(long (__attribute__((ms_abi)) *f)(void *), void *record) { return f(record); }
void serve(void (__attribute__((ms_abi)) *f)(long, long, long), long a, long b, long c) { f(a, b, c); }
"""


def test_compiling_needs_no_program_on_the_path_and_nothing_that_only_posix_has(tmp_path):
    settings = {"PATH": "", "TOSAKIT_CACHE_DIR": "", "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX, DIGITS], env=settings, capture_output=True, text=True)
    assert done.returncode == 0 and "IREE cannot compile" in done.stdout, done.stderr


@pytest.mark.skipif(host.architecture() != "x86_64", reason="Windows has its own convention only there")
def test_kernels_and_threads_can_be_entered_as_windows_calls(tmp_path, monkeypatch):
    command = [require_tool("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "calls.so"]
    subprocess.run(command, input=AS_WINDOWS_CALLS, text=True, check=True)
    calls, word = ctypes.CDLL(str(tmp_path / "calls.so")), ctypes.c_int64
    x, weights = models.uniform(1, 32, 32, 32), models.uniform(32, 3, 3, 32)
    module = build(lambda x: tosa.conv2d(x, weights), x)
    expected = tosakit.compile(module, threads=2)(x)
    pool = thread_pool.ThreadPool(2, 2)
    monkeypatch.setattr("tosakit.runtime.executable.pool_for", lambda *_: pool)
    monkeypatch.setattr(host, "calls_as_win64", lambda: True)
    monkeypatch.setattr(direct, "_RUN", lambda at: lambda record: calls.run(word(at), record))
    monkeypatch.setattr(thread_pool, "_SERVE", lambda at: lambda *words: calls.serve(*map(word, (at, *words))))
    executable = tosakit.compile(module, threads=2)
    eventually(lambda: np.array_equal(executable(x), expected) and pool._words[mailbox.FINISHED] > 0)
