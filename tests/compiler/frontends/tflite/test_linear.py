"""Convolutions and matrix products against LiteRT."""

import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.compiler.frontends.tflite.harness import Case, Const, Input, Output, Suite, graph_of, load, rand, refusal
from tests.compiler.frontends.tflite.quantizing import (
    DELICATE_SCALES,
    QUANTIZED,
    RELU,
    RELU1,
    RELU6,
    SAME,
    TANH,
    VALID,
    asymmetric,
    result,
    tensor,
    weights_and_bias,
)


def layer(op, x, parameters, options, **extras):
    return Case(op, [x, *parameters], [result(x.value.dtype.name, 0.1)], options, **extras)


def conv(dtype, shape=(5, 3, 2, 4), stride=(1, 1), dilation=(1, 1), padding=SAME, activation=0, **kind):
    x = tensor((2, 8, 7, 4), dtype)
    declared = schema.TensorType.INT32 if kind.get("bias_type") == "int32" else 0
    options = schema.Conv2DOptionsT(padding, *stride, activation, *dilation, declared)
    return layer("CONV_2D", x, weights_and_bias(x, shape, **kind), options)


def depthwise(dtype, multiplier=1, stride=(1, 1), dilation=(1, 1), padding=SAME, activation=0, **kind):
    x = tensor((1, 8, 7, 3), dtype)
    options = schema.DepthwiseConv2DOptionsT(padding, *stride, multiplier, activation, *dilation)
    return layer("DEPTHWISE_CONV_2D", x, weights_and_bias(x, (1, 3, 2, 3 * multiplier), 3, **kind), options)


def transposed(dtype, size, kernel=(3, 2), stride=(2, 2), padding=SAME, activation=0, bias=True, **kind):
    x = tensor((1, 4, 3, 2), dtype)
    case = layer("TRANSPOSE_CONV", x, weights_and_bias(x, (3, *kernel, 2), **kind), None, version=4)
    _, weight, offset = case.inputs
    case.inputs = [Const([1, *size, 3]), weight, x, offset][: 3 + bias]
    case.options = schema.TransposeConvOptionsT(padding, *stride[::-1], activation)
    return case


def dense(dtype, shape=(3, 24), activation=0, keep=False, bias=True, **kind):
    x = tensor(shape, dtype)
    declared = schema.TensorType.INT32 if kind.get("bias_type") == "int32" else 0
    options = schema.FullyConnectedOptionsT(activation, keepNumDims=keep, quantizedBiasType=declared)
    weight, offset = weights_and_bias(x, (7, 24), **kind)
    return layer("FULLY_CONNECTED", x, [weight, offset if bias else None], options)


def dense_with_ties(dtype):
    """Every other product is exactly half way, on both sides of zero."""
    x = Input(np.arange(-100, 100, dtype=dtype).reshape(-1, 1), 0.5)
    return Case(
        "FULLY_CONNECTED", [x, Const(np.int8([[1]]), 0.5), None], [Output(dtype, 0.5)], schema.FullyConnectedOptionsT()
    )


def conv_with_scales(scales, output_scale=0.1):
    case = conv("int8")
    case.inputs[1].scale = case.inputs[2].scale = scales
    case.outputs[0].scale = output_scale
    return case


def with_dead_channels(case):
    """Converters leave these scales where a channel's weights are all zero."""
    case.inputs[1].scale[[0, 2]] = case.inputs[2].scale[[0, 2]] = np.inf
    return case


def dense_in_blocks(graph):
    weight = graph.tensor(Const(rand((6, 64), "int8", -8, 7), type="int4"))
    details = schema.BlockwiseQuantizationT(graph.tensor(rand((6, 2), "float16", 0.1, 1)), -1, 32)
    kind = schema.QuantizationDetails.BlockwiseQuantization
    graph.table.tensors[weight].quantization = schema.QuantizationParametersT(detailsType=kind, details=details)
    return [graph.op("FULLY_CONNECTED", [Input(rand((3, 64))), weight, rand(6)], None, schema.FullyConnectedOptionsT())]


def matmul(dtype, left=(2, 3, 8), right=(2, 8, 5), adjoint=(False, False), right_type=None, output=None):
    inputs = [tensor(left, dtype), tensor(right, right_type or dtype, 0.003, 0 if right_type else 7)]
    return Case("BATCH_MATMUL", inputs, [output or result(dtype)], schema.BatchMatMulOptionsT(*adjoint))


def delicate_matmul():
    left, right, output = DELICATE_SCALES
    return Case(
        "BATCH_MATMUL", [Input(np.int8([[60]]), left), Input(np.int8([[101]]), right)], [Output("int8", output)]
    )


def conv_3d(padding, stride=(1, 1, 1), dilation=(1, 1, 1), activation=0):
    inputs = [Input(rand((1, 6, 7, 5, 2))), rand((2, 3, 2, 2, 3)), rand(3)]
    return Case("CONV_3D", inputs, options=schema.Conv3DOptionsT(padding, *stride, activation, *dilation))


def conv_3d_transposed(size, padding, stride, dilation=(1, 1, 1), activation=0):
    inputs = [Const([1, *size, 3]), rand((2, 3, 2, 3, 2)), Input(rand((1, 2, 3, 4, 2))), rand(3)]
    options = schema.Conv3DOptionsT(padding, *stride, activation, *dilation)
    return Case("CONV_3D_TRANSPOSE", inputs, [Output()], options)


CASES = {
    "conv-dilated": conv("float32", dilation=(2, 3), padding=VALID, activation=RELU1),
    "conv-int8-dilated": conv("int8", dilation=(2, 3), activation=RELU1),
    "conv-int8-per-tensor": conv("int8", padding=VALID, stride=(3, 3), per_channel=False),
    "conv-int8-one-input-per-group": conv("int8", (8, 3, 3, 1)),
    "conv-int8-int4-weights": conv("int8", weight_type="int4"),
    "conv-int8-zero-and-tiny-scales": conv_with_scales([0, 1e-30, 1e-10, 2e-9, 0.002]),
    "conv-int8-multiplier-above-one": conv_with_scales([0.002] * 5, 3e-5),
    "conv-int8-infinite-scales": with_dead_channels(conv("int8")),
    "conv-int16-infinite-scales": with_dead_channels(conv("int16")),
    "depthwise-int8-infinite-scales": with_dead_channels(depthwise("int8")),
    "conv-int16-int32-bias": conv("int16", bias_type="int32"),
    "conv-hybrid": conv("float32", weight_type="int8"),
    "conv-hybrid-per-tensor": conv("float32", weight_type="int8", per_channel=False),
    "depthwise-hybrid": depthwise("float32", 2, weight_type="int8"),
    "transposed-valid": transposed("float32", (10, 8), stride=(2, 3), padding=VALID, bias=False),
    "transposed-odd-size": transposed("float32", (7, 5), kernel=(4, 5)),
    "transposed-stride-beyond-kernel": transposed("int8", (12, 9), kernel=(2, 1), stride=(3, 3)),
    "transposed-hybrid": transposed("float32", (8, 6), weight_type="int8"),
    "dense-flattens": dense("float32", (2, 3, 4, 2), bias=False),
    "dense-keeps-axes": dense("float32", (2, 3, 24), keep=True),
    "dense-int8-per-tensor": dense("int8", per_channel=False, bias=False),
    "dense-int8-int4-weights": dense("int8", weight_type="int4"),
    "dense-int8-ties": dense_with_ties("int8"),
    "dense-int16-ties": dense_with_ties("int16"),
    "dense-int16-int32-bias": dense("int16", per_channel=False, bias_type="int32"),
    "dense-hybrid": dense("float32", weight_type="int8"),
    "dense-hybrid-asymmetric": asymmetric(dense("float32", weight_type="int8")),
    "dense-hybrid-int4": dense("float32", weight_type="int4", per_channel=False),
    "conv-hybrid-grouped": conv("float32", (6, 3, 3, 2), (2, 2), weight_type="int8"),
    "conv-hybrid-int4": conv("float32", stride=(2, 3), activation=RELU, weight_type="int4"),
    "dense-weights-as-input": Case("FULLY_CONNECTED", [Input(rand((2, 5))), Input(rand((3, 5))), Input(rand(3))]),
    "dense-int8-weights-as-input": Case("FULLY_CONNECTED", [tensor((2, 9), "int8"), tensor((3, 9), "int8", 0.003, 0)]),
    "matmul-broadcast": matmul("float32", (2, 1, 3, 8), (4, 8, 5)),
    "matmul-adjoint": matmul("float32", (2, 8, 3), (5, 8), (True, True)),
    "matmul-int8": matmul("int8", right=(2, 5, 8), adjoint=(False, True)),
    "matmul-int8-to-int32": matmul("int8", output=Output("int32")),
    "matmul-int8-delicate": delicate_matmul(),
    "matmul-int16": matmul("int16"),
    "matmul-int16-by-int8": matmul("int16", right=(8, 5), right_type="int8"),
    "matmul-hybrid": layer("BATCH_MATMUL", tensor((2, 3, 8), "float32"), [Const(rand((8, 5), "int8"), 0.01)], None),
    "conv-3d-same": conv_3d(SAME, stride=(2, 1, 3), activation=RELU),
    "conv-3d-valid": conv_3d(VALID, dilation=(2, 2, 3)),
    "conv-3d-transposed-same": conv_3d_transposed((4, 8, 4), SAME, (2, 1, 3), activation=RELU),
    "conv-3d-transposed-valid": conv_3d_transposed((5, 7, 9), VALID, (2, 2, 1), dilation=(2, 2, 2)),
}
for dtype in ("float32", *QUANTIZED):
    CASES |= {
        f"conv-{dtype}": conv(dtype, stride=(2, 1), activation=RELU6),
        f"conv-{dtype}-grouped": conv(dtype, (6, 3, 3, 2), padding=VALID),
        f"depthwise-{dtype}": depthwise(dtype, stride=(1, 2), activation=RELU),
        f"depthwise-{dtype}-multiplier": depthwise(dtype, 2, dilation=(2, 3), padding=VALID),
        f"transposed-{dtype}-keeps-its-relu": transposed(dtype, (8, 6), activation=RELU),
        f"dense-{dtype}": dense(dtype, activation=RELU6),
    }

test_op = Suite(CASES).test
test_blocks = Suite({"dense": dense_in_blocks}, kernels="optimized").test  # the reference kernels have none


def transpose_bias(padding, size):
    inputs = [Input(rand((1, 4, 3, 2))), rand((3, 4, 2, 2)), rand(3)]
    options = struct.pack("<3i", padding, 2, 2)
    return Case("Convolution2DTransposeBias", inputs, [Output(shape=(1, *size, 3))], custom_options=options)


test_mediapipe = Suite({"same": transpose_bias(1, (8, 6)), "valid": transpose_bias(2, (10, 6))}, kernels="xnnpack").test


def ops_of(case, **options):
    (function,) = load(graph_of(case)[0], **options).functions
    return [op for op in function.ops if op.name not in ("tosa.const", "tosa.const_shape", "func.return")]


def test_a_quantized_convolution_is_three_ops():
    assert [op.name for op in ops_of(conv("int8", activation=RELU6))] == ["tosa.conv2d", "tosa.rescale", "tosa.clamp"]


def test_a_dense_layer_follows_the_batch_size():
    case = dense("float32", (1, 5, 24), keep=True)
    assert ops_of(case, input_shapes={"t0": (3, 5, 24)})[-1].result.shape == (3, 5, 7)


def test_what_is_not_implemented_is_refused():
    assert "fused activation TANH" in refusal(conv("float32", activation=TANH))
    assert "does not follow" in refusal(transposed("float32", (20, 6)))
    for case in (conv("int8", per_channel=False), depthwise("int16"), dense("int8")):
        case.inputs[1].zero_point = -1
        assert "zero points of 0" in refusal(case)
    shuffled = dense("uint8")
    shuffled.options.weightsFormat = 1
    assert "weights_format" in refusal(shuffled)
