"""The lowering of PyTorch's quantize and dequantize pairs, spelled here as its frontend spells them."""

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.passes.harness import floats, ints, ops_of
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.tosa.patterns import compact

X = floats(1, 6, 6, 8)
WEIGHTS = compact.Weights(ints(8, 3, 3, 8), np.abs(floats(8, 1, 1, 1)) / 1000 + np.float32(1e-4))


def pair(x, scale, zero_point, high=127, op="quantize_per_tensor"):
    with tosa.Origin("observer", op, 0).location():
        steps = tosa.cast(tosa.cast(x * (1 / scale), np.int16), np.int32) + zero_point
        q = tosa.cast(tosa.clamp(steps, -128, high), np.int8)
        return tosa.cast(tosa.cast(q, np.int32) - zero_point, np.float32) * scale


def convolve(x, weights=WEIGHTS):
    return tosa.conv2d(x, weights.tensor(), floats(8), pad="same")


def lowered(body, step):
    original = build(body, X)
    module = tosakit.optimize(original, "lower-quantized")
    errors = np.abs(interpret(module, X)[0] - interpret(original, X)[0])
    assert errors.max() <= 1.01 * step and (errors > 0).mean() < 0.05
    return module


def integer_convolutions(module):
    return [op.result.dtype.kind == "i" for op in module.walk() if op.name == "tosa.conv2d"]


def test_a_residual_block_has_no_float_inside():
    def body(x):
        x = pair(x, 0.03, 5)
        y = pair(tosa.max_pool2d(tosa.clamp(convolve(x), 0), 3, pad=1), 0.02, -128, high=-1)
        return pair(tosa.clamp(x + y, 0, 6), 0.031, -128)

    module = lowered(body, 0.031)
    assert integer_convolutions(module) == [True]
    assert sum(op.result.dtype.kind == "f" for op in module.walk() if op.name == "tosa.cast") == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda x: pair(convolve(x), 0.03, 5),
        lambda x: pair(tosa.conv2d(pair(x, 0.03, 5), WEIGHTS.expanded()), 0.03, 5),
        lambda x: pair(convolve(pair(x, 0.03, 5), compact.Weights(WEIGHTS.values, WEIGHTS.scale.T)), 0.03, 5),
        lambda x: pair(convolve(pair(x, 0.03, 5, op="QUANTIZE")), 0.03, 5, op="QUANTIZE"),
    ],
    ids=["float input", "float weights", "scales by input", "not PyTorch's"],
)
def test_what_was_not_rounded_stays_float(body):
    assert integer_convolutions(lowered(body, 0)) == [False]


def test_a_result_that_is_read_as_floats_is_an_integer_product_that_is_not_rounded():
    original = build(lambda x: [y := convolve(pair(x, 0.03, 5)), pair(y, 0.03, 5)], X)
    module = tosakit.optimize(original, "lower-quantized")
    assert integer_convolutions(module) == [True]
    np.testing.assert_allclose(interpret(module, X)[0], interpret(original, X)[0], atol=1e-5)


def test_an_average_is_not_rounded_where_pytorch_does_not():
    module = lowered(lambda x: tosa.avg_pool2d(pair(x, 0.03, 5), 2), 0)
    assert ops_of(module)["avg_pool2d"] == 1
