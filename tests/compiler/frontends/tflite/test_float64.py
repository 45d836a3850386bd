"""`verify`'s run of a .tflite in float64 agrees with LiteRT, and keeps the digits that LiteRT loses."""

import numpy as np
import pytest

from tests.compiler.frontends.tflite.harness import Case, Graph, Input, all_cases, assert_agree, graph_of, rand
from tosakit.compiler.frameworks.litert.formulas import FORMULAS
from tosakit.compiler.frameworks.litert.reference import LiteRTReference


@pytest.mark.parametrize("op", FORMULAS)
def test_each_formula_agrees_with_litert(op):
    cases = [case for case in all_cases() if isinstance(case, Case) and case.op == op and not case.expected]
    graphs = [graph_of(case)[0] for case in cases]
    plain = [graph for graph in graphs if not any(tensor.quantization for tensor in graph.table.tensors)]
    on_floats = [graph for graph in plain if graph.feeds and graph.feeds[0].dtype == np.float32]
    tame = [graph for graph in on_floats if all(not np.any(np.isfinite(x) & (np.abs(x) > 1e5)) for x in graph.feeds)]
    assert tame
    for graph in tame:
        reference = LiteRTReference(graph.to_bytes())
        for wide, expected in zip(reference.in_float64()(*graph.feeds), reference(*graph.feeds), strict=True):
            assert wide.dtype == np.float64
            assert_agree(wide.astype(np.float32), expected, 1e-4)


def test_an_op_that_moves_floats_loses_no_digit():
    graph, x, large = Graph(), rand((2, 3)), np.float32([1e6])
    moved = graph.op("PAD", [graph.op("TRANSPOSE", [graph.op("ADD", [Input(x), large]), [1, 0]]), [[0, 1], [0, 0]]])
    model = graph.returns(graph.op("FLOOR", [graph.op("MUL", [graph.op("SUB", [moved, large]), np.float32(1000)])]))
    [y] = LiteRTReference(model.to_bytes()).in_float64()(x)
    np.testing.assert_array_equal(y, [*np.floor(x.T * 1000), [-1e9] * 2])
