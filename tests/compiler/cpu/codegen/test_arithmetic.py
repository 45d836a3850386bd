"""The vector functions against float64, and RESCALE against TOSA's definition in unbounded integers."""

import math

import numpy as np
import pytest

from tests.building import build, run
from tosakit.compiler import tosa
from tosakit.runtime.base import host

FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
MAGNITUDES = np.concatenate([np.geomspace(1e-30, 1e30, 20_000), np.linspace(0, 90, 50_000), [np.inf, np.nan]])
X = np.concatenate([MAGNITUDES, -MAGNITUDES]).astype(np.float32)


@pytest.fixture(scope="module")
def computed():
    return dict(zip(FUNCTIONS, run(build(lambda x: [getattr(tosa, f)(x) for f in FUNCTIONS], X), X), strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_a_few_units_in_the_last_place(computed, name):
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](X.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(computed[name], expected, rtol=4 * np.finfo(np.float32).eps, atol=2e-38)


def test_the_exponential_of_a_softmax_is_the_usual_one():
    x = np.append(np.linspace(-100, 0, 10_000), -np.inf).astype(np.float32)
    usual, shifted = run(build(lambda x: [tosa.exp(x), tosa.exp(x - tosa.reduce_max(x, keepdims=True))], x), x)
    np.testing.assert_array_equal(shifted, usual)


def rescaled(x, multiplier, shift, rounding, zero_point, dtype):
    bias = 1 << (shift - 1)
    if rounding == "DOUBLE_ROUND" and shift > 31:
        bias += 1 << 30 if x >= 0 else -(1 << 30)
    return min(max(((x * multiplier + bias) >> shift) + zero_point, np.iinfo(dtype).min), np.iinfo(dtype).max)


@pytest.mark.parametrize("source", ["int8", "int16", "int32"])
def test_rescale_is_exact(source):
    """A narrow input takes the 32-bit path and a wide one the 64-bit path. Multipliers with few bits make ties."""
    random, limits, channels = np.random.default_rng(0), np.iinfo(source), 11
    x = random.integers(limits.min, limits.max, (600, channels), source, endpoint=True)
    x = x >> random.integers(0, limits.bits, x.shape, source)
    x[:2] = [[limits.min], [limits.max]]
    cases = []
    for dtype, zero_point in [("int8", -128), ("int8", 7), ("int16", 0), ("int32", 0)]:
        for rounding in ("SINGLE_ROUND", "DOUBLE_ROUND"):
            multipliers = random.integers(1 << 30, 1 << 31, channels)
            multipliers[::2] &= -1 << 28
            shifts = random.integers(limits.bits + 1, 46, channels) if len(cases) % 3 else np.arange(channels) + 33
            cases.append((multipliers, shifts, rounding, zero_point, dtype))

    def body(x):
        return [
            tosa.rescale(x, multipliers, shifts, dtype, output_zp=zero_point, rounding=rounding)
            for multipliers, shifts, rounding, zero_point, dtype in cases
        ]

    for got, (multipliers, shifts, *rest) in zip(run(build(body, x), x), cases, strict=True):
        scales = list(zip(multipliers.tolist(), shifts.tolist(), strict=True))
        expected = [[rescaled(v, *scale, *rest) for v, scale in zip(row, scales, strict=True)] for row in x.tolist()]
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("target", ["host", "x86-64-v2"] if host.architecture() == "x86_64" else ["host"])
def test_int8_tables_at_every_width(target):
    entries = np.random.default_rng(0).permutation(np.arange(-128, 128)).astype(np.int8)
    arrays = [np.arange(size).astype(np.int8) * np.int8(37) for size in (1, 3, 7, 9, 17, 300)]
    module = build(lambda *xs: [tosa.table(x, entries) for x in xs], *arrays)
    for got, x in zip(run(module, *arrays, target=target), arrays, strict=True):
        np.testing.assert_array_equal(got, entries[x.astype(int) + 128])
