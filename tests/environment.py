"""Where the project's files are, and the outside programs that some tests need."""

import os
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT / "samples"
DIGITS = SAMPLES / "digits.tflite"
DIGIT = SAMPLES / "digit.npy"  # a six


def unavailable(reason):
    """Skip the test, except in CI, which installs everything and must not pass by skipping."""
    if os.environ.get("TOSAKIT_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_tool(name):
    """The path of a program on PATH."""
    return shutil.which(name) or unavailable(f"{name} is not on PATH")


def eventually(condition):
    """Wait for another thread or process, however loaded the machine is."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
