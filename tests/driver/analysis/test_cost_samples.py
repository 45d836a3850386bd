"""The samples on cost print what the docs say that they do."""

import re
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
    for _, _, same, _, _, ratio, speed, moved in rows:
        assert same == "bit for bit" or float(re.fullmatch(r"within (\S+) of Keras", same)[1]) < 1e-5
        median, low, high = map(float, re.fullmatch(r"(\S+) \((\S+) to (\S+)\)", ratio).groups())
        assert low <= median <= high
        # Timings vary, so the verdict is held to the interval beside it, which is rounded: 3% is a difference.
        allowed = {
            "faster": high <= 0.97,
            "slower": low >= 1.03,
            "no measurable difference": high >= 0.97 and low <= 1.03,
        }
        assert allowed[speed]
        assert moved == "0 bytes in 2 reshapes"


def test_gpt2_costs():
    text = output_of("gpt2_costs.py")
    assert f"{13 * 128 * 768:,}  {13 * 768}*batch*seq_len" in text
