"""simplify, fuse-activations, fold-constants and merge-duplicates."""

import numpy as np
import pytest

from tests.building import build, run
from tests.passes.harness import declines, fires, floats, ints, ops_of, optimize
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.module import Module
from tosakit.passes import tosa

F = np.array([0.0, -0.0, 1.5, -2.5, 7, np.inf, -np.inf, np.nan], np.float32)
I32 = np.array([0, 1, -1, 300, 2**31 - 1, -(2**31)], np.int32)
I8 = np.array([0, 1, -1, 127, -128], np.int8)
B = np.array([True, False])


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda x: 1 * x * 1, F),
        (lambda x: x + -0.0 - 0.0, F),
        (lambda x: tosa.minimum(tosa.maximum(x, -np.inf), np.inf), F),
        (lambda x: tosa.negate(-x), F),
        (lambda x: tosa.identity(x), F),
        (lambda x: x[::-1][::-1], F),
        (lambda x: x.astype(np.float64).astype(np.float32), F),
        (lambda x: tosa.select(True, x, 3.0), F),
        (lambda x: tosa.intdiv((x + 0) * 1 - 0, 1), I32),
        (lambda x: ~~((x & -1 | 0) ^ 0) << 0 >> 0, I32),
        (lambda x: x.astype(np.int32).astype(np.int8), I8),
        (lambda x: tosa.cast(tosa.cast(x, np.float32), np.int8), I8),
        (lambda x: ~~(x & True | False), B),
    ],
)
def test_identities_vanish(body, x):
    assert fires("simplify", body, x, exact=True) == {}


def test_repeats_merge():
    assert fires("simplify", lambda x: abs(abs(x[1:][2:5])), F, exact=True) == {"slice": 1, "abs": 1}


@pytest.mark.parametrize(
    ("reason", "body", "x"),
    [
        ("exactly", lambda x: x + 0.0, F),
        ("exactly", lambda x: x - -0.0, F),
        ("exactly", lambda x: 0.0 - x, F),
        ("exactly", lambda x: x * 0, F),
        ("exactly", lambda x: x * np.ones((2, 8)), F),
        ("exactly", lambda x: x * np.array([1, 1, 1, 2, 1, 1, 1, 1]), F),
        ("shifts", lambda x: tosa.mul(x, 1, shift=1), I32),
        ("saturates", lambda x: tosa.negate(-x), I8),
        ("inverse", lambda x: tosa.reverse(tosa.reverse(x, 0), 1), floats(2, 2)),
        ("cannot hold", lambda x: x.astype(np.float16).astype(np.float32), F),
        ("cannot hold", lambda x: tosa.cast(tosa.cast(x, np.float32), np.int32), I32),
        ("cannot hold", lambda x: x.astype(np.int8).astype(np.int32), I32),
    ],
)
def test_inexact_identities_stay(reason, body, x):
    declines("simplify", reason, body, x)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda x: tosa.minimum(6, tosa.maximum(x, 0)), F),
        (lambda x: tosa.clamp(tosa.clamp(x, -1, 5), 0, 6), F),
        (lambda x: tosa.clamp(tosa.clamp(x, 2, 5), -3, 1), F),
        (lambda x: tosa.clamp(tosa.clamp(x, -100), None, 90), I8),
    ],
)
def test_activations_fuse(body, x):
    assert fires("fuse-activations", body, x) == {"clamp": 1}


def test_activations_that_stay():
    declines("fuse-activations", "not a clamp", lambda x: tosa.maximum(x, floats(8)), F)
    declines("fuse-activations", "not a clamp", lambda x: tosa.maximum(x, 0), I32)
    declines("fuse-activations", "alone", lambda x: [y := tosa.clamp(x, 0), tosa.clamp(y, None, 6)], F)


def unfolded(name, array, **attrs):
    """The builder itself would fold the op."""
    return create(name, [tosa.const(array)], [(array.shape, array.dtype)], **attrs).result


def test_constants_fold():
    def body(x):
        return x + tosa.exp(unfolded("transpose", floats(8, 8), perms=[1, 0])) @ unfolded("tanh", floats(8))

    assert fires("fold-constants", body, F) == {"add": 1}
    declines("fold-constants", "not a constant", lambda x: x + 1, F)
    declines("fold-constants", "far larger", lambda: tosa.const(floats(4096, 1)) + floats(4096))


def test_large_views_fold_only_when_asked():
    def body(x):
        return x @ unfolded("transpose", floats(1025, 1025), perms=[1, 0])

    assert "transpose" not in fires("fold-constants", body, floats(1, 1, 1025))
    declines("fold-constants{large_views=false}", "large", body, floats(1, 1, 1025))


def test_duplicates_merge():
    assert fires("merge-duplicates", lambda x: tosa.exp(x * 2) - tosa.exp(x * 2), F) == {"mul": 1, "exp": 1, "sub": 1}


def test_ops_that_differ_a_little_stay_apart():
    module = build(lambda x: [x * 0.0, x * -0.0, tosa.clamp(x, 0), tosa.clamp(x, 1), x - 1, 1 - x], F)
    assert optimize(module, "merge-duplicates")[1][0].hits == 0


def test_dead_code_goes():
    module = build(lambda x: [tosa.exp(x) + 1, tosa.tanh(x)][1], F)
    assert ops_of(optimize(module, "remove-dead-code")[0]) == {"tanh": 1}


def test_state_and_loops_survive_the_default_pipeline():
    module, start = Module(), ints(32, dtype=np.int32)
    state = module.variable("total", start)
    with module.function("main", []) as function:
        before = state.read() * 1
        state.write(before + start)
        carried = [tosa.const(0), state.read()]
        _, after = tosa.while_loop(lambda i, _: i < 3, lambda i, y: [i + 1, y * 1 + start], carried)
        function.returns([before, after])
    module, _ = optimize(module, "default")
    assert "mul" not in ops_of(module)
    (loop,) = (op for op in module.walk() if op.name == "tosa.while_loop")
    for block in loop.regions:
        own = {*block.arguments, *(y for op in block.ops for y in op.results)}
        assert all(x in own for op in block.ops for x in op.operands)
    np.testing.assert_array_equal(run(module), [start, 5 * start])
