"""Softmax and the other normalizations against LiteRT."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.compiler.frontends.tflite.harness import Case, Input, Output, Suite, graph_of, rand
from tests.compiler.frontends.tflite.quantizing import EIGHT_BIT, result, tensor


def softmax(x, beta=1.0, output=None):
    dtype = x.value.dtype.name
    output = output or (Output("int16", 2**-15) if dtype == "int16" else result(dtype, 2**-8, -128))
    return Case("SOFTMAX", [x], [output], schema.SoftmaxOptionsT(beta))


CASES = {
    "softmax": softmax(tensor((2, 3, 9), "float32"), 2.5),
    "softmax-int16": softmax(tensor((90, 11), "int16"), 0.7),
    "softmax-int8-to-int16": softmax(tensor((90, 11), "int8"), output=Output("int16", 2**-16, -32768)),
    "softmax-int8-steep": softmax(tensor((90, 11), "int8", 0.9), 1.3),
    "softmax-int8-flat": softmax(tensor((9, 500), "int8", 0.003)),
    "softmax-int8-long": softmax(tensor((2, 5000), "int8", 2.0)),
    "log-softmax": Case("LOG_SOFTMAX", [tensor((3, 9), "float32")]),
    "l2-norm": Case("L2_NORMALIZATION", [Input(rand((3, 9)) * rand((3, 1), "bool"))]),
}
for dtype in EIGHT_BIT:
    CASES |= {
        f"softmax-{dtype}": softmax(tensor((90, 11), dtype)),
        f"log-softmax-{dtype}": Case("LOG_SOFTMAX", [tensor((90, 11), dtype, 0.1)], [result(dtype, 1 / 16, 127)]),
        f"l2-norm-{dtype}": Case("L2_NORMALIZATION", [tensor((90, 3), dtype)], [result(dtype, 1 / 128, 0)]),
    }

test_op = Suite(CASES).test

# LiteRT's reference kernel leaves out the last channel of the window. Its others, and TensorFlow, do not.
LRN = schema.LocalResponseNormalizationOptionsT(2, 1.5, 0.3, 0.75)
test_lrn = Suite(
    {"lrn": Case("LOCAL_RESPONSE_NORMALIZATION", [Input(rand((1, 2, 3, 9)))], options=LRN)}, "optimized"
).test


def test_a_long_flat_softmax_aborts_neither_verify_nor_wraps_around():
    rows = np.zeros((3, 8193), np.int8)
    rows[1, 600:] = rows[2, 4:] = -128
    result = tosakit.verify(graph_of(softmax(Input(rows, 0.5)))[0].to_bytes(), inputs=rows)
    assert (result.reference, result.verdict) == ("LiteRT (optimized kernels)", "match")
