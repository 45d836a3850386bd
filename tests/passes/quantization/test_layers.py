"""Each kind of layer becomes conforming integer TOSA that stays near the float result."""

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.compiler.formats.arm import reference_outputs
from tests.passes.harness import floats, ops_of
from tests.passes.interpreter import interpret
from tests.passes.quantization.quantizing import decibels, has_floats, quantized
from tosakit.compiler import tosa
from tosakit.compiler.formats.conformance import check

SHAPE = (2, 6, 6, 8)
ITEMS = [(floats(*SHAPE, seed=seed) + 0.5, 3 * floats(*SHAPE, seed=100 + seed)) for seed in range(6)]
RANKS = np.eye(8, dtype=np.float32)[np.arange(72).reshape(2, 6, 6) % 8]
CAUSAL = np.tri(6, 8, dtype=bool)


def visible(y):
    """Made of a position, which rounding does not tip."""
    return tosa.argmax(y * 1e-9 + RANKS, 3)[..., None] >= np.arange(8)


def masked_mean(x, mask):
    total = tosa.reduce_sum(x * tosa.cast(mask, np.float32), 3, keepdims=True)
    return tosa.broadcast_to(total, SHAPE) / tosa.cast(tosa.reduce_sum(mask, 3, keepdims=True), np.float32)


def norm_as_tensorflow_spells_it(x):
    mean = tosa.mean(x, 2, keepdims=True)
    scale = tosa.rsqrt(tosa.mean((centred := x - mean) * centred, 2, keepdims=True) + 1e-3) * floats(8)
    return x * scale + (floats(8, seed=1) - mean * scale)


LAYERS = {
    "conv2d": lambda x, y: tosa.clamp(tosa.conv2d(x, floats(5, 3, 3, 8), floats(5), pad="same", stride=2), 0, 6),
    "depthwise": lambda x, y: tosa.depthwise_conv2d(x, floats(3, 3, 8, 2), floats(16), pad="same", dilation=2),
    "transposed": lambda x, y: tosa.transpose_conv2d(x, floats(4, 3, 3, 8), floats(4), stride=2),
    "conv3d": lambda x, y: tosa.conv3d(x[None], floats(4, 2, 3, 3, 8), floats(4)),
    "dense": lambda x, y: x @ floats(8, 11) + floats(11),
    "batch of weights": lambda x, y: x.reshape(2, 36, 8) @ floats(2, 8, 3),
    "product of inputs": lambda x, y: x @ y.transpose(0, 1, 3, 2) * 0.25,
    "add": lambda x, y: tosa.clamp(x + y, 0),
    "sub": lambda x, y: x - y[:, :1],
    "mul": lambda x, y: x * y[:, :1, :1],
    "per channel": lambda x, y: 2 - (x * floats(8) + floats(8)),
    "scalars": lambda x, y: x * 0.1 + 7,
    "grows": lambda x, y: x[:, :1] + floats(6, 1, 8),
    "concat": lambda x, y: tosa.concat([x, tosa.tanh(y), floats(2, 6, 6, 1)], 3),
    "maximum": lambda x, y: tosa.maximum(x, y),
    "prelu": lambda x, y: tosa.select(x >= 0, x, x * floats(8)),
    "max pool": lambda x, y: tosa.max_pool2d(x, 3, stride=2, pad=1),
    "average pool": lambda x, y: tosa.avg_pool2d(x, 2, pad=(0, 1, 0, 1)),
    "global pool": lambda x, y: tosa.avg_pool2d(x, 6),
    "mean": lambda x, y: tosa.mean(x, (1, 2)),
    "sum of rows": lambda x, y: tosa.reduce_sum(x, 3),
    "reduce max": lambda x, y: tosa.reduce_max(x, 1),
    "pad": lambda x, y: tosa.pad(tosa.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]), [(0, 0)] * 3 + [(1, 0)], 9.0),
    "bilinear": lambda x, y: tosa.resize(x, (12, 12), (4, 2, 4, 2), (-1, -1), mode="BILINEAR"),
    "nearest": lambda x, y: tosa.resize(x, (12, 12), (4, 2, 4, 2), (-1, -1), mode="NEAREST_NEIGHBOR"),
    "swish": lambda x, y: x * tosa.sigmoid(x),
    "gelu": lambda x, y: tosa.gelu(y, approximate=True),
    "hard swish": lambda x, y: y * tosa.clamp(y + 3, 0, 6) / 6,
    "leaky relu": lambda x, y: tosa.select(x > 0, x, x * 0.1),
    "shared step": lambda x, y: (half := x * 0.5) * tosa.tanh(half) + half * y,
    "two formulas": lambda x, y: tosa.mean(gate := tosa.sigmoid(y * 0.3), 1, keepdims=True) + tosa.exp(gate),
    "saturated": lambda x, y: tosa.sigmoid(x * y * 20),
    "compared formula": lambda x, y: tosa.select(abs(y) > 100, y, x),
    "softmax": lambda x, y: tosa.softmax(x),
    "softmax down": lambda x, y: tosa.softmax(x, 1),
    "log softmax": lambda x, y: tosa.log_softmax(y) + tosa.softmax(y),
    "added mask": lambda x, y: tosa.softmax(x + np.where(CAUSAL, 0, -np.inf).astype(np.float32)),
    "selected mask": lambda x, y: tosa.softmax(tosa.select(CAUSAL, x, -1e9)),
    "computed mask": lambda x, y: tosa.softmax(x + tosa.select(visible(y), 0.0, -np.inf)),
    "mask of flags": lambda x, y: tosa.softmax(x + (floats(8) + (1 - tosa.cast(visible(y), np.float32)) * -1e9)),
    "masked zeros": lambda x, y: tosa.select(visible(y), x, 0.0),
    "masked maximum": lambda x, y: tosa.reduce_max(tosa.select(visible(y), y, -np.inf), 3),
    "layer norm": lambda x, y: tosa.layer_norm(x, weight=floats(8), bias=floats(8, seed=1)),
    "norm of quiet rows": lambda x, y: tosa.layer_norm(x * np.geomspace(1, 0.1, 6, dtype=np.float32)[:, None]),
    "group norm": lambda x, y: tosa.layer_norm(x.reshape(2, 36, 2, 4), (1, 3)),
    "rms norm": lambda x, y: y * tosa.rsqrt(tosa.mean(y * y, -1, keepdims=True) + 1e-6) * floats(8),
    "large epsilon": lambda x, y: y / tosa.sqrt(tosa.mean(y * y, -1, keepdims=True) + 9),
    "l2 norm": lambda x, y: x / tosa.clamp(tosa.sqrt(tosa.reduce_sum(x * x, -1, keepdims=True)), 1e-12),
    "over a sum": lambda x, y: x / tosa.reduce_sum(y - 9, 3, keepdims=True),
    "masked mean": lambda x, y: masked_mean(x, tosa.cast(visible(y), np.int32)),
    "tensorflow's norm": lambda x, y: norm_as_tensorflow_spells_it(y),
}


def all_layers(x, y):
    return [layer(x, y) for layer in LAYERS.values()]


@pytest.fixture(scope="module")
def original():
    module = build(all_layers, *ITEMS[0])
    return module, tosakit.compile(module, threads=1)(*ITEMS[0])


@pytest.fixture(scope="module", params=["int8", "int16"])
def outcome(request, original):
    module = tosakit.quantize(original[0], request.param, ITEMS, integer_io=True, min_snr_db=0)  # so no repairs
    executable = tosakit.compile(module, threads=1)
    inputs = [spec.quantize(x) for spec, x in zip(executable.inputs, ITEMS[0], strict=True)]
    return module, executable, inputs, executable(*inputs), original[1]


def test_nothing_stays_float_and_all_conforms(outcome):
    module, executable, *_ = outcome
    found = check(module)
    assert (has_floats(module), found.violations) == (False, [])
    assert (found.profiles, found.extensions) == (["PRO-INT"], ["EXT-INT16"] * (executable.inputs[0].dtype == np.int16))


def test_each_layer_is_near_its_float_result(outcome):
    _, executable, _, results, expected = outcome
    ratios = {
        name: decibels(spec.dequantize(got), wanted)
        for name, spec, got, wanted in zip(LAYERS, executable.outputs, results, expected, strict=True)
    }
    has_int8_weights = list(LAYERS)[:5]
    floors = {name: 30 if results[0].dtype == np.int8 else 40 if name in has_int8_weights else 65 for name in LAYERS}
    assert {name: ratio for name, ratio in ratios.items() if ratio < floors[name]} == {}


def test_arms_reference_model_gives_the_same_bits(outcome, tmp_path):
    module, _, inputs, results, _ = outcome
    for name, got, expected in zip(LAYERS, results, reference_outputs(module, inputs, tmp_path), strict=True):
        np.testing.assert_array_equal(got, expected, err_msg=name)


def convolve(x, seed=0):
    return tosa.conv2d(x, floats(8, 3, 3, 8, seed=seed) / 8, floats(8, seed=seed), pad="same")


def test_floats_are_converted_once_each_way_and_relu_costs_nothing():
    def body(x, y):
        return convolve(tosa.clamp(convolve(tosa.clamp(convolve(x), 0), 1) + x, 0), 2)

    module, _ = quantized(build(body, *ITEMS[0]), ITEMS)
    ops = ops_of(module)
    assert (ops["cast"], ops["clamp"], ops["rescale"]) == (2, 0, 6)
    assert {op.origin.op for op in module.walk() if op.name == "tosa.cast"} == {"QUANTIZE", "DEQUANTIZE"}


@pytest.mark.parametrize(
    ("middle", "op", "reason"),
    [
        (lambda x, y: tosa.layer_norm(x, weight=floats(8)), "rsqrt", "faster in floats"),
        (lambda x, y: x * tosa.log(tosa.reduce_sum(abs(y), 3, keepdims=True)), "log", "of a statistic"),
        (lambda x, y: tosa.softmax(x + tosa.floor(tosa.sigmoid(y) + 0.8) * 3e38 - 3e38), "exp", "mask"),
        (lambda x, y: tosa.softmax(x + (1 - tosa.clamp(y + 99, 0, 1)) * -1e4), "exp", "mask"),
        (lambda x, y: tosa.reduce_product(tosa.tanh(x), 1, keepdims=True), "reduce_product", "no integer form"),
        (lambda x, y: x * tosa.tanh(tosa.reciprocal(y) * 1e-3), "reciprocal", "too steep"),
    ],
)
def test_what_stays_float_has_a_reason_and_its_neighbours_are_still_integers(middle, op, reason):
    original = build(lambda x, y: convolve(middle(convolve(x), y), 1), *ITEMS[0])
    module, reasons = quantized(original, ITEMS)
    assert reason in reasons[op]
    assert [each.result.dtype for each in module.walk() if each.name == "tosa.conv2d"] == [np.int32] * 2
    assert decibels(interpret(module, *ITEMS[0]), interpret(original, *ITEMS[0])) > 30


def test_scores_beside_boxes_keep_their_digits():
    original = build(lambda x, y: tosa.concat([convolve(x) * 300, tosa.sigmoid(convolve(y, 1))], 3), *ITEMS[0])
    module, reasons = quantized(original, ITEMS)
    assert "very different sizes" in reasons["concat"]
    assert decibels(*(interpret(each, *ITEMS[0])[0][..., 8:] for each in (module, original))) > 30


def test_attention_stays_float_for_a_cpu_and_dense_layers_hand_it_their_sums():
    def body(x, y):
        queries, keys, values = (x @ (floats(8, 8, seed=seed) / 4) for seed in range(3))
        return tosa.layer_norm(x + tosa.softmax(queries @ keys.transpose(0, 1, 3, 2) * 0.3) @ values)

    module, _ = quantized(original := build(body, *ITEMS[0]), ITEMS)
    kinds = [(op.name, op.result.dtype) for op in module.walk() if op.name in ("tosa.conv2d", "tosa.matmul")]
    assert kinds == [("tosa.conv2d", np.int32)] * 3 + [("tosa.matmul", np.float32)] * 2
    assert ops_of(module)["rescale"] == 0
    assert decibels(interpret(module, *ITEMS[0]), interpret(original, *ITEMS[0])) > 35


def test_a_sum_that_is_spread_along_another_axis_is_no_norm():
    def body(x, y):
        return x * tosa.rsqrt(tosa.reduce_sum(x * x, 1, keepdims=True)).reshape(2, 6, 1, 8)

    assert "of a statistic" in quantized(build(body, *ITEMS[0]), ITEMS, integer_io=True)[1]["rsqrt"]
