"""Ops that move elements without computing, in every type, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, FoldedSuite, Input, Output, Suite, rand, refusal

TYPES = {
    "float32": {},
    "int8": {"scale": 0.1, "zero_point": -3},
    "uint8": {"scale": 0.1, "zero_point": 200},
    "int16": {"scale": 0.001},
    "int32": {},
    "int64": {},
    "bool": {},
}
NUMBERS = TYPES.keys() - {"bool"}


def typed_cases(dtype):
    """Each op once, on tensors of this type."""

    def x(*shape, seed=0):
        return Input(rand(shape, dtype, seed=seed), **TYPES[dtype])

    out, value = Output(dtype, **TYPES[dtype]), Const(rand((), dtype), **TYPES[dtype])
    cases = {
        "reshape": Case("RESHAPE", [x(2, 3, 4), [4, -1]]),
        "concatenation": Case("CONCATENATION", [x(2, 3), x(2, 1)], options=schema.ConcatenationOptionsT(axis=-1)),
        "transpose": Case("TRANSPOSE", [x(2, 3, 4), [2, 0, 1]]),
        "reverse": Case("REVERSE_V2", [x(2, 3, 4), [1]]),
        "tile": Case("TILE", [x(2, 3), [2, 3]]),
        "broadcast-to": Case("BROADCAST_TO", [x(3, 1), [2, 3, 4]], version=2),
        "slice": Case("SLICE", [x(4, 5), [1, 2], [2, -1]]),
        "strided-slice": Case("STRIDED_SLICE", [x(7, 5), [1, 4], [7, 0], [2, -3]]),
        "gather": Case("GATHER", [x(5, 3), Input([[4, 0], [2, 2]])]),
        "gather-nd": Case("GATHER_ND", [x(5, 3, 2), Input([[4, 0], [2, 2]])]),
        "select": Case("SELECT_V2", [Input(rand((2, 1), "bool")), x(3), x(2, 3)], [out]),
    }
    if dtype in NUMBERS:
        cases |= {
            "pack": Case("PACK", [x(2, 3), x(2, 3, seed=1)], options=schema.PackOptionsT(2, -1)),
            "split": Case("SPLIT", [np.int32(-1), x(2, 6)], [out] * 3, schema.SplitOptionsT(3)),
            "split-v": Case("SPLIT_V", [x(2, 6), [1, -1, 2], np.int32(1)], [out] * 3, schema.SplitVOptionsT(3)),
            "pad": Case("PAD", [x(2, 3), [[0, 1], [2, 1]]]),
            "pad-v2": Case("PADV2", [x(2, 3), [[0, 1], [2, 1]], value]),
            "mirror-pad": Case("MIRROR_PAD", [x(3, 4), [[2, 1], [0, 3]]], options=schema.MirrorPadOptionsT()),
            "space-to-batch": Case("SPACE_TO_BATCH_ND", [x(2, 3, 4, 2), [2, 3], [[1, 0], [1, 1]]]),
            "batch-to-space": Case("BATCH_TO_SPACE_ND", [x(12, 2, 2, 3), [2, 3], [[1, 0], [1, 2]]]),
            "dilate": Case("DILATE", [x(2, 3), [3, 2], value]),
        }
    if dtype in NUMBERS - {"int16"}:
        cases |= {
            "space-to-depth": Case("SPACE_TO_DEPTH", [x(2, 4, 6, 3)], options=schema.SpaceToDepthOptionsT(2)),
            "depth-to-space": Case("DEPTH_TO_SPACE", [x(2, 2, 3, 8)], options=schema.DepthToSpaceOptionsT(2)),
            "matrix-diag": Case("MATRIX_DIAG", [x(2, 3)]),
            "matrix-set-diag": Case("MATRIX_SET_DIAG", [x(2, 4, 3), x(2, 3)]),
        }
    if dtype != "int64":
        cases["unpack"] = Case("UNPACK", [x(2, 3, 4)], [out] * 3, schema.UnpackOptionsT(3, -2))
    if dtype != "uint8":
        cases["dynamic-update"] = Case("DYNAMIC_UPDATE_SLICE", [x(2, 5, 3), x(2, 2, 3), Input([0, 2, 0])])
    return {f"{name}-{dtype}": case for name, case in cases.items()}


def f32(*shape):
    return Input(rand(shape))


def strided(begin, end, strides, **masks):
    return Case("STRIDED_SLICE", [f32(4, 5, 6), begin, end, strides], options=schema.StridedSliceOptionsT(**masks))


def window_at_run_time(graph):
    """x[i : i + 4 : 2] and x[:, -i]."""
    x, i = graph.tensor(f32(9, 4)), graph.tensor(Input([3]))
    end, back = graph.op("ADD", [i, [4]], Output("int32")), graph.op("SUB", [[0], i], Output("int32"))
    begin = graph.op("CONCATENATION", [[0], back], Output("int32"))
    masks = schema.StridedSliceOptionsT(beginMask=1, endMask=1, shrinkAxisMask=2)
    return [
        graph.op("STRIDED_SLICE", [x, i, end, [2]]),
        graph.op("STRIDED_SLICE", [x, begin, [0, 0], [1, 1]], None, masks),
    ]


def shape_in_graph(graph):
    x = graph.tensor(f32(2, 3, 4))
    shape = graph.op("SHAPE", [x], Output("int32"), schema.ShapeOptionsT(schema.TensorType.INT32))
    batch = graph.op(
        "STRIDED_SLICE", [shape, [0], [1], [1]], Output("int32"), schema.StridedSliceOptionsT(shrinkAxisMask=1)
    )
    sizes = graph.op("PACK", [batch, np.int32(-1)], Output("int32"), schema.PackOptionsT(2))
    return [graph.op("RESHAPE", [x, sizes]), graph.op("FILL", [shape, Input(1.5)])]


def through_an_empty_tensor(graph):
    x = graph.tensor(f32(2, 3))
    nothing = graph.op("SLICE", [x, [0, 0], [0, 3]])
    return [graph.op("CONCATENATION", [nothing, x, nothing])]


OPTIONS = {
    "reshape-from-options": Case("RESHAPE", [f32(2, 6)], options=schema.ReshapeOptionsT([3, -1])),
    "reshape-to-old-scalar": Case("RESHAPE", [f32(1)], options=schema.ReshapeOptionsT([0])),
    "reshape-uint32": Case("RESHAPE", [Input(np.array([1, 2**32 - 1], np.uint32)), [2, 1]]),
    "transpose-float16": Case("TRANSPOSE", [Input(rand((2, 3), "float16")), [1, 0]]),
    "transpose-rank-6": Case("TRANSPOSE", [f32(2, 1, 3, 2, 2, 3), [5, 0, -2, 2, 1, 3]]),
    "squeeze-all": Case("SQUEEZE", [f32(1, 3, 1)]),
    "squeeze-named": Case("SQUEEZE", [f32(1, 3, 1)], options=schema.SqueezeOptionsT([-1])),
    "expand-dims": Case("EXPAND_DIMS", [f32(2, 3), np.int32(-2)]),
    "shape-int64": Case("SHAPE", [f32(2, 3)], [Output("int64")], schema.ShapeOptionsT(schema.TensorType.INT64)),
    "rank": Case("RANK", [f32(2, 3)], [Output("int32")]),
    "broadcast-args": Case("BROADCAST_ARGS", [[2, 1, 4], [3, 1]]),
    "pad-plain-uint8": Case("PAD", [Input(rand((3,), "uint8")), np.array([[1, 2]], np.int64)]),
    "pad-value-at-run-time": Case("PADV2", [f32(2, 3), [[0, 1], [2, 1]], Input(7.0)]),
    "mirror-symmetric": Case("MIRROR_PAD", [f32(3, 4), [[3, 1], [0, 4]]], options=schema.MirrorPadOptionsT(1)),
    "space-to-batch-1d": Case("SPACE_TO_BATCH_ND", [f32(2, 5, 3), [4], [[1, 2]]]),
    "batch-to-space-1d": Case("BATCH_TO_SPACE_ND", [f32(8, 2, 3), [4], [[1, 2]]]),
    "reverse-two-axes": Case("REVERSE_V2", [f32(2, 3, 4), [1, -1]]),
    "reverse-sequence": Case(
        "REVERSE_SEQUENCE", [f32(4, 2, 3), Input([4, 0, 2])], options=schema.ReverseSequenceOptionsT(0, 2)
    ),
    "reverse-sequence-batch-first": Case(
        "REVERSE_SEQUENCE", [f32(3, 4), Input(np.array([4, 1, 2]))], options=schema.ReverseSequenceOptionsT(1, 0)
    ),
    "select-rows": Case("SELECT", [Input([True, False]), f32(2, 2), Input(rand((2, 2), seed=1))], [Output()]),
    "slice-at-run-time": Case("SLICE", [f32(5, 6), Input([3, 1]), [2, 4]]),
    "update-clamps-its-start": Case("DYNAMIC_UPDATE_SLICE", [f32(4, 5), f32(2, 3), Input(np.array([-1, 9]))]),
    "update-at-constant": Case("DYNAMIC_UPDATE_SLICE", [f32(4, 5), f32(2, 3), [1, 2]]),
    "strided-masks": strided([1, 2, 3], [2, 4, 1], [1, -1, -2], beginMask=1, endMask=6),
    "strided-shrink": strided([-1, 0], [0, 9], [1, 2], shrinkAxisMask=1),
    "strided-ellipsis": strided([0, 2], [0, 3], [1, 1], ellipsisMask=1, shrinkAxisMask=2),
    "strided-new-axis": strided([1, 0, 0, 0], [3, 0, 0, 0], [1, 1, 1, 1], newAxisMask=10, ellipsisMask=4),
    "strided-beyond-the-ends": strided([-9, 9, 0], [9, -9, -1], [1, -1, 4]),
    "strided-offset": strided([1, -3, 2], [2, 2, 3], [1, 1, 2], offset=True),
    "strided-offset-at-run-time": strided(Input([1, 2, 2]), [2, 2, 3], [1, 1, 2], offset=True),
    "strided-at-run-time": window_at_run_time,
    "shape-in-graph": shape_in_graph,
    "empty-tensor": through_an_empty_tensor,
}
test_op = Suite(OPTIONS | typed_cases("uint8") | typed_cases("bool")).test
test_each_type = FoldedSuite({name: case for dtype in TYPES for name, case in typed_cases(dtype).items()}).test


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case("RESHAPE", [f32(2, 3), Input([3, 2])]), "shape must be known at compile time"),
        (Case("RESHAPE", [f32(2, 3), [4, 2]]), "cannot reshape"),
        (Case("MIRROR_PAD", [f32(3), [[3, 0]]]), "cannot mirror"),
        (Case("PAD", [f32(3), [[-1, 0]]]), "negative"),
        (Case("CONCATENATION", [f32(3), f32(3)], options=schema.ConcatenationOptionsT(0, 1)), "fused_activation"),
    ],
)
def test_refusal_names_the_op_and_the_cause(case, cause):
    assert cause in refusal(case)
