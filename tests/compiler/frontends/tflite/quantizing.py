"""Quantized tensors for the op tests. A zero point is given as for int8, and moved to suit the type."""

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

from tests.compiler.frontends.tflite.harness import Const, Input, Output, rand

EIGHT_BIT = ("int8", "uint8")
QUANTIZED = (*EIGHT_BIT, "int16")
RELU, RELU6, RELU1, TANH = Activation.RELU, Activation.RELU6, Activation.RELU_N1_TO_1, Activation.TANH
SAME, VALID = 0, 1
# 60 * 101 on the first two scales is 81 steps of the third, but 82 if their product is rounded to float32.
DELICATE_SCALES = 0.25916847586631775, 0.0012208805419504642, 0.02352946251630783


def quantization(dtype, scale, zero_point):
    """About the same real range in every type."""
    if dtype == "int16":
        return scale / 256, 0
    return (scale, zero_point + 128 * (dtype == "uint8")) if dtype in EIGHT_BIT else (None, 0)


def tensor(shape, dtype, scale=0.05, zero_point=-3, kind=Input, **values):
    return kind(rand(shape, dtype, **values), *quantization(dtype, scale, zero_point))


def every_value(dtype, scale=0.05, zero_point=-3, kind=Input, low=None):
    limits = np.iinfo(dtype)
    values = np.arange(limits.min if low is None else low, limits.max + 1).astype(dtype)
    return kind(values, *quantization(dtype, scale, zero_point))


def result(dtype, scale=0.07, zero_point=5):
    return Output(dtype, *quantization(dtype, scale, zero_point))


def weights_and_bias(x, shape, axis=0, *, per_channel=True, bias_type=None, weight_type=None):
    """Constants for a layer on `x`, whose output channels lie along `axis` of the weights."""
    channels = shape[axis]
    if x.scale is None and weight_type is None:
        return [Const(rand(shape)), Const(rand(channels))]
    unsigned = x.value.dtype == np.uint8
    limit = {"int4": 7, "int2": 1}.get(weight_type, 127)
    scales = rand(channels if per_channel and not unsigned else 1, "float32", 0.2, 0.5) / limit
    values = rand(shape, "uint8") if unsigned else rand(shape, "int8", -limit, limit)
    weight = Const(values, scales, 141 * unsigned, axis, weight_type)
    if x.scale is None:
        return [weight, Const(rand(channels))]
    wide = x.value.dtype == np.int16
    reach = 300_000 if wide else 3000
    bias = rand(channels, bias_type or ("int64" if wide else "int32"), -reach, reach)
    return [weight, Const(bias, scales * x.scale)]


def asymmetric(case):
    """A dynamic-range layer that gives its input a zero point."""
    case.options.asymmetricQuantizeInputs = True
    return case
