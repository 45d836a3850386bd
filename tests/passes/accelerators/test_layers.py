"""TFLite's quantized layers in an accelerator's forms: equal to LiteRT, or as far from it as the pass said."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.flatbuffer import Graph, Output
from tests.compiler.frontends.tflite.harness import Case, as_array
from tests.compiler.frontends.tflite.quantizing import RELU, every_value, result, tensor, weights_and_bias
from tests.compiler.frontends.tflite.test_recurrent import lstm
from tests.models import litert
from tests.passes.harness import ops_of
from tests.passes.interpreter import interpret
from tosakit.compiler.cost import support
from tosakit.passes.engine import approximations

U55 = tosakit.Device.load("ethos-u55-128")


def dense(dtype, units, activation=0, **options):
    x = tensor((60, 40), dtype)
    inputs = [x, *weights_and_bias(x, (units, 40), **options)]
    return Case("FULLY_CONNECTED", inputs, [result(dtype, 0.11)], schema.FullyConnectedOptionsT(activation))


def squash(op, scale):
    return Case(op, [every_value("int16", scale * 256)], [Output("int16", 2**-15)])


def softmax(dtype, scale):
    output = result(dtype, 2**-8, -128)
    return Case("SOFTMAX", [tensor((90, 11), dtype, scale)], [output], schema.SoftmaxOptionsT(1.0))


def add(dtype):
    return Case("ADD", [tensor((9000,), dtype), tensor((9000,), dtype, 0.031, 9, seed=1)], [result(dtype)])


# Each with the most steps that it may state, and the most ops that it may leave.
CASES = {
    "softmax": (softmax("int8", 0.05), 0, 80),
    "softmax-uint8-steep": (softmax("uint8", 0.9), 0, 80),
    "mean": (Case("MEAN", [tensor((2, 7, 7, 9), "int8"), [1, 2]], [result("int8")], schema.ReducerOptionsT()), 0, 3),
    "add": (add("int8"), 0, 4),
    "add-int16": (add("int16"), 1, 4),
    "dense-int16": (dense("int16", 9, per_channel=False), 1, 4),
    "dense-int16-per-channel": (dense("int16", 9, RELU), 1, 5),
    "dense-of-many-scales": (dense("int8", 600), 1, 4),
    "dense-of-int4": (dense("int8", 10, per_channel=False, weight_type="int4"), 0, 4),
    "logistic": (squash("LOGISTIC", 2**-12), 2, 2),
    "tanh-of-a-wide-range": (squash("TANH", 0.0031), 8, 3),
}


def legalized(case):
    graph = Graph()
    model = graph.returns(*case(graph)).to_bytes()
    with approximations.recorded() as stated:
        return model, tosakit.optimize(tosakit.load(model), U55.passes), stated


@pytest.mark.parametrize(("case", "most_steps", "most_ops"), CASES.values(), ids=CASES)
def test_a_layer_fits_the_device_within_the_stated_error(case, most_steps, most_ops):
    model, module, stated = legalized(case)
    arrays = [as_array(x.value) for x in case.inputs[: len(module.signatures[0].inputs)]]
    (expected,) = litert(model)(*arrays)
    (got,) = interpret(module, *(x.view(x.dtype.name.removeprefix("u")) for x in arrays))
    steps = max((entry.steps for entry in stated), default=0)
    assert np.abs(got.view(expected.dtype).astype(int) - expected).max() <= steps <= most_steps
    assert not support.violations(module, U55) and ops_of(module).total() <= most_ops
    assert len(np.unique(expected)) > 5


def test_an_integer_lstm_needs_no_gather():
    _, module, stated = legalized(lstm("integer", steps=2))
    assert not support.violations(module, U55) and ops_of(module)["table"] == 2 * 5
    assert 0 < max(entry.steps for entry in stated) <= 20


def test_an_int16_dense_layer_has_the_same_multiply_adds_in_either_form():
    model, module, _ = legalized(dense("int16", 9))
    counts = [tosakit.cost(model), tosakit.cost(model, passes="default"), tosakit.cost(module)]
    assert [count.multiply_adds for count in counts] == [60 * 40 * 9] * 3


def test_an_inexact_pass_warns_when_nobody_records_it_and_can_be_held_back():
    graph = Graph()
    module = tosakit.load(graph.returns(*squash("TANH", 2**-12)(graph)).to_bytes())
    with pytest.warns(UserWarning, match=r"TANH .* is not bit-exact: an int16 table is within \d steps"):
        tosakit.optimize(module, "plain-tables")
    assert str(tosakit.optimize(module, "plain-tables{max_steps=0}")) == str(tosakit.optimize(module, "none"))
