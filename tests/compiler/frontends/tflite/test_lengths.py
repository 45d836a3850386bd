"""Sizes known only at run time give what LiteRT gives at the true size."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.harness import (
    Case,
    Const,
    Graph,
    Input,
    Output,
    Suite,
    assert_agree,
    compiled,
    load,
    rand,
    refusal,
)
from tosakit.compiler.frameworks.litert.reference import LiteRTReference
from tosakit.compiler.tosa.core import sizes

BOUND, INT = 7, Output("int32")
SAME = schema.Padding.SAME


def size_of(graph, x):
    """The length of `x`, as an int32[1]."""
    shape = graph.op("SHAPE", [x], INT, schema.ShapeOptionsT(schema.TensorType.INT32))
    return graph.op("STRIDED_SLICE", [shape, [1], [2], [1]], INT, schema.StridedSliceOptionsT())


def joined(graph, *parts):
    return graph.op("CONCATENATION", list(parts), INT, schema.ConcatenationOptionsT())


def resized(op, **modes):
    def add(graph, x, out):
        tripled = graph.op("MUL", [size_of(graph, x), [3]], INT, schema.MulOptionsT())
        size = joined(graph, graph.op("FLOOR_DIV", [tripled, [2]], INT), [5])
        options = schema.ResizeBilinearOptionsT if op == "RESIZE_BILINEAR" else schema.ResizeNearestNeighborOptionsT
        return graph.op(op, [x, size], out, options(**modes))

    return add


def counted(graph, x, out):
    end = graph.op("RESHAPE", [size_of(graph, x), np.zeros(0, np.int32)], INT)
    return graph.op(
        "GATHER", [x, graph.op("RANGE", [np.int32(0), end, np.int32(2)], INT)], out, schema.GatherOptionsT(1)
    )


def op(name, *others, options=None, first=()):
    return lambda graph, x, out: graph.op(name, [*first, x, *others], out, options)


# Of [1, length, 3, 2], as floats and as quantized integers.
ON_BOTH = {
    "mean": op("MEAN", [1], options=schema.ReducerOptionsT()),
    "max": op("REDUCE_MAX", [1, 2], options=schema.ReducerOptionsT()),
    "pool": op("AVERAGE_POOL_2D", options=schema.Pool2DOptionsT(SAME, 1, 2, 2, 1)),
    "reverse": op("REVERSE_V2", [1]),
    "last": op("STRIDED_SLICE", [0, -1], [0, 0], [1, 1], options=schema.StridedSliceOptionsT(1, 1, shrinkAxisMask=2)),
    "mirror": op("MIRROR_PAD", [[0, 0], [1, 1], [0, 0], [0, 0]], options=schema.MirrorPadOptionsT(1)),
    "pad": op("PAD", [[0, 0], [1, 2], [0, 0], [0, 0]]),
    "reshape": lambda graph, x, out: graph.op("RESHAPE", [x, joined(graph, [-1], size_of(graph, x))], out),
    "nearest": resized("RESIZE_NEAREST_NEIGHBOR", halfPixelCenters=True),
    "nearest-corners": resized("RESIZE_NEAREST_NEIGHBOR", alignCorners=True),
    "range": counted,
}
ON_FLOATS = {
    "bilinear": resized("RESIZE_BILINEAR", halfPixelCenters=True),
    "conv": op("CONV_2D", rand((4, 3, 2, 2)), rand((4,)), options=schema.Conv2DOptionsT(SAME, 1, 2)),
    "cumsum": op("CUMSUM", np.int32(1), options=schema.CumsumOptionsT(exclusive=True, reverse=True)),
    "fill": lambda graph, x, out: graph.op("FILL", [joined(graph, size_of(graph, x), [2]), np.float32(3)], out),
}


def with_length(graph, shape, axis=1):
    varying = (*shape[:axis], sizes.named("n", shape[axis]), *shape[axis + 1 :])
    return compiled(graph, input_shapes={"x": shape}, lengths={"x": varying})


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_every_length_gives_what_litert_gives(dtype):
    graph, scale = Graph(), (0.05, 3) if dtype == "int8" else ()
    x, cases = graph.tensor(Input(rand((1, 2, 3, 2), dtype), *scale), "x"), ON_BOTH | ({} if scale else ON_FLOATS)
    graph.returns(*(add(graph, x, Output(dtype, *scale)) for add in cases.values()))
    run = with_length(graph, (1, BOUND, 3, 2))
    for length in range(BOUND, 0, -1):
        given = rand((1, length, 3, 2), dtype)
        expected = LiteRTReference(graph.to_bytes(), input_shapes={"x": given.shape})(given)
        for name, ours, theirs in zip(cases, run(given), expected, strict=True):
            print(name, length)
            assert_agree(ours, theirs)


def test_a_batch_of_one_that_is_built_in_takes_any_number_of_items():
    graph, table = Graph(), rand((5, 2))
    rows = graph.op("GATHER", [table, graph.tensor(Input(np.int32([[0, 1, 2]])), "x")])
    graph.returns(
        graph.op("RESHAPE", [rows, [1, 6]]), graph.op("SUM", [rows, [0, 1]], options=schema.ReducerOptionsT())
    )
    run = with_length(graph, (4, 3), axis=0)
    for count in (4, 1, 3, 9):
        ids = rand((count, 3), "int32", 0, 4)
        flat, total = run(ids)
        assert_agree(flat, table[ids].reshape(count, 6))
        assert_agree(total, table[ids].sum(1))


def test_an_op_without_a_rule_is_refused_by_name():
    graph = Graph()
    graph.returns(graph.op("SQUEEZE", [graph.tensor(Input(rand((1, 2, 3))), "x")], options=schema.SqueezeOptionsT()))
    with pytest.raises(tosakit.Error, match=r"SQUEEZE.*varies with 'n'"):
        load(graph, input_shapes={"x": (1, 4, 3)}, lengths={"x": (1, sizes.named("n", 4), 3)})


def rows_above(graph):
    scores = graph.tensor(Input(rand((9,))))
    found = graph.op("WHERE", [graph.op("GREATER", [scores, np.float32(0)], Output("bool"))], Output("int64"))
    rows = graph.op("GATHER_ND", [Input(rand((9, 2))), found])
    return [rows, graph.op("MEAN", [rows, [0]], options=schema.ReducerOptionsT())]


def kept_boxes(graph):
    corners = rand((12, 2), low=0, high=1)
    boxes, limits = (
        graph.tensor(Input(np.hstack([corners, corners + 1]))),
        [np.int32(8), np.float32(0.4), np.float32(0)],
    )
    picks, count = graph.op("NON_MAX_SUPPRESSION_V4", [boxes, Input(rand((12,))), *limits], [INT, INT])
    picks = graph.op("SLICE", [picks, [0], graph.op("RESHAPE", [count, [1]], INT)], INT)
    return [graph.op("GATHER", [boxes, picks])]


def between(start, end, stride):
    return Case(
        "STRIDED_SLICE",
        [Input(rand((9, 2))), Input([start]), Input([end]), [stride]],
        None,
        schema.StridedSliceOptionsT(),
    )


test_a_size_from_the_data = Suite(
    {
        "where": Case("WHERE", [Input(rand((3, 2, 4), "bool"))], [Output("int64")]),
        "where-numbers": Case("WHERE", [Input(np.uint8([0, 128, 7, 0]))], [Output("int64")]),
        "where-nothing": Case(
            "WHERE", [Input(np.zeros((2, 2), bool))], [Output("int64")], expected=[np.zeros((0, 2), np.int64)]
        ),
        "rows-above": rows_above,
        "kept-boxes": kept_boxes,
        "unique": Case("UNIQUE", [Input([4, 7, 4, -1, 7, 7, 9])], [INT, INT], schema.UniqueOptionsT()),
        "slice": Case("SLICE", [Input(rand((6, 3))), Input([2, 1]), Input([3, -1])]),
        **{f"between-{ends}": between(*ends) for ends in [(2, 6, 1), (-7, 99, 3), (-2, 0, -2)]},
        "top-k": Case("TOPK_V2", [Const(rand((2, 6))), Input(4)], [Output(), INT]),
        "segment-sum": Case("SEGMENT_SUM", [Input(rand((4, 3))), Input([0, 0, 1, 2])]),
    }
).test


def test_a_size_that_nothing_bounds_is_refused():
    assert "nothing bounds it" in refusal(Case("RANGE", [np.int32(0), Input(5), np.int32(1)]))
