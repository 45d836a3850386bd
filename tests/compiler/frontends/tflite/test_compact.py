"""Weights arrive in the type that the file has, wherever they are used."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, Graph, Input, Output, Suite, graph_of, load, rand
from tests.compiler.frontends.tflite.test_recurrent import lstm
from tests.compiler.frontends.tflite.test_structure import counted_loop
from tosakit.compiler.tosa.patterns import compact

X, SHAPE = rand((2, 32)), (32, 32)
DENSE = schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=True)
STORED = {
    "float16": Const(rand(SHAPE, "float16") / 4),
    "int8": Const(rand(SHAPE, "int8", -127), rand(32, low=0.001, high=0.004)),
    "uint8": Const(rand(SHAPE, "uint8"), 0.003, 117),
    "int4": Const(rand(SHAPE, "int8", -8, 7), rand(32, low=0.01, high=0.04), type="int4"),
}


def weight_only(weights):
    return lambda graph: [graph.op("FULLY_CONNECTED", [Input(X), graph.op("DEQUANTIZE", [weights]), None], None, DENSE)]


def passed_into_a_loop(graph):
    weights = graph.op("DEQUANTIZE", [STORED["float16"]])
    carried = {graph.tensor(Input(X)): X, weights: rand(SHAPE)}
    return counted_loop(
        graph, np.int32(3), carried, lambda g, i, x, w: [g.op("FULLY_CONNECTED", [x, w, None], None, DENSE), w]
    )[:1]


def dynamic_range_in_a_loop(graph):
    def body(g, i, x):
        return [g.op("FULLY_CONNECTED", [x, STORED["int8"], None], None, DENSE)]

    return counted_loop(graph, np.int32(3), {graph.tensor(Input(X)): X}, body)


def float16_lstm(graph):
    case = lstm(steps=6)
    for position in range(1, 9):
        case.inputs[position] = graph.op("DEQUANTIZE", [case.inputs[position].value.astype(np.float16)])
    return case(graph)


def first_value_of_a_variable(graph):
    def handle(g):
        return g.op("VAR_HANDLE", [], Output("resource"), schema.VarHandleOptionsT("", "state"))

    start = Graph(graph)
    start.op("ASSIGN_VARIABLE", [handle(start), start.op("DEQUANTIZE", [STORED["float16"]])], [])
    graph.op("CALL_ONCE", [], [], schema.CallOnceOptionsT(start.index))
    return [graph.op("ADD", [graph.op("READ_VARIABLE", [handle(graph)]), Input(rand(SHAPE))])]


CASES = {
    **{f"weight-only-{name}": weight_only(weights) for name, weights in STORED.items()},
    "dynamic-range-int4": Case("FULLY_CONNECTED", [Input(X), STORED["int4"], None], options=DENSE),
    "static-int4": Case(
        "FULLY_CONNECTED", [Input(rand((2, 32), "int8"), 0.1), STORED["int4"], None], [Output("int8", 0.3)], DENSE
    ),
    "float16-passed-into-a-loop": passed_into_a_loop,
    "int8-dynamic-range-in-a-loop": dynamic_range_in_a_loop,
}
test_op = Suite(CASES | {"float16-lstm": float16_lstm, "float16-state": first_value_of_a_variable}).test


@pytest.mark.parametrize("name", CASES)
def test_a_product_reads_them_as_they_are_stored(name):
    module = load(graph_of(CASES[name])[0])
    (product,) = [op for op in module.walk() if op.name == "tosa.matmul"]
    assert compact.match(product.operands[1]).bits == (4 if "int4" in name else 16 if "float16" in name else 8)
    assert (product.operands[0].dtype == np.int8) == ("dynamic-range" in name or "static" in name)
