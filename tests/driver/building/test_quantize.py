"""`tosakit.quantize` and its command, as a user meets them."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests import commands
from tests.building import build
from tests.passes.harness import floats
from tests.passes.interpreter import interpret
from tests.passes.quantization.quantizing import decibels, quantized
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.patterns import compact, dynamic_range, short_sums
from tosakit.passes.quantization.pairs import rounds_computed_floats
from tosakit.runtime.abi.signature import TensorSpec

SAMPLES = Path(__file__).parents[3] / "samples"
DIGITS, HELD_OUT = SAMPLES / "digits.tflite", SAMPLES / "digits_held_out.npz"
X = floats(4, 64)


def dense(x, name, *shape):
    with tosa.Origin(name, "Dense", len(name)).location():
        return tosa.clamp(x @ (floats(*shape, seed=len(name)) / 8) + floats(shape[1]), 0)


def perceptron(x):
    return dense(dense(x, "body.0", 64, 128), "head", 128, 32)


def products(module):
    return [op for op in module.walk() if op.name in ("tosa.matmul", "tosa.conv2d")]


def test_the_command_keeps_a_classifier_right(tmp_path):
    arguments = DIGITS, "--calibration", HELD_OUT, "--integer-io", "-o", tmp_path / "m.mlirbc"
    assert commands.as_json("quantize", *arguments)["float_layers"] == []
    assert commands.as_json("check", tmp_path / "m.mlirbc")["profiles"] == ["PRO-INT"]
    executable = tosakit.compile(tmp_path / "m.mlirbc", threads=1)
    with np.load(HELD_OUT) as data:
        answers = [executable(executable.inputs[0].quantize(image[None])).argmax() for image in data["images"]]
        assert np.mean(answers == data["labels"]) > 0.95


@pytest.mark.parametrize(("scheme", "bits", "floor"), [("float16", 16, 70), ("int8", 8, 40), ("int4", 4, 19)])
def test_weight_schemes_shrink_the_file_and_leave_the_source_alone(scheme, bits, floor, tmp_path):
    original = build(perceptron, X)
    text, module = str(original), tosakit.quantize(original, f"{scheme}-weights")
    module.save(tmp_path / "m.mlirbc")
    assert (tmp_path / "m.mlirbc").stat().st_size < 96 * 128 * bits / 8 + 4000
    assert [compact.match(op.operands[1]).bits for op in products(module)] == [bits] * 2
    assert decibels(interpret(module, X), interpret(original, X)) > floor
    assert str(original) == text


@pytest.mark.parametrize(("scheme", "bits", "floor"), [("int8", 8, 38), ("int4", 4, 19)])
def test_dynamic_schemes_round_each_block_of_the_input_by_its_own_range(scheme, bits, floor):
    original = build(perceptron, X)
    module = tosakit.quantize(original, f"{scheme}-dynamic")
    assert [compact.match(op.operands[1]).bits for op in products(module)] == [bits] * 2
    assert sum(op.name == "tosa.cast" and op.result.dtype == np.int8 for op in module.walk()) == 2
    uneven = X * np.float32([[1], [1e3], [1e6], [0]])
    pairs = zip(tosakit.compile(module, threads=1)(uneven), interpret(original, uneven)[0], strict=True)
    assert min(decibels(*rows) for rows in pairs) > floor - 3


@pytest.mark.parametrize(("outputs", "bounded", "block"), [(10, [True] * 3, 64), (1000, [True, False, False], 32)])
def test_int8_dynamic_bounds_every_layer_but_in_a_language_model_only_those_that_widen(outputs, bounded, block):
    layers = floats(64, 256), floats(256, 64), floats(64, outputs)
    original = build(lambda x: tosa.tanh(tosa.tanh(x @ layers[0] / 8) @ layers[1] / 16) @ layers[2], X)
    module = tosakit.quantize(original, "int8-dynamic")
    assert [short_sums.holds(compact.match(op.operands[1]).values[0].T) for op in products(module)] == bounded
    assert {dynamic_range.match(op.operands[0]).values.shape[-1] for op in products(module)} == {block}
    assert decibels(tosakit.compile(module)(X), interpret(original, X)[0]) > 32


def test_int4_gains_from_calibration():
    original, mixing = build(perceptron, X), floats(8, 64)
    data = [floats(4, 8, seed=seed) @ mixing for seed in range(40)]
    modules = tosakit.quantize(original, "int4-weights"), tosakit.quantize(original, "int4-weights", iter(data[1:]))
    blind, informed = (decibels(interpret(module, data[0]), interpret(original, data[0])) for module in modules)
    assert informed > blind + 3


def test_small_columns_that_meet_large_activations_keep_their_digits():
    sizes = np.where(np.arange(64) % 16, 1, 30).astype(np.float32)
    table, ids = floats(128, 64) / sizes, np.array([[3, 99]], np.int32)
    original = build(lambda ids: tosa.take(table, ids) * sizes**2 @ (floats(64, 96) / sizes[:, None]), ids)
    assert decibels(interpret(tosakit.quantize(original, "int4-weights"), ids), interpret(original, ids)) > 15


def test_tied_embeddings_are_stored_once():
    table, ids = floats(500, 64), np.array([[3, 499]], np.int32)
    original = build(lambda ids: tosa.tanh(tosa.take(table, ids)) @ table.T, ids)
    module = tosakit.quantize(original, "int4-weights")
    assert [op.result.dtype for op in module.walk() if op.name == "tosa.const" and op.result.size > 1000] == [np.int8]
    assert decibels(tosakit.compile(module, threads=1)(ids), interpret(original, ids)[0]) > 38


def test_weights_beyond_float16_stay_as_they_are():
    with pytest.warns(UserWarning, match="do not fit float16"):
        module = tosakit.quantize(build(lambda x: x @ (floats(64, 8) * 1e6), X), "float16-weights")
    assert np.isfinite(interpret(module, X)).all()


@pytest.mark.parametrize(("scheme", "name"), [("int8", "body"), ("int8-weights", "b*")])
def test_a_layer_can_be_kept_in_float(scheme, name):
    with warnings.catch_warnings(action="error"):
        module = tosakit.quantize(build(perceptron, X), scheme, [X], keep_float=name)
    assert [compact.match(op.operands[1]) is None for op in products(module)] == [True, False]


def test_sizes_share_their_weights_though_the_data_fits_only_one():
    module = Module()
    for rows in (4, 2):
        with module.function("main", [TensorSpec("x", (rows, 64), np.float32)]) as function:
            function.returns([perceptron(*function.arguments)])
    result = tosakit.quantize(module, "int8", [floats(4, 64, seed=seed) for seed in range(8)])
    weights = [op.operands[1].numpy() for op in products(result)]
    assert [w.dtype for w in weights] == [np.int8] * 4
    assert all(map(np.array_equal, weights[:2], weights[2:]))
    assert decibels(tosakit.compile(result, threads=1)(X[:2]), interpret(module, X)[0][:2]) > 30


def test_state_and_a_second_signature():
    module = Module()
    state = module.variable("h", np.zeros((4, 64), np.float32))
    with module.function("step", [TensorSpec("x", X.shape, np.float32)]) as function:
        hidden = tosa.tanh(dense(function.arguments[0] + state.read(), "cell", 64, 64))
        state.write(hidden)
        function.returns([hidden])
    with module.function("other", [TensorSpec("y", (1, 16), np.float32)]) as function:
        function.returns([dense(*function.arguments, "unseen", 16, 8)])
    with pytest.warns(UserWarning, match=r"'unseen': no item of the calibration data"):
        result = tosakit.quantize(module, "int8", [X] * 4)
    assert [op.result.dtype for op in products(result)] == [np.int32, np.float32]
    assert {initial.dtype.name for initial in result.variables.values()} == {"int8"}
    before, after = (tosakit.compile(each, threads=1) for each in (module, result))
    assert decibels([after(X) for _ in range(3)], [before(X) for _ in range(3)]) > 30


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("int7",), {}, "no scheme 'int7'; choose from int8, int16"),
        (("int16",), {}, "needs calibration data"),
        (("int8", []), {}, "empty"),
        (("int8", [X * np.nan]), {}, "item 0 .* NaN"),
        (("int8", [X[:, :5]]), {}, r"the model takes .*\[4, 64\]"),
        (("int8-weights",), {"integer_io": True}, "computes in floats"),
        (("int8-weights",), {"min_snr_db": "30"}, "a number of decibels"),
        (("int8-weights",), {"min_snr_db": np.nan}, "a number of decibels"),
        (("int8", [X * 0]), {"integer_io": True}, "'x0' is zero in all the calibration data"),
        (("int8-weights",), {"keep_float": ["haed"]}, "did you mean 'head'"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(tosakit.Error, match=message):
        tosakit.quantize(build(perceptron, X), *arguments, **options)


def test_the_command_refuses_before_it_works(tmp_path):
    assert "end the name with" in commands.refusal("quantize", DIGITS, "-o", tmp_path / "m.vmfb")
    assert "no such file" in commands.refusal("quantize", DIGITS, "--calibration", "gone", "-o", tmp_path / "m.mlirbc")


def test_a_module_is_mixed_only_if_it_rounds_floats_of_its_own():
    bodies = perceptron, lambda x: dense(tosa.layer_norm(dense(x, "first", 64, 64)), "last", 64, 8)
    assert [rounds_computed_floats(quantized(build(body, X), [(X,)])[0]) for body in bodies] == [False, True]


@pytest.mark.parametrize("form", ["stack", "labelled generator"])
def test_a_torch_model_is_traced_with_its_calibration_data(form):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, rows = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 4)).eval(), torch.randn(8, 2, 3)
    data = rows.numpy() if form == "stack" else ((row[None], 0) for row in rows)
    compiled = tosakit.compile(tosakit.quantize(model, "int8", data), threads=1)
    np.testing.assert_allclose(compiled(rows[:1]), model(rows[:1]).detach(), atol=0.05, strict=True)
