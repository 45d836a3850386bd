"""Quantized ops on random scales, against LiteRT. A multiplier that is off in its last bits shows on few values.

So these take many values, and to afford that the TOSA is interpreted with NumPy.
"""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, Input, Output, assert_agree, graph_of, load
from tests.compiler.frontends.tflite.quantizing import EIGHT_BIT, QUANTIZED, VALID
from tests.passes.interpreter import interpret
from tosakit.compiler.frameworks.litert.reference import LiteRTReference

TRIALS = 6


class Draw:
    """Tensors of one type, whose real values span about [-reach, reach]."""

    def __init__(self, dtype, seed):
        self.dtype, self.limits, self.random = dtype, np.iinfo(dtype), np.random.default_rng(seed)

    def quantization(self, reach):
        scale = np.float32(self.random.uniform(1, 3) * reach / (self.limits.max - self.limits.min))
        return scale, 0 if self.dtype == "int16" else int(self.random.integers(-60, 60)) + 128 * (self.dtype == "uint8")

    def tensor(self, *shape, reach=6):
        values = self.random.integers(self.limits.min, self.limits.max, shape, self.dtype, endpoint=True)
        return Input(values, *self.quantization(reach))

    def every(self):
        return Input(np.arange(self.limits.min, self.limits.max + 1).astype(self.dtype), *self.quantization(6))

    def result(self, reach=6):
        return [Output(self.dtype, *self.quantization(reach))]

    def weights(self, x, shape, axis=0, per_channel=True):
        unsigned = self.dtype == "uint8"
        scales = self.random.uniform(0.002, 0.004, shape[axis] if per_channel and not unsigned else 1).astype("f")
        values = self.random.integers(-127, 128, shape)
        bias = self.random.integers(-9999, 9999, shape[axis], np.int64 if self.dtype == "int16" else np.int32)
        weight = Const((values + 128 * unsigned).astype("uint8" if unsigned else "int8"), scales, 120 * unsigned, axis)
        return [weight, Const(bias, scales * x.scale)]


def unary(op, options=None, positive=False):
    def case(draw):
        x = draw.every()
        x.value = x.value[x.value > x.zero_point] if positive else x.value
        return Case(op, [x], draw.result(), options)

    return case


def squashing(op, scale, zero_point):
    def case(draw):
        narrow = Output(draw.dtype, scale, zero_point + 128 * (draw.dtype == "uint8"))
        output = Output("int16", 2**-15) if draw.dtype == "int16" else narrow
        x, options = (draw.tensor(2000, 9), schema.SoftmaxOptionsT(0.7)) if op == "SOFTMAX" else (draw.every(), None)
        return Case(op, [x], [output], options)

    return case


def binary(op, options=None, output=None, reach=6):
    def case(draw):
        a, b = draw.tensor(256, 1), draw.tensor(256)
        b.value = b.value[b.value != b.zero_point]
        return Case(op, [a, b], [output] if output else draw.result(reach), options)

    return case


def prelu(draw):
    slopes = Draw("uint8" if draw.dtype == "uint8" else "int8", draw.random).tensor(200, reach=1)
    return Case("PRELU", [draw.tensor(400, 200), Const(slopes.value, slopes.scale, slopes.zero_point)], draw.result())


def reduction(op, keep=False):
    return lambda draw: Case(op, [draw.tensor(1, 3, 2, 50_000), [1, 2]], draw.result(), schema.ReducerOptionsT(keep))


def layer(op, options, shape, axis=0, per_channel=True):
    def case(draw):
        x = draw.tensor(1, 64, 64, 16)
        weight, bias = draw.weights(x, shape, axis, per_channel)
        inputs = [[1, 64, 64, shape[0]], weight, x, bias] if op == "TRANSPOSE_CONV" else [x, weight, bias]
        return Case(op, inputs, draw.result(), options, version=3 if op == "TRANSPOSE_CONV" else 1)

    return case


def at_ties(op, options, axis=0):
    """The weights are zero, so the biases are the accumulators: large ones, next to where the output steps."""

    def case(draw):
        x, (output,) = draw.tensor(1, 1, 1, 1), draw.result()
        scale = np.float32(draw.random.uniform(2e-7, 4e-7))
        ties = (np.arange(-60, 60) + 0.5) * float(output.scale) / (float(x.scale) * float(scale))
        bias = Const((ties[:, None] + np.arange(-8, 9)).ravel().astype(np.int32), x.scale * scale)
        count = bias.value.size
        shape = (count, 1) if op == "FULLY_CONNECTED" else np.roll([count, 1, 1, 1], axis)
        weight = Const(np.zeros(shape, draw.dtype), scale)
        inputs = [[1, 1, 1, count], weight, x, bias] if op == "TRANSPOSE_CONV" else [x, weight, bias]
        return Case(op, inputs, [output], options, version=3 if op == "TRANSPOSE_CONV" else 1)

    return case


def dense_of_two_inputs(draw):
    """What converters make of a product of two int16 matrices."""
    inputs = [draw.tensor(100, 600), draw.tensor(100, 600, reach=0.1), None]
    options = schema.FullyConnectedOptionsT(quantizedBiasType=schema.TensorType.INT64)
    return Case("FULLY_CONNECTED", inputs, draw.result(), options)


def matmul(draw):
    return Case("BATCH_MATMUL", [draw.tensor(1, 300, 4), draw.tensor(1, 4, 300, reach=1)], draw.result())


SIGNED = ("int8", "int16")
OPS = {
    "add": (binary("ADD", schema.AddOptionsT(potScaleInt16=False)), QUANTIZED),
    "sub": (binary("SUB", schema.SubOptionsT(potScaleInt16=False)), QUANTIZED),
    "mul": (binary("MUL", reach=20), QUANTIZED),
    "div": (binary("DIV"), QUANTIZED),
    "squared-difference": (binary("SQUARED_DIFFERENCE", reach=40), ["int8"]),
    "less": (binary("LESS", output=Output("bool")), EIGHT_BIT),
    "prelu": (prelu, QUANTIZED),
    "requantize": (unary("QUANTIZE"), QUANTIZED),
    "relu": (unary("RELU"), QUANTIZED),
    "relu6": (unary("RELU6"), QUANTIZED),
    "leaky-relu": (unary("LEAKY_RELU", schema.LeakyReluOptionsT(0.3)), QUANTIZED),
    "gelu": (unary("GELU"), QUANTIZED),
    "gelu-approximate": (unary("GELU", schema.GeluOptionsT(True)), QUANTIZED),
    "hard-swish": (unary("HARD_SWISH"), EIGHT_BIT),
    "elu": (unary("ELU"), ["int8"]),
    "abs": (unary("ABS"), SIGNED),
    "exp": (unary("EXP"), SIGNED),
    **{op.lower(): (unary(op, positive=True), SIGNED) for op in ("LOG", "SQRT", "RSQRT")},
    "logistic": (squashing("LOGISTIC", 2**-8, -128), QUANTIZED),
    "tanh": (squashing("TANH", 2**-7, 0), QUANTIZED),
    "softmax": (squashing("SOFTMAX", 2**-8, -128), QUANTIZED),
    "mean": (reduction("MEAN"), QUANTIZED),
    "mean-keeping-axes": (reduction("MEAN", keep=True), QUANTIZED),
    "sum": (reduction("SUM"), QUANTIZED),
    "conv": (layer("CONV_2D", schema.Conv2DOptionsT(VALID, 1, 1), (32, 1, 1, 16)), QUANTIZED),
    "depthwise": (
        layer("DEPTHWISE_CONV_2D", schema.DepthwiseConv2DOptionsT(VALID, 1, 1, 2), (1, 2, 2, 32), 3),
        QUANTIZED,
    ),
    "transposed": (layer("TRANSPOSE_CONV", schema.TransposeConvOptionsT(VALID, 1, 1), (32, 1, 1, 16)), QUANTIZED),
    "dense": (layer("FULLY_CONNECTED", schema.FullyConnectedOptionsT(), (32, 16), per_channel=False), QUANTIZED),
    "dense-per-channel": (layer("FULLY_CONNECTED", schema.FullyConnectedOptionsT(), (32, 16)), SIGNED),
    "conv-at-ties": (at_ties("CONV_2D", schema.Conv2DOptionsT(VALID, 1, 1)), EIGHT_BIT),
    "depthwise-at-ties": (at_ties("DEPTHWISE_CONV_2D", schema.DepthwiseConv2DOptionsT(VALID, 1, 1), 3), EIGHT_BIT),
    "transposed-at-ties": (at_ties("TRANSPOSE_CONV", schema.TransposeConvOptionsT(VALID, 1, 1)), EIGHT_BIT),
    "dense-at-ties": (at_ties("FULLY_CONNECTED", None), EIGHT_BIT),
    "dense-of-two-inputs": (dense_of_two_inputs, ["int16"]),
    "matmul": (matmul, SIGNED),
}


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op, (_, dtypes) in OPS.items() for dtype in dtypes])
def test_random_scales(op, dtype):
    for seed in range(TRIALS):
        graph, _ = graph_of(OPS[op][0](Draw(dtype, seed)))
        (expected,) = LiteRTReference(graph.to_bytes())(*graph.feeds)
        (got,) = interpret(load(graph), *(x.view(np.int8) if x.dtype == np.uint8 else x for x in graph.feeds))
        assert_agree(got.view(expected.dtype), expected)
