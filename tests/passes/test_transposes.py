import numpy as np
import pytest

from tests.passes.harness import declines, fires, floats, ints
from tosakit.passes import tosa

PASS = "cancel-transposes"
NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
X = floats(2, 3, 5, 7)


def conv(x, channels=4, kernel=3, seed=0):
    """As the torch frontend writes it."""
    weight = floats(channels, kernel, kernel, x.shape[1], seed=seed) / 4
    return tosa.conv2d(x.transpose(NHWC), weight, pad="same").transpose(NCHW)


def pool(x):
    return tosa.max_pool2d(x.transpose(NHWC), 2).transpose(NCHW)


BETWEEN = {
    "nothing": lambda y: y,
    "activation": tosa.gelu,
    "batch norm": lambda y: (y - floats(4, 1, 1)) * floats(4, 1, 1, seed=1),
    "full constant": lambda y: y + floats(4, 5, 7),
    "residual": lambda y: tosa.clamp(conv(tosa.tanh(conv(y))) + y, 0),
    "pool": lambda y: pool(tosa.clamp(y, 0)),
    "pad": lambda y: tosa.pad(y, [(0, 1), (2, 0), (1, 3), (0, 2)], 0.5),
    "slice": lambda y: y[1:, 1:3, :4, 2:],
    "concat": lambda y: tosa.concat([y, conv(y, 2), -y], 1),
    "reverse and tile": lambda y: tosa.tile(tosa.reverse(y, 2), (1, 2, 1, 3)),
    "reduction": lambda y: tosa.softmax(y, 1) + tosa.reduce_max(y, 3, keepdims=True),
    "squeeze and excite": lambda y: y * tosa.sigmoid(conv(tosa.mean(y, (2, 3), keepdims=True), 4, 1)),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_outermost_two_remain(name):
    assert fires(PASS, lambda x: conv(BETWEEN[name](conv(x))), X)["transpose"] == 2


def test_a_classifier_keeps_one():
    assert fires(PASS, lambda x: tosa.mean(tosa.clamp(conv(x), 0), (2, 3)) @ floats(4, 9), X)["transpose"] == 1


def test_one_dimensional_convolutions_cancel_across_their_reshapes():
    def conv1d(x):
        y = tosa.conv2d(tosa.expand_dims(x, 2).transpose(NHWC), floats(4, 1, 3, x.shape[1]), pad="same")
        return y.transpose(NCHW).reshape(x.shape[0], 4, -1)

    def body(x):
        y = conv1d(x)
        return conv1d(tosa.pad(tosa.tanh(conv1d(y)) + y, [(0, 0), (0, 0), (2, 0)]))

    assert fires(PASS, body, floats(2, 3, 5))["transpose"] == 2


def test_chains_merge_and_a_free_one_becomes_a_reshape():
    assert fires(PASS, lambda x: x.transpose(NHWC).transpose(NHWC), X) == {"transpose": 1}
    assert fires(PASS, lambda x: x.transpose(NHWC), floats(2, 3, 1, 1)) == {"reshape": 1}


def test_a_square_tensor_meets_its_own_transpose():
    fires(PASS, lambda x: (tosa.exp(x.transpose(1, 0)) - x.transpose(1, 0) * x).transpose(1, 0), floats(4, 4))


def test_near_misses():
    declines(PASS, "less data", lambda x: tosa.exp(x.transpose(NHWC)), X)
    declines(PASS, "less data", lambda x, y, z: (x + y + z).transpose(NHWC), X, X, X)
    declines(PASS, "less data", lambda x: x.transpose(NHWC).reshape(2, 7, 5, 3).transpose(NCHW), X)

    def per_channel(x):
        return tosa.rescale(x.transpose(1, 0), [1 << 29, 1 << 30], 31, np.int8).transpose(1, 0)

    declines(PASS, "less data", per_channel, ints(2, 3, dtype=np.int32))
