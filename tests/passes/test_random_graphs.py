"""Any order of the built-in passes keeps the numbers of any graph, and the origin of every op."""

import random

import numpy as np
import pytest

from tests.building import build, run
from tests.passes.harness import assert_agree, floats, ints
from tests.passes.interpreter import interpret
from tosakit import optimize
from tosakit.passes import tosa
from tosakit.passes.engine.catalog import BUILT_IN, Catalog

PASSES = sorted(name for name, entry in Catalog().entries().items() if entry.source == BUILT_IN)
NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


class RandomGraph:
    """Grows a graph of float32 or int8 tensors, by steps that resemble what the passes look for."""

    STEPS = (
        "activation arithmetic arithmetic concat convolution convolution dense join join "
        "pad pool reduce reshape reshape slice transpose transpose unit_axis"
    )

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.quantized = seed % 3 == 0
        self.input = self.constant([self.random.choice([1, 2, 3, 4, 4]) for _ in range(4)])

    def __call__(self, x):
        self.tensors = [x]
        for index in range(self.random.randint(6, 16)):
            step = self.random.choice(self.STEPS.split())
            x = self.tensors[-1] if self.random.random() < 0.8 else self.random.choice(self.tensors)
            with tosa.Origin(f"layer{index}", step, index).location():
                y = getattr(self, step)(x)
            if y.size <= 2000 and 1 <= y.rank <= 5 and y.constant is None:
                self.tensors.append(y)
        return [self.tensors[-1], self.random.choice(self.tensors)]

    def constant(self, shape, dtype=np.int8):
        seed = self.random.randrange(1000)
        return ints(*shape, dtype=dtype, seed=seed) if self.quantized else floats(*shape, seed=seed)

    def zero_points(self, *names):
        return {name: self.random.choice([0, -5]) for name in names} if self.quantized else {}

    def finish(self, y):
        """What follows a sum: a bias, then a batch norm or a rescale."""
        channels = y.shape[-1]
        y = y + self.constant([channels], np.int32) if self.random.random() < 0.6 else y
        if self.quantized:
            multipliers = [self.random.randrange(1 << 30, 1 << 31) for _ in range(self.random.choice([1, channels]))]
            return tosa.rescale(y, multipliers, 38, np.int8, output_zp=-5)
        return y * (self.constant([channels]) / 3) if self.random.random() < 0.6 else tosa.tanh(y)

    def windowed(self, x, window):
        if x.rank != 4:
            return x
        if self.random.random() < 0.3:
            x = tosa.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)], -5 * self.quantized)
        return window(x.transpose(NHWC)).transpose(NCHW) if self.random.random() < 0.6 else window(x)

    def convolution(self, x):
        def window(x):
            kernel, depth = [self.random.randint(1, 3) for _ in range(2)], x.shape[3]
            options = self.zero_points("input_zp", "weight_zp") | {"stride": self.random.choice([1, 1, 2])}
            match self.random.randrange(4):
                case 0:
                    y = tosa.depthwise_conv2d(x, self.constant([*kernel, depth, 1]), pad="same", **options)
                case 1:
                    y = tosa.transpose_conv2d(x, self.constant([2, *kernel, depth]), **options)
                case _:
                    y = tosa.conv2d(x, self.constant([depth, *kernel, depth]), pad="same", **options)
            return self.finish(y)

        return self.windowed(x, window)

    def pool(self, x):
        pool = tosa.max_pool2d if self.quantized or self.random.random() < 0.6 else tosa.avg_pool2d
        return self.windowed(x, lambda x: pool(x, 3, pad="same"))

    def dense(self, x):
        batch = x.shape[:-2] if self.random.random() < 0.2 else ()
        weight = self.constant([*batch, x.shape[-1], self.random.choice([1, 4, x.shape[-1]])])
        return self.finish(tosa.matmul(x, weight, **self.zero_points("a_zp", "b_zp")))

    def activation(self, x):
        low = self.random.choice([-5, -1, 0])
        other = (lambda x: tosa.table(x, ints(256))) if self.quantized else tosa.sigmoid
        choices = [lambda x: tosa.clamp(x, low, low + 60), lambda x: tosa.maximum(x, low), tosa.negate, abs, other]
        return self.random.choice(choices)(self.random.choice(choices)(x))

    def arithmetic(self, x):
        operand = self.constant([self.random.choice([1, size]) for size in x.shape])
        operation = self.random.choice([tosa.add, tosa.sub, tosa.mul, tosa.minimum])
        return operation(*self.random.sample([x, self.random.choice([operand, operand, 0, 1])], 2))

    def join(self, x):
        fitting = [y for y in self.tensors if y.rank == x.rank and all(map(lambda a, b: a in (1, b), y.shape, x.shape))]
        return self.random.choice([tosa.add, tosa.sub, tosa.maximum])(x, self.random.choice(fitting))

    def concat(self, x):
        return tosa.concat([x, self.join(x)], self.random.randrange(x.rank))

    def pad(self, x):
        amounts = [(self.random.choice([0, 0, 1]), self.random.choice([0, 0, 2])) for _ in x.shape]
        return tosa.pad(x, amounts, self.random.choice([0, -5]))

    def slice(self, x):
        return x[*(slice(self.random.randrange(size), None, self.random.choice([1, 1, -1])) for size in x.shape)]

    def reduce(self, x):
        reduction = self.random.choice([tosa.reduce_max, tosa.reduce_sum])
        return reduction(x, self.random.randrange(x.rank), keepdims=self.random.random() < 0.8)

    def transpose(self, x):
        return x.transpose(self.random.sample(range(x.rank), x.rank))

    def unit_axis(self, x):
        return tosa.expand_dims(x, self.random.randint(0, x.rank))

    def reshape(self, x):
        if self.random.random() < 0.5:
            return x.reshape(self.random.choice([y.shape for y in self.tensors if y.size == x.size]))
        axis = self.random.randrange(x.rank)
        return x.reshape(self.random.choice([(*x.shape[:axis], -1), (-1, *x.shape[axis:]), x.shape[::-1]]))


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (50, 100, 150))])
def test_random_orders_keep_the_numbers_and_the_origins(first):
    for seed in range(first, first + 50):
        graph = RandomGraph(seed)
        module = build(graph, graph.input)
        expected = interpret(module, graph.input)
        for passes in ("default", graph.random.choices(PASSES, k=8)):
            result = optimize(module, passes)
            assert_agree(interpret(result, graph.input), expected, f"seed {seed}, {passes}")
            assert all(op.origin.layer for op in result.walk() if op.results), (seed, passes)


@pytest.mark.parametrize("passes", ["default", PASSES], ids=["default", "all"])
def test_the_results_compile_to_the_same_numbers(passes):
    graphs = [RandomGraph(seed) for seed in range(1000, 1006)]
    inputs = [graph.input for graph in graphs]
    module = build(lambda *xs: [graph(x)[0] for graph, x in zip(graphs, xs, strict=True)], *inputs)
    assert_agree(run(optimize(module, passes), *inputs), interpret(module, *inputs))
