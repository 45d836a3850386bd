"""Gathers, scatters, sorting, creation and conversion, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, FoldedSuite, Input, Output, Suite, rand, refusal


def x(*shape, dtype="float32", **bounds):
    return Input(rand(shape, dtype, **bounds))


def gather(values, indices, *options, **extras):
    return Case("GATHER", [values, indices], options=schema.GatherOptionsT(*options), **extras)


def top_k(values, k, index_type="int32"):
    return Case("TOPK_V2", [Input(values), np.int32(k)], [Output(values.dtype), Output(index_type)])


def lookup(table, ids=(4, 0, 4), **extras):
    return Case("EMBEDDING_LOOKUP", [Input(list(ids)), table], [Output()], **extras)


def blockwise_lookup(graph):
    table = graph.tensor(Const(rand((5, 64), "int8", -8, 7), type="int4"))
    details = schema.BlockwiseQuantizationT(graph.tensor(rand((5, 2), "float16", 0.1, 1)), -1, 32)
    graph.table.tensors[table].quantization = schema.QuantizationParametersT(detailsType=2, details=details)
    return [graph.op("EMBEDDING_LOOKUP", [Input([4, 1]), table])]


ROWS, TABLE = np.arange(6, dtype=np.float32).reshape(3, 2), rand((5, 6), "int8")
GATHERS = {
    "gather-inner-axis": gather(x(2, 5, 3), Input(np.array([[4], [1]])), -2),
    "gather-scalar": gather(x(5, 3), Input(2)),
    "gather-int16-indices": gather(x(5, 3), Input(np.array([3, 1], np.int16))),
    "gather-constant-run": gather(x(2, 6), [[1, 2], [3, 4]], 1),
    "gather-constant": gather(x(2, 6), [5, 2, 2], 1),
    "gather-batch": gather(x(2, 3, 5, 2), x(2, 4, dtype="int32", low=0, high=4), 2, 1),
    "gather-negative-batch": gather(x(2, 5), x(2, 4, dtype="int32", low=0, high=4), 1, -1),
    "gather-nd-elements": Case("GATHER_ND", [x(3, 4), Input(np.array([[[2, 3]], [[0, 1]]]))]),
    "lookup-float": lookup(rand((5, 2, 3))),
    "lookup-int8": lookup(Const(TABLE, 0.1)),
    "lookup-old-uint8": lookup(Const(TABLE.view(np.uint8), 0.1)),
    "lookup-per-row": lookup(Const(TABLE, rand((5,), low=0.1))),
    "lookup-int4": lookup(Const(TABLE >> 4, rand((5,), low=0.1), type="int4")),
    "lookup-int2": lookup(Const(rand((5, 8), "int8", -2, 1), 0.5, type="int2")),
    "lookup-blockwise": blockwise_lookup,
    "hashtable-lookup": Case("HASHTABLE_LOOKUP", [Input([7, 3, -2]), [-2, 5, 7], ROWS], [Output(), Output("uint8")]),
    "top-k-ties": top_k(np.array([[1, -np.inf, 3, 3, -np.inf, 1]], np.float32), 6),
    "top-k-int16-indices": top_k(rand((300,)), 1, "int16"),
    **{f"top-k-{t}": top_k(rand((2, 3, 40), t), 7) for t in ("float32", "int8", "uint8", "int16", "int32", "int64")},
}

IDS = Input([[2, 0], [-1, 2]])
SCATTERS = {
    **{
        f"scatter-nd-{dtype}": Case(
            "SCATTER_ND", [Input([[3], [0], [3]]), x(3, 2, dtype=dtype), [5, 2]], [Output(dtype)]
        )
        for dtype in ("float32", "int8", "uint8", "int32", "int64", "bool")
    },
    "scatter-nd-elements": Case("SCATTER_ND", [Input([[[1, 2], [0, 0]]]), x(1, 2), [2, 3]], [Output()]),
    "scatter-nd-constant": Case("SCATTER_ND", [[[1], [1]], [2, 3], [3]]),
    "sparse-to-dense": Case("SPARSE_TO_DENSE", [Input([[0, 1], [2, 2]]), [3, 4], x(2), Input(9.0)], [Output()]),
    "sparse-to-dense-one-value": Case("SPARSE_TO_DENSE", [Input([3, 1]), [5], Input(4), np.int32(-1)]),
    "segment-sum": Case("SEGMENT_SUM", [x(4, 3), [0, 0, 1, 2]]),
    **{
        f"segment-{kind}-{dtype}": Case(
            f"UNSORTED_SEGMENT_{kind}", [x(2, 2, 3, dtype=dtype), IDS, np.int32(4)], tolerance=0
        )
        for kind in ("SUM", "PROD", "MAX", "MIN")
        for dtype in ("float32", "int32")
    },
    **{
        f"cumsum-{dtype}-{exclusive}-{reverse}": Case(
            "CUMSUM", [x(2, 11, 3, dtype=dtype), np.int32(-2)], options=schema.CumsumOptionsT(exclusive, reverse)
        )
        for dtype, exclusive, reverse in [("float32", 0, 0), ("float32", 1, 1), ("int32", 1, 0), ("int64", 0, 1)]
    },
}


def range_from_an_input(graph):
    start = graph.tensor(Input(5))
    return [
        graph.op("RANGE", [start, graph.op("ADD", [start, np.int32(7)], Output("int32")), np.int32(2)], Output("int32"))
    ]


CREATION = {
    "fill": Case("FILL", [[2, 3], np.float32(1.5)], [Output()]),
    "fill-int8": Case("FILL", [np.array([2, 3]), Input(np.int8(5), 0.1, 3)], [Output("int8", 0.1, 3)]),
    "zeros-like": Case("ZEROS_LIKE", [x(2, 3, dtype="int64")]),
    "range-down": Case("RANGE", [np.int32(9), np.int32(-2), np.int32(-3)]),
    "range-float": Case("RANGE", [np.float32(0.5), np.float32(30), np.float32(0.1)], tolerance=0),
    "range-from-an-input": range_from_an_input,
    "one-hot": Case(
        "ONE_HOT", [Input([[0, 3], [-1, 4]]), np.int32(4), 5.0, Input(-1.0)], [Output()], schema.OneHotOptionsT(-1)
    ),
    "one-hot-first-axis": Case("ONE_HOT", [Input(np.array([2, 0])), np.int32(3), True, False], [Output("bool")]),
    "bucketize": Case(
        "BUCKETIZE", [Input([-5.0, 0, 1, 10, 99])], [Output("int32")], schema.BucketizeOptionsT([0, 10, 50])
    ),
    "bucketize-int64": Case(
        "BUCKETIZE", [x(9, dtype="int64")], [Output("int32")], schema.BucketizeOptionsT([-20.5, 30])
    ),
}

SAMPLES = {
    "float32": np.array([0, 0.5, 1.5, 2.7, -0.9, -3.5, 200.9, -300, 7e4, 3e9, -1e20, np.inf, np.nan], np.float32),
    "bool": np.array([True, False]),
    **{
        dtype: np.array([0, 1, 100, np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 55], dtype)
        for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
    },
}
CASTS = {
    f"cast-{source}-{target}": Case("CAST", [Input(SAMPLES[source])], [Output(target)], tolerance=0)
    for source in SAMPLES
    for target in SAMPLES
} | {
    "cast-to-float16": Case("CAST", [x(5)], [Output("float16")], tolerance=0),
    "cast-from-float16": Case("CAST", [x(5, dtype="float16", low=-99, high=99)], [Output("int32")]),
    "cast-float64": Case("CAST", [x(5, dtype="float64")], [Output()], tolerance=0),
    "cast-int4-weights": Case("CAST", [Const(np.array([-8, 7, -1], np.int8), type="int4")], [Output()]),
    "bitcast-float": Case("BITCAST", [x(2, 3)], [Output("int32")]),
    "bitcast-to-narrow": Case("BITCAST", [x(2)], [Output("uint8")]),
    "bitcast-to-wide": Case("BITCAST", [x(3, 2, dtype="int16")], [Output("uint32")]),
}


def stablehlo_region(graph, op):
    region = type(graph)(graph)
    old, new = region.tensor(Input(0.0)), region.tensor(Input(0.0))
    return region.returns(new if op is None else region.op(op, [old, new])).index


def stablehlo_scatter(op):
    def case(graph):
        options = schema.StablehloScatterOptionsT(False, [2, 3], [0], [1, 0], 2, False, stablehlo_region(graph, op))
        indices = Input(np.array([[[0, 2], [1, 0], [2, 1]], [[0, 1], [1, 0], [0, 9]]]))
        return [graph.op("STABLEHLO_SCATTER", [x(3, 4, 2), indices, x(2, 3, 2, 2)], None, options)]

    return case


def stablehlo_reduce_window(op):
    def case(graph):
        options = schema.StablehloReduceWindowOptionsT(
            [2, 3], [2, 1], [2, 1], [1, 2], [1, 0, 2, -1], stablehlo_region(graph, op)
        )
        return [graph.op("STABLEHLO_REDUCE_WINDOW", [x(4, 7), np.float32(0.5)], None, options)]

    return case


BINARY = ("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
STABLEHLO = {
    **{op: Case(op, [x(2, 3), x(2, 3, seed=1)]) for op in BINARY},
    **{f"scatter-{op}": stablehlo_scatter(op) for op in (*BINARY, None)},
    **{f"reduce-window-{op}": stablehlo_reduce_window(op) for op in BINARY},
    "and": Case("STABLEHLO_AND", [Input([12, -1]), Input([10, 5])], expected=[[8, 5]]),
    "shift-left": Case("STABLEHLO_SHIFT_LEFT", [Input([3, -1, 1]), Input([4, 31, 32])], expected=[[48, -(2**31), 0]]),
    "pad": Case(
        "STABLEHLO_PAD", [x(3, 4), np.float32(9)], options=schema.StablehloPadOptionsT([1, -2], [0, 2], [2, 1])
    ),
    "gather": Case(
        "STABLEHLO_GATHER",
        [x(3, 4, 2), Input(np.array([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]]))],
        [Output(shape=(2, 3, 2, 2))],
        schema.StablehloGatherOptionsT([2, 3], [0], [1, 0], 2, [1, 2, 2]),
    ),
    "reduce-window": Case(
        "REDUCE_WINDOW",
        [x(5, 6), np.float32(-1), *(np.array(sizes) for sizes in ([2, 2], [1, 3], [2, 1]))],
        options=schema.ReduceWindowOptionsT(schema.ReduceWindowFunction.MAXIMUM),
    ),
}
COMPILED_CASTS = {name: case for name, case in CASTS.items() if "float" in name or "bitcast" in name}
test_op = Suite(GATHERS | SCATTERS | CREATION | COMPILED_CASTS | STABLEHLO).test
test_cast = FoldedSuite(CASTS).test


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (gather(x(3), [3]), "constant indices are out of range"),
        (Case("RANGE", [np.int32(0), Input(4), np.int32(1)]), "size depends on the model's data"),
        (lookup(Const(TABLE, 0.1, 3)), "zero points of 0"),
        (Case("CAST", [x(2)], [Output("bfloat16")]), "bfloat16"),
        (Case("CUMSUM", [x(2, dtype="uint32"), np.int32(0)]), "uint32"),
        (stablehlo_scatter("STABLEHLO_SHIFT_LEFT"), "its region must be"),
    ],
)
def test_refusal(case, cause):
    assert cause in refusal(case)
