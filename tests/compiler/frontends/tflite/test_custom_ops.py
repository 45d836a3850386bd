"""Ops that tosakit does not know, and users' lowerings of them."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tosakit
from tests.compiler.frontends.tflite.harness import Case, Graph, Input, Output, assert_agree, graph_of, rand, refusal
from tosakit.cli import main
from tosakit.compiler.frontends.options import ImportOptions
from tosakit.compiler.frontends.tflite import import_model
from tosakit.passes import tosa

X = rand((2, 3))
SWISH = graph_of(Case("Swish", [Input(X)], custom_options=flexbuffers.Dumps({"beta": 1.5})))[0].to_bytes()
PLUGIN = """
import tosakit
from tosakit.passes import tosa

@tosakit.custom_op("Swish")
def swish(op):
    (x,) = op.inputs
    return x * tosa.sigmoid(x * op.options["beta"] * {factor})
"""

pytestmark = pytest.mark.usefixtures("forget_lowerings")


def test_one_error_lists_every_unknown_op_with_counts_and_layers():
    graph = Graph()
    x = graph.tensor(Input(X))
    for name, layer in [("Swish", "a"), ("FlexErf", "b"), ("Swish", "c"), ("RELU", "d"), ("SKIP_GRAM", "e")]:
        x = graph.op(name, [x], layer=layer)
    message = refusal(graph.returns(x))
    for part in ["3 unsupported ops", "Swish (custom) x2, in 'a', 'c'", "FlexErf (custom) x1", "SKIP_GRAM x1, in 'e'"]:
        assert part in message
    for remedy in ["SELECT_TF_OPS", "depends on the data", "@tosakit.custom_op"]:
        assert remedy in message


def test_a_plugin_lowers_an_op_and_an_edit_of_it_counts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(SWISH)
    np.save("x.npy", X)
    for factor in (1, 2):
        (tmp_path / "swish.py").write_text(PLUGIN.format(factor=factor))
        assert main(["run", "m.tflite", "--plugin", "swish.py", "--input", "x.npy", "-o", "y.npz"]) == 0
        (got,) = np.load("y.npz").values()
        assert_agree(got, X / (1 + np.exp(-1.5 * factor * X)))
    assert main(["ops", "--plugin", "swish.py"]) == 0
    assert "yours: swish" in capsys.readouterr().out


def test_a_lowering_sees_quantization_absent_inputs_and_raw_options():
    @tosakit.custom_op("Shift")
    def shift(op):
        (x, absent), (spec, _), (amount,) = op.inputs, op.input_specs, struct.unpack("<i", op.raw_options)
        assert (op.name, absent, spec.dtype, spec.zero_point) == ("Shift", None, np.int8, 72)
        real = (tosa.cast(x, np.float32) - spec.zero_point) * spec.scale
        return [real, tosa.cast(x + amount, op.output_specs[1].dtype)]

    x = np.uint8([0, 200, 250])
    case = Case("Shift", [Input(x, 0.5, 200), None], [Output(), Output("uint8")], custom_options=struct.pack("<i", 5))
    real, shifted = tosakit.compile(graph_of(case)[0].to_bytes())(x)
    assert (real.tolist(), shifted.tolist()) == ([-100, 0, 25], [5, 205, 255])


def test_a_lowering_sees_float16_weights_as_a_constant():
    tosakit.custom_op("Scale")(lambda op: op.inputs[0] * float(op.inputs[1].constant.max()))
    graph, weights = Graph(), rand((16, 16), "float16")
    graph.returns(graph.op("Scale", [Input(X), graph.op("DEQUANTIZE", [weights])]))
    assert_agree(tosakit.compile(graph.to_bytes())(X), X * float(weights.max()))


def test_an_import_has_only_the_lowerings_of_its_options():
    before = ImportOptions()
    tosakit.custom_op("Swish")(lambda op: op.inputs[0])
    assert import_model(SWISH, ImportOptions()).signatures[0].outputs[0].shape == X.shape
    with pytest.raises(tosakit.Error, match="1 unsupported op"):
        import_model(SWISH, before)


@pytest.mark.parametrize(
    ("lowering", "cause"),
    [
        (lambda op: op.options["gamma"], r"Swish.*<lambda> failed: KeyError: 'gamma' \(.*test_custom_ops.py:\d+\)"),
        (lambda op: op.inputs[0] @ op.inputs[0], "cannot multiply"),
        (lambda op: None, "must return a tensor for each of 1 outputs, but returns None"),
        (lambda op: op.inputs * 2, "must return a tensor for each"),
        (lambda op: op.inputs[0] > 0, "declared as float32"),
    ],
)
def test_a_faulty_lowering_is_named(lowering, cause):
    tosakit.custom_op("Swish")(lowering)
    with pytest.raises(tosakit.Error, match=cause):
        tosakit.load(SWISH)


def test_the_decorator_needs_a_name():
    with pytest.raises(tosakit.Error, match="needs the name"):
        tosakit.custom_op(lambda op: op.inputs)
