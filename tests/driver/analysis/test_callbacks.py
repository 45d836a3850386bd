"""`verify` and `benchmark` take whatever `compile` does, and so can judge a user's device."""

import inspect

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.passes.harness import floats


@pytest.mark.parametrize("function", [tosakit.verify, tosakit.benchmark])
def test_the_keywords_are_those_of_compile(function):
    assert inspect.signature(tosakit.compile).parameters.keys() <= inspect.signature(function).parameters.keys()


def test_a_device_is_checked_and_timed_through_its_callback():
    device = tosakit.Device(name="adder", ops=["add"], types=["float32"], passes="none")
    parts = tosakit.partition(build(lambda x, y: x + y, floats(4), floats(4)), device)
    right, wrong = ({"adder": lambda part, x, y, op=op: op(x, y)} for op in (np.add, np.subtract))
    assert tosakit.verify(parts, callbacks=right)
    assert not tosakit.verify(parts, callbacks=wrong)
    assert tosakit.benchmark(parts, callbacks=right, seconds=0.01).compiled.calls
