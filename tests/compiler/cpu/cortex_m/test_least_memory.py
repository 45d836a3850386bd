"""A microcontroller's plan takes far less memory than its tensors do, and computes the same."""

import numpy as np
import pytest

from tests.building import build
from tests.compiler.cpu.cortex_m.board import check_on_board, on_board
from tests.compiler.cpu.networks import CHANNELS, SAME, Network
from tosakit.compiler import tosa
from tosakit.compiler.lowerings.scan import scan

WINDOW = {"kernel": (3, 3), "stride": (1, 1), "dilation": (1, 1), "padding": SAME}


def test_depthwise_layers_work_in_place():
    """Seven rows are too few for strips to save anything."""
    network = Network("int8", 0)
    x = network.pointwise(network.input((1, 7, 20, 4)), 32)
    for _ in range(6):
        x = network.depthwise(x, 1, **WINDOW)
    library = check_on_board(network.returns(network.pointwise(x, 4)), "m55")
    assert library.interface.memory_bytes < 1.5 * 7 * 20 * 32


def test_large_early_layers_exist_only_as_strips():
    network = Network("int8", 0)
    x = network.depthwise(network.conv(network.input((1, 64, 16, 3)), 32, **WINDOW), 1, **WINDOW)
    library = check_on_board(network.returns(network.pointwise(x, 2)), "m4")
    assert library.interface.memory_bytes < 64 * 16 * 32 / 8


def test_each_branch_is_finished_before_the_next_begins():
    random = np.random.default_rng(0)
    x, up, down = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((1, 8), (4, 8, 500), (4, 500, 8)))

    def branches(x):
        wide = [x @ weight for weight in up]
        return sum((y @ weight for y, weight in zip(wide, down, strict=True)), x)

    library = on_board(build(branches, x), "m4", passes="none")
    np.testing.assert_array_equal(library(x)[0], branches(x))
    assert library.interface.memory_bytes < 2 * 500 * 4


def test_a_recurrence_projects_each_input_in_its_own_step():
    random = np.random.default_rng(0)
    x, weight = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((30, 3), (3, 64)))

    def recurrence(x):
        first = tosa.full((1, 4), 0, np.float32)
        return scan(lambda sums, state: [state + tosa.reduce_max(sums.reshape(16, 4), 0)], x @ weight + 1, [first])[0]

    library = on_board(build(recurrence, x), "m4")
    np.testing.assert_array_equal(library(x)[0][:, 0], (x @ weight + 1).reshape(30, 16, 4).max(1).cumsum(0))
    assert library.interface.memory_bytes < 30 * 64 * 4 / 4


@pytest.mark.slow
@pytest.mark.parametrize(("core", "dtype"), [("m4", "int8"), ("m55", "uint8"), ("m55", "int8"), ("m7", "float32")])
def test_random_networks(core, dtype):
    network = Network(dtype, core)
    layers = [network.conv, network.pointwise, network.depthwise, network.pool, network.pad, network.activation]
    layers += [network.residual, network.residual, network.branches, network.excite, network.resize]
    draw = network.random
    x = network.input((1, draw.randint(12, 40), draw.randint(1, 20), draw.choice(CHANNELS[:10])))
    for _ in range(7):
        x = draw.choice(layers)(x)
    check_on_board(network.returns(x), core)
