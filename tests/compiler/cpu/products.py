"""Compact weights, integer Winograd and attention in one small module, with NumPy's results."""

import numpy as np

from tests.building import build, run
from tests.compiler.cpu.kernels import test_attention as attention
from tests.compiler.cpu.kernels import test_dynamic as dynamic
from tests.compiler.cpu.kernels.test_weights import assert_close, convolved, normal, stored
from tosakit.compiler import tosa
from tosakit.compiler.tosa.patterns import dynamic_range


class Products:
    """It stands in for a `Network`."""

    def __init__(self):
        self.blocks, self.halves = stored("int4 blocks", (21, 64)), stored("float16", (5, 3, 3, 3))
        self.bytes = stored("int8", (37, 64))
        self.nibbles, self.taps = stored("int4", (18, 3, 3, 32))[0], stored("int8", (3, 3, 3, 1))
        random = np.random.default_rng(0)
        integers = random.integers(-127, 128, (1, 12, 12, 32), np.int8)
        whole_rows = random.integers(-126, 127, (6, 64)).astype(np.float32)
        whole_rows[:, 0] = 127  # so that rounding changes nothing
        *matrices, _ = attention.case(1, 35, 35, 6, 35)
        self.feeds = [normal(2, 64), whole_rows, normal(1, 4, 5, 3), integers, *matrices]
        self.visible = np.tri(35, dtype=bool)

    def module(self):
        def model(few, rounded, image, integers, *matrices):
            dense = self.blocks[0].transpose((1, 0))
            return [
                few @ dense.tensor(),
                dynamic_range.matmul(rounded, dense, symmetric=True),
                dynamic.rounded(rounded, 64) @ self.bytes[0].tensor().transpose(1, 0),
                tosa.conv2d(image, self.halves[0].tensor(), pad=1),
                tosa.conv2d(image, self.taps[0].tensor(), pad=1, groups=3),
                tosa.conv2d(integers, self.nibbles.integers(), pad=1),
                attention.attend("select", *matrices, tosa.const(self.visible)),
            ]

        return build(model, *self.feeds)

    def run(self, **options):
        return run(self.module(), *self.feeds, **options)

    def check(self, outputs):
        few, rounded, image, integers, *matrices = self.feeds
        filters = self.halves[1], self.taps[1] * np.eye(3)[:, None, None]
        expected = [*(x @ self.blocks[1].T for x in (few, rounded)), rounded @ self.bytes[1].T]
        expected += [convolved(image, each) for each in filters]
        expected += [convolved(integers, self.nibbles.values.astype(int)), attention.expected(*matrices, self.visible)]
        assert_close(outputs, expected)
