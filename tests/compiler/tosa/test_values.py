"""Each of the builder's functions gives NumPy's answer, both compiled by IREE and folded at compile time."""

import math

import numpy as np
import pytest

from tests.building import build, run
from tests.passes.harness import assert_agree, floats, ints
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.evaluate import EVALUATORS

F, ROW, COLUMN = floats(2, 3, 4), floats(4), floats(3, 1)
POSITIVE = abs(F) + 0.1
I8, I16, I32, J32 = ints(3, 4), ints(3, 4, dtype=np.int16, limit=32767), ints(3, 4, dtype=np.int32), ints(4, dtype="i4")
BITS, P, Q = np.int32([0, 1, 5, 31]), F > 0, ROW > 0
TIES = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.7, 300, -300])
ROWS = np.int32([[2, 0], [-5, 9]])
ERF = np.vectorize(math.erf, otypes=[np.float32])


def same(formula, *inputs):
    """A formula that reads the same on tensors and on arrays."""
    return formula, formula, *inputs


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def scattered(values, rows, updates):
    values = values.copy()
    values[[[0], [1]], rows.clip(0, 2)] = updates
    return values


CASES = {
    "arithmetic": same(lambda x, row, column: (x + row) * column - 2 / (abs(-x) + 1), F, ROW, COLUMN),
    "an array on the left": same(lambda x: ROW - (COLUMN.T @ x) * 2, F),
    "int8 wraps": same(lambda x: (x + x) * x - 100, I8),
    "powers of negative numbers": same(lambda x: x**3 + x**-2 + 2**x, F),
    "a variable exponent": same(lambda x, n: x**n, ROW, np.float32([2, 3, -1, 0])),
    "powers of zero": same(lambda x, n: x**n, np.zeros(2, np.float32), np.float32([0, 2])),
    "comparisons": same(lambda x, row: ((x > row) & (x <= 1)) | (~(x >= 0) ^ (x < -1)), F, ROW),
    "bits": same(lambda a, b, n: ((a & b) | (~a ^ b)) + (a << n) + (a >> n), I32, J32, BITS),
    "indexing": same(lambda x: x[-1, None, ::2, ::-3], F),
    "an ellipsis": same(lambda x: x[..., 1:3], F),
    "views": same(lambda x: x.transpose(2, 0, 1).reshape(-1, 3), F),
    "astype truncates": same(lambda x: x.astype(np.int32), TIES),
    "batched matmul": same(lambda a, b: a @ b, floats(2, 1, 3, 4), floats(3, 4, 2)),
    "a dot product": same(lambda a: a @ a, ROW),
    **{name: (getattr(tosa, name), getattr(np, name), F) for name in ("ceil", "cos", "exp", "floor", "sin", "tanh")},
    **{name: (getattr(tosa, name), getattr(np, name), POSITIVE) for name in ("log", "sqrt")},
    "erf": (tosa.erf, ERF, F),
    "rsqrt": (tosa.rsqrt, lambda x: x**-0.5, POSITIVE),
    "sigmoid": (tosa.sigmoid, lambda x: 1 / (1 + np.exp(-x)), F),
    "identity": (tosa.identity, np.copy, P),
    "maximum": (tosa.maximum, np.maximum, I8, I8[0]),
    "minimum": (tosa.minimum, np.minimum, F, ROW),
    "equal": (tosa.equal, np.equal, P, Q),
    "intdiv truncates": (tosa.intdiv, lambda a, b: np.int32(np.trunc(a / b)), I32, np.int32([3, -7, 1, 50])),
    "clz": (tosa.clz, lambda _: np.int32([32, 31, 29, 0]), np.int32([0, 1, 5, -1])),
    "logical shift": (tosa.logical_right_shift, lambda a, n: np.int32(np.uint32(a) >> np.uint32(n)), I32, BITS),
    "rounding shift": (lambda x: tosa.arithmetic_right_shift(x, 2, round=True), lambda x: (x + 2) >> 2, I32),
    "mul with a shift": (lambda x: tosa.mul(x, 1 << 29, shift=31), lambda x: (x + 2) >> 2, I32),
    "negate saturates": (lambda x: tosa.negate(x, input_zp=9), lambda x: np.int8((9 - np.int32(x)).clip(max=127)), I8),
    "select": (tosa.select, np.where, Q, F, COLUMN),
    "clamp": (lambda x: tosa.clamp(x, -0.5, 1), lambda x: x.clip(-0.5, 1), F),
    "clamp int32": (lambda x: tosa.clamp(x, high=7), lambda x: x.clip(max=7), I32),
    "cast rounds and saturates": (lambda x: tosa.cast(x, np.int8), lambda x: np.int8(x.round().clip(-128, 127)), TIES),
    "cast through bool": (lambda x: tosa.cast(tosa.cast(x, bool), np.float32), lambda x: np.float32(x != 0), TIES // 2),
    "table": (lambda x: tosa.table(x, np.arange(127, -129, -1)), np.invert, I8),
    "interpolated table": (lambda x: tosa.table(x, np.arange(-256, 257) * 64), lambda x: np.int32(x) * 64, I16),
    "rescale": (
        lambda x: tosa.rescale(x, 1 << 30, [29, 30, 31, 32], np.int8, input_zp=3, output_zp=-5),
        lambda x: np.int8((np.floor((x - 3.0) * [2, 1, 0.5, 0.25] + 0.5) - 5).clip(-128, 127)),
        I8,
    ),
    "quantized matmul": (lambda a: tosa.matmul(a, I8.T, a_zp=-3), lambda a: (np.int32(a) + 3) @ I8.T, I8),
    "concat": (lambda x: tosa.concat([x, F[:, :1]], -2), lambda x: np.concatenate([x, F[:, :1]], -2), F),
    "a long concat": (lambda x: tosa.concat([x] * 70, 0), lambda x: np.tile(x, 70), ROW),
    "stack": (lambda x: tosa.stack(tosa.split(x, 2, 2), 1), lambda x: np.stack(np.split(x, 2, 2), 1), F),
    "pad": (
        lambda x: tosa.pad(x, [(1, -1), (-2, 3)], 7),
        lambda x: np.pad(x[:-1, 2:], [(1, 0), (0, 3)], constant_values=7),
        I8,
    ),
    "broadcast_to": (lambda x: tosa.broadcast_to(x, (2, 3, 4)), lambda x: np.broadcast_to(x, (2, 3, 4)), COLUMN),
    "move_axis": (lambda x: tosa.move_axis(x, 0, -1), lambda x: np.moveaxis(x, 0, -1), F),
    "take": (lambda x, rows: tosa.take(x, rows, 1), lambda x, rows: x.take(rows, 1, mode="clip"), P, ROWS),
    "scatter": (tosa.scatter, scattered, F, ROWS, floats(2, 2, 4)),
    **{
        name: (lambda x, name=name: getattr(tosa, name)(x, (0, -1)), lambda x, f=function: f(x, (0, -1)), x)
        for name, function, x in [
            ("reduce_all", np.all, F > -1.5),
            ("reduce_any", np.any, F > 1.2),
            ("reduce_max", np.max, F),
            ("reduce_min", np.min, F),
            ("reduce_product", np.prod, F),
            ("reduce_sum", np.sum, F),
            ("mean", np.mean, F),
        ]
    },
    "argmax takes the first": (lambda x: tosa.argmax(x, 1), lambda x: np.int32(x.argmax(1)), np.sign(F)),
    "softmax": (tosa.softmax, softmax, F),
    "log_softmax": (tosa.log_softmax, lambda x: np.log(softmax(x)), F),
    "gelu": (tosa.gelu, lambda x: x / 2 * (1 + ERF(x / 2**0.5)), F),
    "layer_norm": (
        lambda x: tosa.layer_norm(x, -1, ROW, 1.0),
        lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * ROW + 1,
        F,
    ),
}
INPUTS = [x for _, _, *inputs in CASES.values() for x in inputs]


@pytest.fixture(scope="module")
def module():
    def body(*tensors):
        remaining = iter(tensors)
        return [ours(*(next(remaining) for _ in inputs)) for ours, _, *inputs in CASES.values()]

    return build(body, *INPUTS)


@pytest.fixture(scope="module")
def results(module):
    return dict(
        zip(CASES, zip(run(module, *INPUTS, backend="iree"), interpret(module, *INPUTS), strict=True), strict=True)
    )


@pytest.mark.parametrize("name", CASES)
def test_compiled_interpreted_and_folded(results, name):
    ours, numpy, *inputs = CASES[name]
    folded = ours(*map(tosa.const, inputs)).numpy()
    assert_agree([*results[name], folded], [np.asarray(numpy(*inputs))] * 3)


def test_every_op_that_can_be_folded_has_a_case(module):
    assert EVALUATORS.keys() - {op.name.removeprefix("tosa.") for op in module.walk()} == set()


def test_loops_and_conditionals():
    def collatz(n):
        def step(n, steps):
            return [*tosa.cond_if(tosa.equal(n & 1, 0), lambda n: [n >> 1], lambda n: [3 * n + 1], [n]), steps + 1]

        return tosa.while_loop(lambda n, _: n > 1, step, [n, tosa.const(0)])[1]

    assert run(build(collatz, np.int32(27)), np.array(27, np.int32)) == [111]
