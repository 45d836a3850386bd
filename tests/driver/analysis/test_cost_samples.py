"""The samples on cost print what the docs say that they do."""

import subprocess
import sys

import pytest

from tests.environment import SAMPLES

pytestmark = pytest.mark.slow


def output_of(name, *arguments):
    return subprocess.run(
        [sys.executable, SAMPLES / name, *arguments], capture_output=True, text=True, check=True
    ).stdout


def test_dense_as_conv_answers_for_both_back_ends():
    rows = [line.strip("| ").split(" | ") for line in output_of("dense_as_conv.py", "2x8x4").splitlines()[2:]]
    assert [row[1] for row in rows] == ["tuned", "iree"]
    for _, _, same, *_, speed, moved in rows:
        assert same.startswith(("bit for bit", "within"))
        assert speed in ("faster", "slower", "no measurable difference")
        assert moved == "0 bytes in 2 reshapes"


def test_gpt2_costs():
    text = output_of("gpt2_costs.py")
    assert f"{13 * 128 * 768:,}  {13 * 768}*batch*seq_len" in text
