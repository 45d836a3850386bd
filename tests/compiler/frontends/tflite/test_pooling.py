"""Pools, resizes and reductions against LiteRT."""

import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, Input, Output, Suite, rand, refusal
from tests.compiler.frontends.tflite.quantizing import QUANTIZED, RELU, RELU1, SAME, VALID, result, tensor


def pool(op, dtype, kernel=(3, 2), stride=(2, 1), padding=SAME, activation=0, shape=(2, 7, 8, 5)):
    return Case(op, [tensor(shape, dtype)], options=schema.Pool2DOptionsT(padding, *stride, *kernel, activation))


def padded_then_pooled(graph):
    padded = graph.op("PAD", [Input(rand((1, 4, 4, 2))), [[0, 0], [1, 1], [1, 1], [0, 0]]])
    return [graph.op("AVERAGE_POOL_2D", [padded], options=schema.Pool2DOptionsT(VALID, 1, 1, 3, 3))]


def resize(mode, dtype, size, align_corners=False, half_pixel=False, source=(4, 5)):
    options = schema.ResizeBilinearOptionsT if mode == "BILINEAR" else schema.ResizeNearestNeighborOptionsT
    inputs = [tensor((2, *source, 3), dtype), list(size)]
    return Case(f"RESIZE_{mode}", inputs, options=options(alignCorners=align_corners, halfPixelCenters=half_pixel))


def reduction(op, x, axes, keep=False, output=None):
    return Case(op, [x, Const(np.array(axes, np.int32))], output and [output], schema.ReducerOptionsT(keep))


def arg(op, x, axis, output="int32"):
    options = getattr(schema, f"Arg{op.title()}OptionsT")(getattr(schema.TensorType, output.upper()))
    return Case(f"ARG_{op}", [x, [axis]], [Output(output)], options)


CASES = {
    "l2-pool": pool("L2_POOL_2D", "float32", activation=RELU1),
    "l2-pool-valid": pool("L2_POOL_2D", "float32", padding=VALID),
    "max-valid": pool("MAX_POOL_2D", "float32", padding=VALID),
    "average-int8-2x2-zero-point-minus-3": pool("AVERAGE_POOL_2D", "int8", (2, 2), (2, 2), VALID),
    "average-uint8-global": pool("AVERAGE_POOL_2D", "uint8", (8, 7), (1, 1), VALID),
    "average-window-beyond-image": pool("AVERAGE_POOL_2D", "int8", (20, 20), (3, 3)),
    "pad-counts-in-an-average": padded_then_pooled,
    "nearest-half-pixel": resize("NEAREST_NEIGHBOR", "float32", (8, 10), half_pixel=True),
    "nearest-aligned": resize("NEAREST_NEIGHBOR", "int8", (7, 9), align_corners=True),
    "nearest-both-modes": resize("NEAREST_NEIGHBOR", "uint8", (7, 3), True, True),
    "nearest-uneven": resize("NEAREST_NEIGHBOR", "int16", (11, 3)),
    "nearest-far-smaller-and-larger": resize("NEAREST_NEIGHBOR", "float32", (2, 82), source=(40, 14)),
    "bilinear-float-far-smaller": resize("BILINEAR", "float32", (2, 3), half_pixel=True, source=(41, 5)),
    "bilinear-int8-far-smaller": resize("BILINEAR", "int8", (2, 3), source=(41, 5)),
    "bilinear-one-pixel": resize("BILINEAR", "uint8", (3, 7), source=(1, 1)),
    "bilinear-one-row": resize("BILINEAR", "float32", (3, 7), half_pixel=True, source=(1, 4)),
    "bilinear-one-row-aligned": resize("BILINEAR", "int8", (3, 7), align_corners=True, source=(1, 4)),
    "bilinear-to-one-row": resize("BILINEAR", "float32", (1, 7), align_corners=True),
    "mean-int8-of-5": reduction("MEAN", tensor((200, 5), "int8"), [1]),
    "mean-int32": reduction("MEAN", tensor((40, 3), "int32", low=-(2**31), high=2**31 - 1), [-1]),
    "mean-int64": reduction("MEAN", tensor((40, 3), "int64"), [1]),
    "sum-uint8": reduction("SUM", tensor((9, 4), "uint8"), [1], output=result("uint8", 0.13)),
    "sum-repeated-axes": reduction("SUM", tensor((2, 3, 4), "float32"), [0, -3, 2], keep=True),
    "sum-no-axes": reduction("SUM", tensor((2, 3), "float32"), []),
    "product-int8": reduction("REDUCE_PROD", tensor((9, 3), "int8", 0.02), [1], output=result("int8")),
    "product-int16": reduction("REDUCE_PROD", tensor((3, 4, 2), "int16", 0.02), [0, 2], True, result("int16")),
    "any": reduction("REDUCE_ANY", tensor((9, 2), "bool"), [1]),
    "any-keeping-axes": reduction("REDUCE_ANY", tensor((2, 9), "bool"), [0], keep=True),
    "all": reduction("REDUCE_ALL", tensor((9, 2), "bool"), [1], keep=True),
    "arg-max-bool": arg("MAX", tensor((9, 3), "bool"), 1),
    "arg-max-first-of-equals": arg("MAX", Input(np.floor(rand((9, 40)))), -1, "int64"),
}
for dtype in ("float32", *QUANTIZED):
    CASES |= {
        f"average-{dtype}": pool("AVERAGE_POOL_2D", dtype, activation=RELU1 if dtype == "float32" else 0),
        f"max-{dtype}": pool("MAX_POOL_2D", dtype, activation=RELU),
        f"bilinear-{dtype}-twice-half-pixel": resize("BILINEAR", dtype, (8, 10), half_pixel=True),
        f"bilinear-{dtype}-aligned": resize("BILINEAR", dtype, (13, 17), align_corners=True),
        f"bilinear-{dtype}-uneven": resize("BILINEAR", dtype, (24, 7)),
        f"mean-{dtype}": reduction("MEAN", tensor((2, 7, 7, 9), dtype), [1, 2], True, result(dtype, 0.011)),
    }
for dtype in ("float32", "int32", "int64"):
    CASES |= {f"{op.lower()}-{dtype}": reduction(op, tensor((2, 3, 2), dtype), [1]) for op in ("SUM", "REDUCE_PROD")}
for dtype in ("float32", "int32", "int8", "uint8"):
    CASES |= {
        f"reduce-max-{dtype}": reduction("REDUCE_MAX", tensor((2, 3, 4), dtype), [0, 2], keep=dtype == "int8"),
        f"reduce-min-{dtype}": reduction("REDUCE_MIN", tensor((2, 3, 4), dtype), [1], keep=True),
        f"arg-max-{dtype}": arg("MAX", tensor((3, 50, 2), dtype), 1, "int64"),
        f"arg-min-{dtype}": arg("MIN", tensor((3, 50), dtype), -1),
    }
for dtype in ("int8", "int16"):
    CASES[f"sum-{dtype}"] = reduction("SUM", tensor((90, 4), dtype), [1], output=result(dtype, 0.13))

test_op = Suite(CASES).test


def test_a_size_that_depends_on_data_is_refused():
    assert "compile time" in refusal(Case("RESIZE_BILINEAR", [Input(rand((1, 2, 2, 1))), Input([4, 4])]))


def pool_and_unpool(shape, kernel):
    """XNNPACK runs the pair, and keeps the positions in a form of its own."""

    def case(graph):
        options = struct.pack("<10i", 2, *kernel[::-1], *kernel[::-1], *[0] * 5)
        pooled = [Output(shape=(shape[0], shape[1] // kernel[0], shape[2] // kernel[1], shape[3]))] * 2
        best, where = graph.op("MaxPoolingWithArgmax2D", [Input(rand(shape))], pooled, custom_options=options)
        return [best, graph.op("MaxUnpooling2D", [best, where], Output(shape=shape), custom_options=options)]

    return case


def where_the_maxima_are(padding, stride, best, where):
    x = np.float32([[1, 5, 5], [-2, 0, 7], [-9, -8, -7]]).reshape(1, 3, 3, 1)
    expected = [np.float32(values).reshape(1, 2, 2, 1) for values in (best, np.add(where, 0.1))]
    options = struct.pack("<6i", padding, stride, stride, 2, 2, 0)
    return Case("MaxPoolingWithArgmax2D", [Input(x)], [Output()] * 2, custom_options=options, expected=expected)


test_mediapipe = Suite(
    {
        "square": pool_and_unpool((1, 6, 8, 3), (2, 2)),
        "oblong": pool_and_unpool((1, 6, 8, 5), (3, 2)),
        "padding-never-wins": where_the_maxima_are(1, 2, [5, 7, -8, -7], [1, 2, 1, 0]),
        "overlapping": where_the_maxima_are(2, 1, [5, 7, 0, 7], [1, 3, 1, 1]),
    },
    kernels="xnnpack",
).test
