"""Where LiteRT or TensorFlow raises, the call fails and names the layer."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.harness import Case, Const, Graph, Input, Output, compiled, graph_of, load, rand
from tosakit.compiler.tosa.ops import checks

TABLE = rand((4, 3))


def window(graph):
    """`TABLE[i : i + 2]`."""
    start = graph.tensor(Input([2]))
    end = graph.op("ADD", [start, [2]], Output("int32"), schema.AddOptionsT())
    return [graph.op("STRIDED_SLICE", [TABLE, start, end, [1]], options=schema.StridedSliceOptionsT())]


def of_integers(op, left=(7, -8)):
    return Case(op, [list(left), Input([2, 3])])


ROW = schema.StridedSliceOptionsT(shrinkAxisMask=1)
# A case with one input, the complaint, and values for which that is made.
CASES = {
    "gather": (Case("GATHER", [TABLE, Input(np.int64([3]))]), "outside 0 to 3", [4], [-1], [2**32]),
    "gather-batch": (
        Case("GATHER", [TABLE[:2], Input([2, 0])], options=schema.GatherOptionsT(1, 1)),
        "outside 0 to 2",
        [0, 3],
    ),
    "gather-nd": (Case("GATHER_ND", [TABLE, Input([[3, 2]])]), "an index is outside", [[0, 3]], [[4, 0]], [[1, -1]]),
    "lookup": (Case("EMBEDDING_LOOKUP", [Input([3]), Const(rand((4, 3), "int8"), 0.5)], [Output()]), "0 to 3", [4]),
    "scatter": (Case("SCATTER_ND", [Input([[1, 1]]), [5], [2, 2]]), "outside 0 to 1", [[0, 2]], [[-1, 0]]),
    "sparse": (Case("SPARSE_TO_DENSE", [Input([4]), [5], [1], np.int32(0)]), "outside 0 to 4", [5]),
    "segments": (Case("UNSORTED_SEGMENT_SUM", [TABLE[0], Input([1, -1, 0]), [2]]), "id is 2 or more", [0, 0, 2]),
    "slice": (Case("SLICE", [TABLE, Input([2, 0]), [2, 3]]), "start of a slice", [3, 0], [-1, 0], [0, 1]),
    "row": (Case("STRIDED_SLICE", [TABLE, Input([-4]), [0], [1]], options=ROW), "start of a slice", [4], [-5]),
    "window": (window, "a slice", [3], [-2]),
    "reverse": (
        Case("REVERSE_SEQUENCE", [TABLE[:1], Input([3])], options=schema.ReverseSequenceOptionsT(1, 0)),
        "length of a sequence",
        [4],
        [-1],
    ),
    **{op: (of_integers(op), "divided by zero", [1, 0]) for op in ("DIV", "FLOOR_DIV", "FLOOR_MOD")},
    "quantized-div": (Case("DIV", [Const(np.int8([9]), 0.5), Input(np.int8([0]), 0.5, 3)]), "divided by zero", [3]),
    "pow": (of_integers("POW"), "negative power", [1, -1]),
    **{op: (Case(op, [Input(np.int8([5]), 0.5, 4)]), "root of a negative", [3]) for op in ("SQRT", "RSQRT")},
}


@pytest.fixture(scope="module")
def model():
    graph, _ = graph_of(*(case for case, *_ in CASES.values()))
    return graph, compiled(graph)


@pytest.mark.parametrize(("position", "name"), list(enumerate(CASES)))
def test_the_call_fails_and_names_the_layer(model, position, name):
    (graph, run), (_, complaint, *values) = model, CASES[name]
    before = run(*graph.feeds)
    for value in values:
        feeds = list(graph.feeds)
        feeds[position] = np.array(value, feeds[position].dtype)
        with pytest.raises(tosakit.Error, match=rf"'t{graph.table.outputs[position]}'.*{complaint}"):
            run(*feeds)
    np.testing.assert_array_equal(run(*graph.feeds)[position], before[position])


def test_what_the_graph_proves_is_not_checked():
    graph = Graph()
    best = graph.op("ARG_MAX", [Input(TABLE.T), [1]], Output("int32"), schema.ArgMaxOptionsT(schema.TensorType.INT32))
    root = graph.op("RSQRT", [Input(np.int8([5]), 0.5, -128)], Output("int8", 0.1))
    graph.returns(graph.op("GATHER", [TABLE, best]), graph.op("DIV", [best, [2]], Output("int32")), root)
    assert not any(map(checks.is_check, load(graph).walk()))
