"""Float ops on huge, tiny and infinite numbers, element by element against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Input, Output, compiled, graph_of
from tosakit.compiler.frameworks.litert.reference import LiteRTReference

SIZES = np.float32([0, 1e-30, 3e-9, 0.3, 1, 7, 41, 90, 2**24 + 2, 3e12, 1e25, 2e38, np.inf])
X = np.concatenate([SIZES, -SIZES])
DIVISORS = X[X != 0]  # for zero, LiteRT fails or gives the largest float
UNARY = "ABS CEIL COS ELU EXP FLOOR LOG LOGISTIC NEG ROUND RSQRT SIGN SIN SQRT SQUARE TANH"


def magnitude(graph):
    rows = np.stack([X[np.abs(X) < 1e38]] * 4, -1)[:, None] * np.float32([1, 0.5, 0, 0])
    return [graph.op("COMPLEX_ABS", [graph.op("RFFT2D", [Input(rows), [1, 4]], Output("complex64"))])]


CASES = {op: Case(op, [Input(X)]) for op in UNARY.split()}
CASES |= {op: Case(op, [Input(X[:, None]), Input(X)]) for op in ("POW", "SQUARED_DIFFERENCE", "MAXIMUM")}
CASES["ATAN2"] = Case("ATAN2", [Input(x.copy()) for x in np.meshgrid(X, X)])
for op in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
    CASES[op] = Case(op, [Input(X[:, None]), Input(DIVISORS)])
    CASES[f"{op} by constants"] = Case(op, [Input(X[:, None]), DIVISORS])
CASES["COMPLEX_ABS"] = magnitude
CASES["REDUCE_MAX"] = Case("REDUCE_MAX", [Input(np.stack([X, X], -1)), [1]], options=schema.ReducerOptionsT())
CASES["MEAN of many"] = Case("MEAN", [Input(np.full((1, 2**20), 0.1, np.float32)), [1]], expected=[[0.1]])


@pytest.fixture(scope="module")
def results():
    graph, _ = graph_of(*CASES.values())
    return dict(zip(CASES, compiled(graph)(*graph.feeds), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_op(results, name):
    graph, _ = graph_of(CASES[name])
    (expected,) = getattr(CASES[name], "expected", None) or LiteRTReference(graph.to_bytes())(*graph.feeds)
    largest = np.finfo(np.float32).max  # LiteRT clamps some results to it, even with no activation
    got, expected = (np.clip(y, -largest, largest) for y in (results[name], expected))
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=2e-38)  # denormals are flushed
