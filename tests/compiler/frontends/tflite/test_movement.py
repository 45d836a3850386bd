"""Ops that move elements without computing, in every type, against LiteRT."""

from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Input, Suite, rand

X = Input(rand((2, 3, 4)))
U8 = Input(rand((2, 3, 4), "uint8"), 0.1, 200)
CASES = {
    "reshape": Case("RESHAPE", [X, [4, -1]]),
    "squeeze": Case("SQUEEZE", [Input(rand((1, 3, 1)))], options=schema.SqueezeOptionsT([-1])),
    "pad": Case("PAD", [U8, [[0, 1], [2, 0], [1, 1]]]),
    "concat": Case("CONCATENATION", [X, X], options=schema.ConcatenationOptionsT(axis=1)),
}
test_op = Suite(CASES).test
