"""`quantize` measures what it made, and repairs it or refuses."""

import warnings

import numpy as np
import pytest

import tosakit
from tests import commands
from tests.building import build
from tests.compiler.cpu.stages import stage_names
from tests.passes.harness import floats
from tests.passes.interpreter import interpret
from tests.passes.quantization.quantizing import decibels, has_floats
from tosakit.building.quantization import search
from tosakit.building.quantization.parts import parts_of
from tosakit.building.quantization.schemes import LEVELS, STATIC
from tosakit.compiler import tosa
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.abi.signature import TensorSpec

pytestmark = pytest.mark.filterwarnings("ignore:these layers")

MEAN, DEVIATION = np.float32([101325, 21, 0.4, 0.002]), np.float32([800, 4, 0.1, 0.0005])
READINGS = [MEAN + DEVIATION * floats(8, 4, seed=seed) for seed in range(20)]
NOISE = [floats(8, 32, seed=seed) for seed in range(20)]


def layer(name, body, *operands):
    with tosa.Origin(name, "Layer", sum(map(ord, name))).location():
        return body(*operands)


def dense(name, x, weights):
    return layer(name, tosa.matmul, x, np.float32(weights))


def sensors(x):
    return dense(
        "last",
        tosa.clamp(dense("first", layer("scaler", lambda: (x - MEAN) / DEVIATION), floats(4, 32)), 0),
        floats(32, 4),
    )


def two_layers(x):
    return dense("small", dense("large", x, floats(32, 256)), floats(256, 2))


def results(module, items):
    source, result = module.signatures[0].inputs[0], module.signatures[0].outputs[0]
    outputs = np.stack([interpret(module, source.quantize(x) if source.scale else x)[0] for x in items])
    return result.dequantize(outputs) if result.scale else outputs


def fidelity(module, original, items, part=...):
    return decibels(results(module, items)[part], results(original, items)[part])


def test_only_the_layer_that_ruins_the_result_is_repaired_and_the_command_says_so(tmp_path):
    build(sensors, READINGS[0]).save(tmp_path / "m.mlirbc")
    np.save(tmp_path / "x.npy", READINGS[:16])
    arguments = tmp_path / "m.mlirbc", "--calibration", tmp_path / "x.npy", "-o", tmp_path / "q.mlirbc"
    report = commands.as_json("quantize", *arguments)
    assert report["repairs"] == [{"layer": "scaler", "op": "Layer", "form": "float"}]
    measured = fidelity(*(tosakit.load(tmp_path / name) for name in ("q.mlirbc", "m.mlirbc")), READINGS[16:])
    assert 25 < measured < report["snr_db"] + 6


def test_an_input_that_no_integers_can_hold_is_refused_by_name():
    with pytest.raises(tosakit.Error, match=r"only -?\d+\.\d dB .* floor is 15\. The loss is in .*input 'x0'"):
        tosakit.quantize(build(sensors, READINGS[0]), "int8", READINGS, integer_io=True)


def test_a_refusal_sees_the_blame_that_the_search_spent_its_trials_on(monkeypatch):
    blame, seen = search._NoiseModel.blame, []
    monkeypatch.setattr(search._NoiseModel, "blame", lambda *given: seen.append(blame(*given)) or seen[-1])
    monkeypatch.setattr(search, "_WORK", 0)
    monkeypatch.setattr(search, "_FEWEST_TRIALS", 3)
    with pytest.raises(tosakit.Error, match="input 'x0'"):
        tosakit.quantize(build(sensors, READINGS[0]), "int8", READINGS, integer_io=True)
    assert seen[-1] == seen[-2]


@pytest.mark.parametrize("joined", [True, False])
def test_scores_beside_boxes_survive_integer_outputs(joined):
    def head(x):
        y = tosa.sigmoid(dense("head", x, floats(32, 10) / 5))
        return tosa.concat([y[:, :4] * 640, y[:, 4:]], 1) if joined else y * np.float32([640] * 4 + [1] * 6)

    original = build(head, NOISE[0])
    with pytest.warns(UserWarning, match="output 'output_0'.*: now int16"):
        module = tosakit.quantize(original, "int8", NOISE[:16], integer_io=True)
    assert not has_floats(module)
    assert fidelity(module, original, NOISE[16:], np.s_[..., 4:]) > 25


@pytest.mark.parametrize("integer_io", [False, True])
def test_a_few_loud_neurons_are_evened_out_and_both_layers_stay_int8(integer_io):
    loudness = np.float32([60, 40] + [1] * 126)

    def feed_forward(x):
        hidden = dense("up", x, floats(32, 128) * loudness / 4)
        return dense("down", layer("swish", lambda: hidden * tosa.sigmoid(hidden)), floats(128, 8) / loudness[:, None])

    original = build(feed_forward, NOISE[0])
    with pytest.warns(UserWarning, match=r"dB:\n  Layer 'down': now int8-equalized$"):
        module = tosakit.quantize(original, "int8", NOISE[:16], integer_io=integer_io)
    assert [op.operands[0].dtype for op in module.walk() if op.name == "tosa.conv2d"] == [np.int8] * 2
    assert has_floats(module) != integer_io
    unrepaired = tosakit.quantize(original, "int8", NOISE[:16], integer_io=integer_io, min_snr_db=-100)
    assert fidelity(module, original, NOISE[16:]) > fidelity(unrepaired, original, NOISE[16:]) + 6


@pytest.mark.parametrize(("least_db", "form"), [(35, "int8-dynamic"), (55, "float16-weights")])
def test_a_large_layer_that_no_fixed_range_suits_rounds_its_input_as_it_runs(least_db, form):
    loudness = np.float32([[300]] + [[1]] * 7)
    items = [floats(8, 128, seed=seed) * loudness for seed in range(20)]
    original = build(lambda x: dense("wide", x, floats(128, 128)) / loudness, items[0])
    with pytest.warns(UserWarning, match=f"'wide': now {form}"):
        module = tosakit.quantize(original, "int8", items[:16], min_snr_db=least_db)
    assert (("dynamic_dense",) in stage_names(module)) == (form == "int8-dynamic")
    assert fidelity(module, original, items[16:]) > least_db


def test_a_wide_int16_gelu_keeps_its_bend():
    items = [floats(8, 32, seed=seed) * np.float32([50] + [1] * 31) for seed in range(20)]
    original = build(lambda x: tosa.gelu(x, approximate=True), items[0])
    module = tosakit.quantize(original, "int16", items[:16], integer_io=True, min_snr_db=-100)
    assert fidelity(module, original, items[16:], np.s_[..., 1:]) > 42


def test_rare_classes_sparse_features_and_losing_logits_are_no_parts():
    scores = np.exp(floats(64, 1, 100) - np.linspace(0, 20, 100))
    features = np.maximum(floats(64, 1, 100) * 3 - np.linspace(0, 9, 100), 0)
    logits = floats(12, 1, 100) * 0.6 + np.eye(12, 100)[:, None] * 15
    for values in (scores / scores.sum(-1, keepdims=True), features, logits):
        assert list(parts_of(tosa.const(values[0]), values)) == []


def test_a_result_that_is_only_a_class_is_judged_by_agreement():
    original = build(lambda x: tosa.argmax(sensors(x), 1), READINGS[0])
    module = tosakit.quantize(original, "int8", READINGS[:16])
    assert (results(module, READINGS[16:]) == results(original, READINGS[16:])).mean() > 0.9


def test_a_figure_is_met_by_raising_the_cheaper_layer():
    original = build(two_layers, NOISE[0])
    plain = fidelity(tosakit.quantize(original, "int4-weights"), original, NOISE)
    module = tosakit.quantize(original, "int4-weights", min_snr_db=plain - 0.5)
    assert [compact.match(op.operands[1]).bits for op in module.walk() if op.name == "tosa.matmul"] == [4, 8]
    assert fidelity(module, original, NOISE) > plain + 1


def test_a_figure_beyond_int8_takes_further_forms_and_one_beyond_all_is_refused():
    original = build(two_layers, NOISE[0])
    assert fidelity(tosakit.quantize(original, "int8", NOISE[:16], min_snr_db=55), original, NOISE[16:]) > 55
    with pytest.raises(tosakit.Error, match="leaves nothing to quantize: Layer 'large', Layer 'small'"):
        tosakit.quantize(original, "int8-weights", min_snr_db=110)


def test_float16_holds_weights_below_its_range():
    original = build(lambda x: x @ (floats(32, 8) * np.geomspace(1, 2**-26, 32, dtype=np.float32)[:, None]), NOISE[0])
    with warnings.catch_warnings(action="error"):
        module = tosakit.quantize(original, "float16-weights")
    assert fidelity(module, original, [NOISE[0] * np.geomspace(1, 2**26, 32, dtype=np.float32)]) > 65


def test_with_no_data_an_offset_in_the_input_is_derived_from_the_bias_that_cancels_it():
    weights, mean = floats(32, 32) / 6, 1000 + 100 * floats(32)
    original = build(lambda x: tosa.tanh(x @ weights - mean @ weights), NOISE[0])
    assert fidelity(tosakit.quantize(original, "int8-weights"), original, [x + mean for x in NOISE]) > 15


def test_a_size_that_the_data_never_reached_does_not_saturate():
    module = tosakit.Module()
    for rows in (8, 128):
        with module.function("main", [TensorSpec("x", (rows, 32), np.float32)]) as function:
            hidden = tosa.clamp(function.arguments[0] @ floats(32, 8), 0)
            function.returns([tosa.reduce_sum(hidden, 0, keepdims=True) @ floats(8, 8)])
    before, after = (tosakit.compile(each, threads=1) for each in (module, tosakit.quantize(module, "int8", NOISE)))
    assert min(decibels(after(x), before(x)) for x in (floats(8, 32, seed=99), floats(128, 32))) > 20


def uneven_model(seed):
    """Channels of very different sizes, a few outliers, and offsets, which later weights make up for."""
    random = np.random.default_rng(seed)

    def sizes():
        return 10 ** random.uniform(0, random.choice([0.3, 1.5, 3]), 32) * np.where(random.random(32) < 0.06, 50, 1)

    spread, offset = sizes(), random.normal(0, random.choice([0, 1, 30]), 32)

    def body(x):
        known, centre = spread, offset * spread
        for at in range(random.integers(2, 5)):
            wanted = sizes()
            weights = np.float32(random.normal(0, 32**-0.5, (32, 32)) * wanted / known[:, None])
            x = dense(f"dense{at}", x, weights) - np.float32(centre @ weights)
            activation = random.choice([lambda y: tosa.clamp(y, 0), lambda y: y * tosa.sigmoid(y), lambda y: y])
            x, known, centre = layer(f"activation{at}", activation, x), wanted, np.zeros(32)
        return dense("last", x, random.normal(0, 1, (32, 8)) / known[:, None])

    items = [np.float32((random.normal(0, 1, (16, 32)) + offset) * spread) for _ in range(40)]
    return build(body, items[0]), items


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
@pytest.mark.parametrize("scheme", LEVELS)
def test_a_random_uneven_model_meets_its_floor_on_fresh_data_or_is_refused(scheme, seed):
    original, items = uneven_model([seed, list(LEVELS).index(scheme)])
    integer_io = scheme in STATIC and seed % 2 == 1
    try:
        module = tosakit.quantize(original, scheme, items[:32], integer_io=integer_io)
    except tosakit.Error as error:
        assert integer_io and "input 'x0'" in str(error)
    else:
        assert fidelity(module, original, items[32:]) > LEVELS[scheme][0]
