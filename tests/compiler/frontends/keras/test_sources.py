"""Every way of giving a Keras model, and the order and names of its inputs and outputs."""

import subprocess
import sys

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.keras.agreement import assert_close, names, random, signature
from tosakit.compiler.frameworks.keras.reference import KerasReference
from tosakit.compiler.frontends.keras import import_layers
from tosakit.compiler.frontends.options import ImportOptions

OUTPUTS = [f"y{letter}" for letter in "lkjihgfedcba"]  # against the alphabet, and past output_9


@pytest.fixture
def unsorted(keras):
    zebra, apple = keras.Input((3,), name="zebra"), keras.Input((3,), name="apple")
    joined = keras.layers.Concatenate()([zebra, apple])
    return keras.Model([zebra, apple], [keras.layers.Dense(2, name=name)(joined) for name in OUTPUTS])


@pytest.fixture
def dense(keras):
    return keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(3, name="only")])


@pytest.mark.parametrize("name", ["model.keras", "mödel one.h5", "saved_model"])
def test_files_keep_the_order_of_inputs_and_outputs(unsorted, tmp_path, name):
    path, inputs = tmp_path / name, [random(2, 3, seed=1), random(2, 3, seed=2)]
    unsorted.save(path) if path.suffix else unsorted.export(path, verbose=False)
    shapes = {"zebra": (2, 3), "apple": (2, 3)}
    module = tosakit.load(path, input_shapes=shapes)
    assert names(module.signatures[0].inputs) == ["zebra", "apple"]
    assert names(module.signatures[0].outputs) == (OUTPUTS if path.suffix else [f"output_{i}" for i in range(12)])
    assert_close(tosakit.compile(module)(*inputs), unsorted(inputs))
    assert_close(KerasReference(path, input_shapes=shapes)(*inputs), unsorted(inputs))


def test_dicts_and_an_unused_input(keras):
    inputs = {name: keras.Input((2,), name=name) for name in "ba"} | {"unused": keras.Input((1,), dtype="int32")}

    class Difference(keras.Model):
        def call(self, x):
            return {"minus": x["a"] - x["b"], "again": x["a"] - x["b"], "same": x["b"]}

    examples = {key: random(1, *x.shape[1:], seed=ord(key[0])).astype(x.dtype) for key, x in inputs.items()}
    module = tosakit.load(Difference(), examples)
    assert names(module.signatures[0].inputs) == ["a", "b", "unused"]
    assert names(module.signatures[0].outputs) == ["again", "minus", "same"]
    difference = examples["a"] - examples["b"]
    assert_close(tosakit.compile(module)(**examples), [difference, difference, examples["b"]])
    functional = keras.Model({"b": inputs["b"], "a": inputs["a"]}, {"total": inputs["a"] + inputs["b"]})
    assert names(signature(functional).inputs) == ["a", "b"]
    assert names(signature(functional).outputs) == ["total"]


def test_a_subclassed_model_takes_its_examples_as_its_call_does(keras):
    class Apart(keras.Model):
        def call(self, left, right, training=False):
            return left * right

    class Together(keras.Model):
        def call(self, pair):
            return pair[0] * pair[1]

    a, b = np.ones((2, 3)), np.ones((2, 1), np.float32)
    assert list(map(str, signature(Apart(), (a, b)).inputs)) == ["left: float32[2, 3]", "right: float32[2, 1]"]
    assert names(signature(Together(), [a, b]).inputs) == ["pair_0", "pair_1"]
    assert signature(Apart(), input_shapes={"p": (1, 5), "q": (1, 5)}).outputs[0].shape == (1, 5)
    with pytest.raises(tosakit.Error, match="example_inputs"):
        tosakit.load(Together())


def test_dynamic_sizes(keras, dense):
    assert signature(dense).inputs[0].shape == (1, 4)
    assert signature(dense, random(5, 4)).outputs[0].shape == (5, 3)
    sequence = keras.Sequential([keras.Input((None, 2), name="steps"), keras.layers.Conv1D(3, 2)])
    assert signature(sequence, input_shapes={"steps": (1, 9, 2)}).outputs[0].shape == (1, 8, 3)
    with pytest.raises(tosakit.Error, match="--input-shape steps="):
        tosakit.load(sequence)
    with pytest.raises(tosakit.Error, match="no input 'y'; it has 'x'"):
        tosakit.load(dense, input_shapes={"y": (1, 4)})
    with pytest.raises(tosakit.Error, match=r"cannot be traced on x: float32\[1, 5\]"):
        tosakit.load(dense, input_shapes={"x": (1, 5)})


def test_a_stateful_model_keeps_its_state_and_the_reference_leaves_the_original_alone(keras):
    first, second = keras.Input(batch_shape=(1, 3, 2), name="z"), keras.Input(batch_shape=(1, 4), name="a")
    state = keras.layers.GRU(4, stateful=True)(first)
    model, inputs = keras.Model([first, second], [state - second, state]), [random(1, 3, 2), random(1, 4)]
    executable, reference = tosakit.compile(model), KerasReference(model)
    referred = [reference(*inputs) for _ in range(2)]
    expected = [[y.numpy() for y in model(inputs)] for _ in range(2)]
    assert not np.allclose(*expected, atol=1e-3)
    for ours, theirs in zip([executable(*inputs), executable(*inputs), *referred], expected * 2, strict=True):
        assert_close(ours, theirs)
    reference.reset()
    assert_close(reference(*inputs), expected[0])


def test_layers_are_tapped_by_their_keras_names(keras, dense):
    model = keras.Sequential([keras.Input((4,)), dense, keras.layers.Activation("tanh", name="squash")])
    module, taps = import_layers(model, ImportOptions())
    assert [(tap.origin.layer, tap.origin.op) for tap in taps] == [
        (f"{dense.name}/only", "Dense"),
        ("squash", "Activation"),
    ]
    x = random(1, 4)
    expected = KerasReference(model).layers([x], [tap.key for tap in taps])
    assert_close(tosakit.compile(module)(x)[1:], [expected[tap.key] for tap in taps])
    assert_close(expected[taps[0].key], dense(x))
    assert "call" not in vars(model.layers[-1])


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_code_in_a_file_is_not_run(keras, tmp_path, suffix):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x + 1)]).save(tmp_path / f"m{suffix}")
    with pytest.raises(tosakit.Error, match=r"holds Python code.*load it yourself"):
        tosakit.load(tmp_path / f"m{suffix}")


def test_files_that_hold_no_usable_model(keras, dense, tmp_path):
    class Mine(keras.layers.Layer):
        def call(self, x):
            return x

    dense.save(tmp_path / "whole.keras")
    dense.save_weights(tmp_path / "only.weights.h5")
    keras.Sequential([keras.Input((2,)), Mine()]).save(tmp_path / "custom.keras")
    data = (tmp_path / "whole.keras").read_bytes()
    (tmp_path / "altered.keras").write_bytes(data.replace(b"Dense", b"Dunce"))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "saved_model.pb").write_bytes(data)
    causes = {
        "only.weights.h5": "weights but no model",
        "custom.keras": "needs your own Python code.*Mine",
        "altered.keras": "damaged",
        "folder": "damaged",
    }
    for name, cause in causes.items():
        with pytest.raises(tosakit.Error, match=cause):
            tosakit.load(tmp_path / name)


def test_an_op_that_the_converter_lacks_is_named(tf):
    with pytest.raises(tosakit.Error, match="no equivalent for MatrixDeterminant × 1"):
        tosakit.load(tf.function(tf.linalg.det), [random(1, 3, 3)])


@pytest.mark.slow
def test_the_command_shows_none_of_the_converter_s_logs(dense, tmp_path):
    dense.save(tmp_path / "m.keras")
    command = [sys.executable, "-m", "tosakit", "import", tmp_path / "m.keras", "-o", tmp_path / "m.mlir"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all("m.keras" in line or "m.mlir" in line for line in (done.stdout + done.stderr).splitlines())
    assert "tosa.matmul" in (tmp_path / "m.mlir").read_text()
