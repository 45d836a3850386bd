"""Each of the ways in which quantization does better than the least and the greatest value."""

import numpy as np
import pytest

from tests.building import build
from tests.passes.harness import floats
from tests.passes.interpreter import interpret
from tests.passes.quantization.quantizing import decibels, quantized
from tosakit.compiler import tosa
from tosakit.passes.quantization import ranges, rounding
from tosakit.passes.quantization.grids import INT8
from tosakit.passes.quantization.statistics import Statistics

ITEMS = [(floats(64, 16, seed=seed),) for seed in range(8)]
UNSEEN = floats(64, 16, seed=99)


def fidelity(body, items=ITEMS, x=UNSEEN):
    original = build(body, x)
    return decibels(interpret(quantized(original, items)[0], x), interpret(original, x))


def seen(*arrays):
    statistics = Statistics(arrays[0].shape[-1])
    for array in arrays:
        statistics.add(array.astype(np.float32))
    return statistics


def test_a_long_tail_is_clipped():
    values = np.random.default_rng(0).laplace(size=(200_000, 1))
    values[0] = 40
    grids = ranges.least_error(seen(values), None), ranges.whole_range(seen(values), INT8)
    chosen, whole = (decibels(grid.real(grid.integers(values[1:])), values[1:]) for grid in grids)
    assert chosen > whole + 0.5


def test_a_range_ends_where_its_activation_is_flat():
    grid = ranges.least_error(seen(floats(4096, 1) * 30), None, np.tanh)
    assert 255 * grid.scale < 10


def test_pixels_stay_exact():
    pixels = np.random.default_rng(0).normal(100, 10, (50_000, 3)).round()
    pixels[0] = 0, 255, 255
    grid = ranges.least_error(seen(pixels), None)
    assert (grid.scale, grid.zero_point) == (1, -128)


def test_uneven_channels_are_equalized():
    sizes = np.geomspace(1, 200, 16, dtype=np.float32)
    assert fidelity(lambda x: tosa.clamp(x @ (floats(16, 16) * sizes), 0) @ (floats(16, 4) / sizes[:, None])) > 30


def test_equalized_channels_still_stop_at_relu6():
    sizes = np.geomspace(0.02, 2, 16, dtype=np.float32)
    assert fidelity(lambda x: tosa.clamp(x @ (floats(16, 16) * sizes), 0, 6) @ (floats(16, 4) / sizes[:, None])) > 28


def test_the_bias_takes_back_the_mean_error_of_the_weights():
    weights = np.full((16, 4), 1.4, np.float32)
    weights[0] = 127
    items = [(np.concatenate([x[:, :1] / 100, x[:, 1:] / 10 + 1], 1),) for (x,) in ITEMS]
    assert fidelity(lambda x: x @ weights, items, items[0][0]) > 35  # 11 dB without


def test_a_dead_channel_keeps_its_bias():
    weights = floats(16, 4) * np.float32([1, 1e-12, 0, 1])
    assert fidelity(lambda x: x @ weights + np.float32([0, 9, -9, 0])) > 40


def test_a_layer_that_never_fires_is_named():
    with pytest.warns(UserWarning, match="nothing but zeros"):
        quantized(build(lambda x: tosa.clamp(x @ floats(16, 8) - 99, 0) @ floats(8, 2) + 1, UNSEEN), ITEMS)


def test_the_sample_stays_even_and_bounded():
    statistics = seen(*(np.full((4096, 64), call) for call in range(40)))
    assert statistics.rows.size <= 1 << 18
    assert (statistics.low[0], statistics.high[0], round(statistics.rows.mean())) in [(0, 39, 19), (0, 39, 20)]


def test_int8_takes_blocks_only_where_rows_have_outliers():
    weights = floats(16, 512)
    assert rounding.to_int8(weights).block == (1, 512)
    weights[:, 0] = 100
    rounded = rounding.to_int8(weights)
    assert rounded.block == (1, 64) and decibels(rounded.expanded()[:, 64:], weights[:, 64:]) > 42


@pytest.mark.parametrize("size", [1e-20, 1e-3, 1, 1e7])
@pytest.mark.parametrize("block", [32, 64])
def test_rounding_for_short_sums_keeps_within_their_bounds(size, block):
    random = np.random.default_rng(block)
    shape = 40, 256
    kinds = [random.normal(size=shape), random.standard_t(3, shape), random.choice([-1.0, 1.0], shape), np.ones(shape)]
    for weights in kinds:
        weights[0, :64], weights[1] = 0, weights[1] / (1 if size == 1 else 1e4)
        rounded = rounding.to_int8_with_short_sums(weights := np.float32(weights * size), block)
        pairs = rounded.values.astype(int).reshape(-1, 4, 2, 2)
        assert np.abs(pairs.sum(3)).max() <= 128
        assert 240 <= np.abs(pairs).sum((1, 3)).max() <= 255
        assert min(map(decibels, rounded.expanded(np.float32), weights)) > 35


def test_balanced_rounding_keeps_each_rows_sum():
    steps = np.concatenate([floats(50, 9) * 30, np.full((1, 9), 1.4, np.float32), np.zeros((1, 9), np.float32)])
    values = rounding.balanced(steps)
    assert np.abs(values - steps).max() < 1 and np.abs((values - steps).sum(1)).max() <= 0.5


def test_int4_scales_are_searched():
    weights = floats(64, 128)
    blocks = weights.reshape(-1, 32)
    scales = np.abs(blocks).max(1, keepdims=True) / 7
    plain = decibels(np.rint(blocks / scales) * scales, blocks)
    assert decibels(rounding.to_int4(weights, 32).expanded(), weights) > plain + 1


def test_int4_uses_what_it_knows_of_the_inputs():
    weights, mixing = floats(64, 128), floats(128, 128, seed=1) * np.geomspace(1, 0.01, 128, dtype=np.float32)[:, None]
    known, unseen = (floats(512, 128, seed=seed) @ mixing for seed in (2, 3))
    blind, informed = (rounding.to_int4(weights, 32, moments).expanded() for moments in (None, known.T @ known))
    assert decibels(unseen @ informed.T, unseen @ weights.T) > decibels(unseen @ blind.T, unseen @ weights.T) + 4


@pytest.mark.parametrize("size", [0, 1e-20, 1e-6, 1e12])
def test_int4_of_any_magnitude(size):
    weights = floats(4, 64) * np.float32(size)
    assert np.abs(rounding.to_int4(weights, 32).expanded() - weights).max() <= 0.5 * size
