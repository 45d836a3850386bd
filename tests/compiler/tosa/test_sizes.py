"""Arithmetic on sizes, held to Python's own at every length."""

import copy
import operator
import random

import numpy as np
import pytest

import tosakit
from tosakit.compiler import tosa
from tosakit.compiler.tosa import lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec

OPERATIONS = [
    *[(each, each) for each in (operator.add, operator.sub, operator.mul)],
    (lambda a, b: a // sizes.maximum(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: a % sizes.minimum(b, -2), lambda a, b: a % min(b, -2)),
    (sizes.minimum, min),
    (sizes.is_at_most, operator.le),
]


def built(body, **bounds):
    """`body` takes a matrix with those two named axes."""
    module, shape = Module(), tuple(sizes.named(*pair) for pair in bounds.items())
    with module.function("main", [TensorSpec("x", tuple(bounds.values()), np.float32)], {"x": shape}) as function:
        function.returns(body(*function.arguments))
    module.verify()
    return module


def formulas(side, *lengths):
    chance, values = random.Random(0), [*lengths, 2, 3, -5]
    for _ in range(60):
        values.append(chance.choice(OPERATIONS)[side](chance.choice(values), chance.choice(values[:8])))
    return values


def test_random_formulas_are_computed_as_python_does():
    model = tosakit.compile(built(lambda x: [tosa.const(formulas(0, *x.shape))], h=5, w=7), threads=1)
    for shape in np.ndindex(5, 7):
        height, width = (size + 1 for size in shape)
        assert model(np.zeros((height, width), np.float32)).tolist() == formulas(1, height, width)


def test_sizes_are_equal_if_they_are_at_every_length():
    n, m = sizes.named("n", 100), sizes.named("m", 9)
    assert (n - 1) // 2 + 1 == (n + 1) // 2 != n // 2
    assert n * m * 6 // (3 * m) == n + n == copy.deepcopy(n + m) * 2 - 2 * m
    assert n // 2 + (n + 1) // 2 == n != 100
    assert (sizes.minimum(n, 100), sizes.low(n // 3), sizes.high(n * m - 1)) == (n, 0, 899)
    assert n >= 1 and not n > 100


def test_lengths_with_too_many_combinations_to_list_keep_their_algebra():
    h, w = sizes.named("h", 4000), sizes.named("w", 4000)
    assert (h + w) * 2 // (h + w) == 2
    assert (h * w - h) // h == w - 1
    assert sizes.high((h * w) // 7) == 4000 * 4000 // 7


@pytest.mark.parametrize("use", [int, float, range, np.arange, np.zeros, lambda n: n > 50, lambda n: n * 0.5])
def test_a_size_cannot_be_taken_for_one_number(use):
    with pytest.raises(tosakit.Error, match="varies with 'n'"):
        use(sizes.named("n", 100))


def test_what_the_ops_need_shows_in_the_signature():
    module = built(lambda x: [x[2].reshape(-1, 4)], h=5, w=12)
    assert [length[2:4] for length in module.signatures[0].lengths] == [(3, 1), (4, 4)]
    model = tosakit.compile(module, threads=1)
    assert model(np.ones((3, 8), np.float32)).shape == (2, 4)
    with pytest.raises(tosakit.Error, match="any 'h' from 3 to 5 and any 'w' from 4 to 12 in steps of 4"):
        model(np.ones((3, 6), np.float32))


def test_any_other_condition_is_checked_in_the_call():
    def body(x):
        count = lengths.size_from(tosa.cast(x[0, 0], np.int32), 3)
        return [x[:, 0] + x[0], tosa.arange(count)]

    model = tosakit.compile(built(body, h=5, w=4), threads=1)
    assert [y.tolist() for y in model(np.full((2, 2), 3, np.float32))] == [[6, 6], [0, 1, 2]]
    assert model(np.zeros((1, 1), np.float32))[1].shape == (0,)
    with pytest.raises(tosakit.Error, match="two axes that must agree"):
        model(np.zeros((3, 2), np.float32))
    with pytest.raises(tosakit.Error, match="outside 0 to 3"):
        model(np.full((2, 2), 4, np.float32))


def test_loops_and_conditionals_carry_tensors_that_vary():
    def body(x):
        flat = x.reshape(-1)
        _, doubled = tosa.while_loop(lambda i, _: i < x.shape[0], lambda i, y: [i + 1, y * 2], [tosa.const(0), flat])
        return tosa.cond_if(x[0, 0] > 0, lambda y: [y[::-1]], lambda y: [y - tosa.mean(y)], [doubled])

    model = tosakit.compile(built(body, h=3, w=4), threads=1)
    assert model(np.float32([[1, 2], [3, 4]])).tolist() == [16, 12, 8, 4]
    assert model(np.float32([[0, 1, 2]])).tolist() == [-2, 0, 2]
