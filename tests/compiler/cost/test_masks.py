"""A constant mask is no weight: it is not a parameter, and no precision shrinks it."""

import numpy as np
import pytest

import tosakit
from tests.building import build
from tosakit.compiler import tosa

SCORES, VISIBLE = np.zeros((8, 8), np.float32), np.tri(8, dtype=bool)


def counts(body):
    cost = tosakit.cost(build(body, SCORES), weight_bytes=0.5, activation_bytes=2)
    return cost.parameter_bytes, cost.weight_bytes_read, cost.activation_bytes_read - 64 * 2


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_an_added_mask(hidden):
    assert counts(lambda x: x + np.where(VISIBLE, 0, hidden)) == (0, 0, 64 * 4)


def test_a_mask_of_bools():
    assert counts(lambda x: tosa.select(VISIBLE, x, -np.inf)) == (0, 0, 64)


@pytest.mark.parametrize("bias", [np.zeros((8, 8)), np.where(VISIBLE, 0.5, -np.inf), np.where(VISIBLE, 0, -3)])
def test_a_bias_is_no_mask(bias):
    assert counts(lambda x: x + bias) == (32, 32, 0)
