"""`compare` on a data set."""

import math

import numpy as np
import pytest

import tosakit
from tests import commands
from tests.building import build
from tests.passes.harness import floats
from tests.passes.interpreter import interpret
from tests.passes.quantization.quantizing import decibels
from tosakit.analysis.accuracy import translated
from tosakit.compiler import tosa
from tosakit.runtime.abi.signature import TensorSpec

ROWS = floats(42, 16)  # which leaves the last batch short
BATCHES = list(ROWS[:40].reshape(10, 4, 16))


def model(x):
    """The middle layer has one huge weight in each channel, which meets a tiny input and coarsens the others."""
    weights = [floats(16, 16, seed=1) / 4, floats(16, 16, seed=2) / 4, floats(16, 5, seed=3)]
    weights[0][:, 0], weights[1][0] = weights[0][:, 0] / 1000, 20
    for index, (name, matrix) in enumerate(zip(["first", "<middle>", "last"], weights, strict=True)):
        with tosa.Origin(name, "Dense", index).location():
            x = tosa.clamp(x @ matrix, -9)
    return x


def answers(module):
    return np.concatenate([interpret(module, batch)[0] for batch in np.resize(ROWS, (11, 4, 16))])[:42]


def test_the_figures_are_numpys_and_the_worst_layer_is_found(tmp_path):
    original = build(model, BATCHES[0])
    small = tosakit.quantize(original, "int8-weights")
    expected, got = answers(original), answers(small)
    labels = np.where(np.arange(42) < 30, expected.argmax(1), 0)
    np.savez(tmp_path / "data.npz", x=ROWS, labels=labels)
    for name, module in (("float", original), ("small", small)):
        module.save(tmp_path / f"{name}.mlirbc")
    models = tmp_path / "float.mlirbc", tmp_path / "small.mlirbc"
    options = "--dataset", tmp_path / "data.npz", "--seconds", 0.05, "--threads", 1, "--html", tmp_path / "page.html"
    first, second = commands.as_json("compare", *models, *options)["variants"]
    assert (first["items"], first["agreement"], first["layers"]) == (42, 1, [])
    assert [first["top1"], second["top1"]] == [np.mean(y.argmax(1) == labels) for y in (expected, got)]
    assert second["agreement"] == np.mean(got.argmax(1) == expected.argmax(1)) < 1
    assert second["snr_db"]["output_0"] == pytest.approx(decibels(got, expected), abs=0.01)
    assert max(second["layers"], key=lambda layer: layer["share"])["layer"] == "<middle>"
    page = (tmp_path / "page.html").read_text()
    assert "Where the error arises" in page and "<middle>" not in page


@pytest.mark.slow
def test_a_model_that_takes_integers_gets_the_same_real_numbers():
    original = build(model, BATCHES[0])
    integer = tosakit.quantize(original, "int8", BATCHES, integer_io=True)
    comparison = tosakit.compare([original, integer], threads=1, seconds=0.05, dataset=iter(BATCHES))
    first, second = comparison.variants
    assert (comparison.ok, first.top1, first.snr_db) == (True, None, {"output_0": math.inf})
    assert 25 < second.snr_db["output_0"] < 50
    assert [25 < layer.snr_db < 50 for layer in second.layers] == [True] * 3
    assert "no labels" in str(comparison) and "snr_db output_0" in comparison.to_csv()


def test_models_that_take_other_shapes_are_refused():
    specs = [[TensorSpec("x", shape, np.float32)] for shape in ((4, 16), (4, 8))]
    with pytest.raises(tosakit.Error, match=r"cannot feed a model that takes float32\[4, 16\] and one that takes"):
        translated(BATCHES[:1], *specs)
