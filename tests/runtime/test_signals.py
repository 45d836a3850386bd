"""A call in progress neither ignores a signal nor spoils the interpreter's exit."""

import subprocess
import sys

import numpy as np
import pytest

import tosakit
from tests import models
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec

INTERRUPTED = """
import signal, sys, tosakit
model = tosakit.load_executable(sys.argv[1])
signal.signal(signal.SIGALRM, signal.default_int_handler)
print(model([1.0]))
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    model([0.0])
except KeyboardInterrupt:
    try:
        model([1.0])
    except tosakit.Error as error:
        print(error)
model.reset()
print(model([1.0]))
"""
DAEMON = """
import sys, threading, time, numpy, tosakit
model, x = tosakit.load_executable(sys.argv[1]), numpy.ones((1, 24, 24, 32), numpy.float32)
model(x)
threading.Thread(target=lambda: [model(x).shape for _ in range(1 << 30)], daemon=True).start()
time.sleep(0.1)
"""


def python(script, executable, folder):
    executable.save(folder / "m.vmfb")
    done = subprocess.run(
        [sys.executable, "-c", script, folder / "m.vmfb"], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_an_endless_loop_can_be_interrupted_and_then_needs_a_reset(tmp_path, backend):
    module = Module()
    total = module.variable("total", np.zeros(1, np.float32))
    with module.function("main", [TensorSpec("x", (1,), np.float32)]) as function:
        [doubled] = tosa.while_loop(lambda x: x < 100.0, lambda x: [x + x], function.arguments)
        total.write(result := total.read() + doubled)
        function.returns([result])
    first, message, again = python(INTERRUPTED, tosakit.compile(module, backend=backend), tmp_path)
    assert (first, again) == ("[128.]", "[128.]")
    assert "call reset()" in message


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_python_exits_cleanly_while_a_daemon_thread_is_in_a_call(tmp_path, backend):
    assert python(DAEMON, tosakit.compile(models.convolutions(), backend=backend, threads=2), tmp_path) == []
