"""Seeded random TFLite networks, with odd shapes, strides, dilations, paddings and channel counts."""

import math
import random
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.building import run
from tests.compiler.frontends.tflite.flatbuffer import Const, Graph, Input, Output
from tests.compiler.frontends.tflite.harness import assert_agree, load, rand
from tosakit import optimize
from tosakit.compiler.frameworks.litert.reference import LiteRTReference

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
CHANNELS = (1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 24, 31, 32, 40, 50, 67)


@dataclass(frozen=True)
class Image:
    index: int
    shape: tuple
    scale: float | None
    zero_point: int


class Network:
    """Each method named after a layer adds one with random settings. Scales keep the integers from saturating."""

    def __init__(self, dtype, seed):
        self.graph, self.dtype, self.random = Graph(), dtype, random.Random(f"{dtype} {seed}")

    def input(self, shape):
        scale, zero_point = self._quantization()
        index = self.graph.tensor(Input(self._values(shape, self.dtype), scale, zero_point))
        return Image(index, tuple(shape), scale, zero_point)

    def returns(self, *images):
        self.graph.returns(*(image.index for image in images))
        return self

    @property
    def feeds(self):
        return self.graph.feeds

    def module(self):
        return optimize(load(self.graph))

    def run(self, **options):
        return run(self.module(), *self.graph.feeds, **options)

    def check(self, outputs):
        expected = LiteRTReference(self.graph.to_bytes())(*self.graph.feeds)
        assert sum(len(np.unique(y)) > 2 for y in expected) >= 0.7 * len(expected), "the outputs are nearly constant"
        for got, wanted in zip(outputs, expected, strict=True):
            assert_agree(got, wanted, 2e-5)

    def conv(self, x, channels=None, like=None, **window):
        channels = channels or self.random.choice(CHANNELS)
        kernel, size, (padding, stride, dilation) = self._window(x, **window)
        options = schema.Conv2DOptionsT(padding, *stride, self._activation(), *dilation)
        parameters = self._parameters(x, (channels, *kernel, x.shape[3]), 0)
        return self._op("CONV_2D", [x.index, *parameters], (x.shape[0], *size, channels), options, like)

    def pointwise(self, x, channels=None):
        return self.conv(x, channels, kernel=(1, 1), stride=(1, 1))

    def depthwise(self, x, multiplier=None, **window):
        multiplier = multiplier or (self.random.choice((1, 1, 1, 2, 3)) if x.shape[3] < 20 else 1)
        kernel, size, (padding, stride, dilation) = self._window(x, **window)
        options = schema.DepthwiseConv2DOptionsT(padding, *stride, multiplier, self._activation(), *dilation)
        parameters = self._parameters(x, (1, *kernel, x.shape[3] * multiplier), 3)
        shape = (x.shape[0], *size, x.shape[3] * multiplier)
        return self._op("DEPTHWISE_CONV_2D", [x.index, *parameters], shape, options)

    def transposed(self, x):
        kernel, stride = ([self.random.randint(1, most) for _ in "yx"] for most in (4, 2))
        shape = (x.shape[0], x.shape[1] * stride[0], x.shape[2] * stride[1], self.random.choice(CHANNELS[:9]))
        weight, bias = self._parameters(x, (shape[3], *kernel, x.shape[3]), 0)
        options = schema.TransposeConvOptionsT(SAME, *stride[::-1])
        return self._op("TRANSPOSE_CONV", [Const(shape), weight, x.index, bias], shape, options)

    def dense(self, x, channels=None):
        channels = channels or self.random.choice(CHANNELS)
        options = schema.FullyConnectedOptionsT(self._activation(), keepNumDims=True)
        parameters = self._parameters(x, (channels, x.shape[3]), 0)
        return self._op("FULLY_CONNECTED", [x.index, *parameters], (*x.shape[:3], channels), options)

    def pool(self, x, **window):
        kernel, size, (padding, stride, _) = self._window(x, dilation=(1, 1), **window)
        options = schema.Pool2DOptionsT(padding, *stride, *kernel[::-1])
        name = self.random.choice(("MAX_POOL_2D", "AVERAGE_POOL_2D"))
        return self._op(name, [x.index], (x.shape[0], *size, x.shape[3]), options, like=x)

    def resize(self, x):
        size = [self.random.randint(max(n - 2, 1), min(2 * n + 1, 40)) for n in (min(n, 40) for n in x.shape[1:3])]
        name, options = "RESIZE_NEAREST_NEIGHBOR", schema.ResizeNearestNeighborOptionsT()
        if self.dtype == "float32" and self.random.random() < 0.7:
            name, options = "RESIZE_BILINEAR", schema.ResizeBilinearOptionsT(halfPixelCenters=True)
        return self._op(name, [x.index, Const(size)], (x.shape[0], *size, x.shape[3]), options, like=x)

    def pad(self, x):
        amounts = [[0, 0], *([self.random.randint(0, 2) for _ in "ab"] for _ in "yxc")]
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True))
        return self._op("PAD", [x.index, Const(amounts)], shape, like=x)

    def activation(self, x):
        name = self.random.choice(("HARD_SWISH", "PRELU", "LEAKY_RELU", "SWISH"))
        if name == "SWISH":
            return self.swish(x)
        if name == "PRELU":
            slopes = Const(self._values((1, 1, x.shape[3]), self.dtype), *self._quantization(0.1))
            return self._op(name, [x.index, slopes], x.shape)
        return self._op(name, [x.index], x.shape, schema.LeakyReluOptionsT(0.3) if name == "LEAKY_RELU" else None)

    def swish(self, x):
        unit = Image(0, (), *{"float32": (None, 0), "int8": (1 / 256, -128), "uint8": (1 / 256, 0)}[self.dtype])
        gate = self._op("LOGISTIC", [x.index], x.shape, like=unit)
        return self._op("MUL", [x.index, gate.index], x.shape, schema.MulOptionsT())

    def residual(self, x, expansion=None):
        wide = self.pointwise(x, expansion and expansion * x.shape[3])
        y = self.pointwise(self.depthwise(wide, 1, stride=(1, 1), padding=SAME), x.shape[3])
        return self._op("ADD", [x.index, y.index], x.shape, schema.AddOptionsT(self._activation()))

    def branches(self, x):
        y = self.conv(x, stride=(1, 1), padding=SAME, like=x)
        parts, shape = self.random.sample([x.index, y.index], 2), (*x.shape[:3], x.shape[3] + y.shape[3])
        return self._op("CONCATENATION", parts, shape, schema.ConcatenationOptionsT(3), like=x)

    def excite(self, x):
        mean = self._op("MEAN", [x.index, Const([1, 2])], (x.shape[0], 1, 1, x.shape[3]), schema.ReducerOptionsT(True))
        return self._op("MUL", [x.index, self.dense(mean, x.shape[3]).index], x.shape, schema.MulOptionsT())

    def _op(self, name, inputs, shape, options=None, like=None):
        scale, zero_point = (like.scale, like.zero_point) if like else self._quantization()
        index = self.graph.op(name, inputs, Output(self.dtype, scale, zero_point, shape), options)
        return Image(index, shape, scale, zero_point)

    def _window(self, x, kernel=None, stride=None, dilation=None, padding=None):
        """The kernel and the output's size as (y, x), then the options, whose pairs are (x, y)."""
        choice = self.random.choice
        kernel = kernel or choice([(3, 3), (3, 3), (5, 5), (choice((1, 2, 3, 4, 7)), choice((1, 2, 3, 5, 13)))])
        stride = stride or choice([(1, 1), (1, 1), (2, 2), (choice((1, 2, 3)), choice((1, 2, 3)))])
        dilation = dilation or choice([(1, 1), (1, 1), (1, 1), (2, 2), (choice((1, 3)), choice((1, 4)))])
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        if padding is None:
            padding = choice((SAME, VALID)) if all(np.less_equal(spans, x.shape[1:3])) else SAME
        covered = np.subtract(x.shape[1:3], np.subtract(spans, 1) * (padding == VALID))
        size = [math.ceil(n / s) for n, s in zip(covered, stride, strict=True)]
        return kernel, size, (padding, stride[::-1], dilation[::-1])

    def _parameters(self, x, shape, axis):
        channels = shape[axis]
        spread = 1.7 / math.sqrt(math.prod(shape) / channels)
        if self.dtype == "float32":
            return Const(self._values(shape, "float32", -spread, spread)), Const(self._values(channels, "float32"))
        if self.dtype == "uint8":
            weight = Const(self._values(shape, "uint8"), np.float32(spread / 127), self.random.randint(118, 138))
        else:
            scales = self._values(channels, "float32", 0.5, 1.2) * spread / 127
            weight = Const(self._values(shape, "int8", -127, 127), scales, axis=axis)
        scales = weight.scale * np.float32(x.scale)
        return weight, Const((self._values(channels, "float32") / scales).astype(np.int32), scales)

    def _values(self, shape, dtype, low=None, high=None):
        return rand(shape, dtype, low, high, self.random.random())

    def _quantization(self, factor=1):
        if self.dtype == "float32":
            return None, 0
        return factor * self.random.uniform(0.02, 0.05), self.random.randint(-40, 20) + 128 * (self.dtype == "uint8")

    def _activation(self):
        kinds = schema.ActivationFunctionType
        return self.random.choice((kinds.NONE, kinds.NONE, kinds.RELU, kinds.RELU6))


def single_layers(dtype, seed, count):
    """Layers side by side, each on an input of its own."""
    network = Network(dtype, seed)
    kinds = [network.conv, network.depthwise, network.conv, network.dense, network.pool, network.transposed]
    for number in range(count):
        draw = network.random
        shape = (draw.choice((1, 1, 2, 3)), draw.randint(1, 15), draw.randint(1, 30), draw.choice(CHANNELS))
        y = kinds[number % len(kinds)](network.input(shape))
        network.returns(network.swish(y) if number % 5 == 0 else y)
    return network


def deep(dtype, seed, depth):
    """One layer after another, on images so large that the back end runs them in step, row by row."""
    network = Network(dtype, seed)
    layers = [network.conv, network.pointwise, network.depthwise, network.pool, network.pad, network.activation]
    layers += [network.residual, network.residual, network.branches, network.excite, network.resize]
    draw = network.random
    x = network.input((1, draw.randint(60, 130), draw.randint(60, 130), draw.choice(CHANNELS[:10])))
    for _ in range(depth):
        x = draw.choice(layers)(x)
        if draw.random() < 0.2:
            network.returns(x)
    return network if x.index in network.graph.table.outputs else network.returns(x)
