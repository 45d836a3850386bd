import numpy as np
import pytest

from tests.passes.harness import declines, fires, floats, ints
from tosakit.passes import tosa

PASS = "fold-reshapes"
X = floats(2, 3, 4)


def test_chains_merge_or_vanish():
    assert fires(PASS, lambda x: x.reshape(6, 4).reshape(24).reshape(4, 6), X) == {"reshape": 1}
    assert fires(PASS, lambda x: x.reshape(6, 4).reshape(2, 3, 4), X) == {}


@pytest.mark.parametrize(
    "between",
    [
        tosa.tanh,
        lambda x: x * 2 + floats(4),
        lambda x: x + floats(6, 1),
        lambda x: x * floats(6, 4),
        lambda x: tosa.select(x > 0, x, -x),
        tosa.softmax,
    ],
)
def test_reshapes_cancel_through(between):
    assert "reshape" not in fires(PASS, lambda x: between(x.reshape(6, 4)).reshape(2, 3, 4), X, exact=True)


def test_per_channel_rescale_needs_its_axis():
    def rescale(x):
        return tosa.rescale(x, (1 << 29) + np.arange(x.shape[-1]) * 10**7, 31, np.int8)

    x = ints(2, 3, 4, dtype=np.int32)
    assert fires(PASS, lambda x: rescale(x.reshape(6, 4)).reshape(2, 3, 4), x) == {"rescale": 1}
    declines(PASS, "axis of the scales", lambda x: rescale(x.reshape(4, 6)), x)


def test_a_table_keeps_its_entries():
    assert fires(PASS, lambda x: tosa.table(x.reshape(256), ints(256)).reshape(16, 16), ints(16, 16)) == {"table": 1}


def test_near_misses():
    declines(PASS, "changes the shape", lambda x: x.reshape(6, 4), X)
    declines(PASS, "splits or merges", lambda x: x.reshape(4, 6) + floats(6), X)
    declines(PASS, "splits or merges", lambda x: tosa.reduce_sum(x.reshape(6, 4), 0, keepdims=True), X)
    declines(PASS, "different shapes", lambda x, y: x.reshape(6, 4) + y.reshape(6, 4), X, floats(24))
