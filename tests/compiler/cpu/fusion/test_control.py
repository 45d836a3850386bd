"""Loops, conditionals and checks among our kernels, against the same in NumPy."""

import numpy as np
import pytest

import tosakit
from tests.building import build, run
from tests.compiler.cpu.stages import plan_of, stage_names
from tests.compiler.frontends.tflite.harness import assert_agree, rand
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.backend import compile_module
from tosakit.compiler.cpu.codegen.elementwise import RULES
from tosakit.compiler.cpu.fusion.statements import Label
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.executable import Executable

X, WEIGHT = rand((1, 9, 12)), rand((12, 12)) / 4
ZERO = np.zeros((1, 1), np.int32)


def recurrent(x, trips):
    """Reads an invariant, updates a state, and writes its history in place."""

    def body(i, trips, x, state, history):
        state = tosa.tanh(tosa.gather(x, i) + state @ WEIGHT)
        return [i + 1, trips, x, state, tosa.scatter(history, i, state)]

    carried = [tosa.const(ZERO), trips, x, x[:, :1], x * 2]
    return tosa.while_loop(lambda i, trips, *_: i < trips, body, carried)[3:]


def recurrent_in_numpy(x, trips):
    state, history = x[:, :1], x * 2
    for i in range(trips):
        history[:, i] = state = np.tanh(x[:, i : i + 1] + state @ WEIGHT)
    return [state, history]


def rereading(x, trips):
    """The old rows are still needed after the scatter, so it cannot work in place."""

    def body(i, trips, rows, total):
        changed = tosa.scatter(rows, i, tosa.gather(rows, i) + 1)
        return [i + 1, trips, changed, total + changed * rows]

    return tosa.while_loop(lambda i, trips, *_: i < trips, body, [tosa.const(ZERO), trips, x, x])[2:]


def rereading_in_numpy(x, trips):
    rows = total = x
    for i in range(trips):
        changed = rows + (np.arange(9) == i)[:, None]
        rows, total = changed, total + changed * rows
    return [rows, total]


def nested(x, trips):
    def outer(i, trips, y, constant):
        inner = [tosa.const(ZERO), i, y, constant]
        y = tosa.while_loop(lambda j, i, *_: j < i, lambda j, i, y, c: [j + 1, i, y * 0.5 + c, c], inner)[2]
        return [i + 1, trips, y + 1, constant]

    return [tosa.while_loop(lambda i, trips, *_: i < trips, outer, [tosa.const(ZERO), trips, x, tosa.const(X)])[2]]


def nested_in_numpy(x, trips):
    for i in range(trips):
        for _ in range(i):
            x = x * 0.5 + X
        x = x + 1
    return [x]


def swapping(x, trips):
    def body(i, trips, a, b):
        return [i + 1, trips, a + b, tosa.reverse(a, 1)]

    return tosa.while_loop(lambda i, trips, *_: i < trips, body, [tosa.const(ZERO), trips, x, x + 1])[2:]


def swapping_in_numpy(x, trips):
    a, b = x, x + 1
    for _ in range(trips):
        a, b = a + b, a[:, ::-1]
    return [a, b]


LOOPS = {
    recurrent: recurrent_in_numpy,
    rereading: rereading_in_numpy,
    nested: nested_in_numpy,
    swapping: swapping_in_numpy,
}


def test_a_trip_copies_only_what_it_cannot_update_in_place():
    [launch] = plan_of(build(recurrent, X, ZERO)).functions[0].launches
    top = next(position for position, each in enumerate(launch.program) if isinstance(each, Label))
    trip = [each for each in launch.program[top:] if each in launch.phases]
    assert [phase.outputs[0].shape for phase in trip if phase.name == "copy"] == [(1, 1), (1, 1, 12)]  # not the history


def test_a_constant_that_is_passed_to_a_loop_is_packed_as_weights():
    def body(x, trips):
        carried = [trips, x, tosa.const(WEIGHT)]
        return tosa.while_loop(lambda left, *_: left > 0, lambda left, y, w: [left - 1, y @ w, w], carried)[1:]

    module = build(body, X, ZERO)
    assert ("conv1x1",) in stage_names(module)
    y, weight = run(module, X, ZERO + 2)
    assert_agree(y, X @ WEIGHT @ WEIGHT)
    np.testing.assert_array_equal(weight, WEIGHT)


@pytest.mark.parametrize("route", ["direct", "with an op of IREE's", "iree"])
def test_a_call_fails_with_the_message_of_the_check_that_it_does_not_meet(route, monkeypatch):
    def body(x):
        return abs(checks.require(x < 9, checks.require(x > 0, x, "too low"), "too high"))

    if route != "direct":
        monkeypatch.delitem(RULES, "tosa.abs")
    executable = Executable(compile_module(build(body, ZERO), backend="iree" if route == "iree" else "tuned"))
    for number, message in ((0, "too low"), (9, "too high")):
        with pytest.raises(tosakit.Error, match=message):
            executable(ZERO + number)
        assert executable(ZERO + 5) == 5


def test_a_long_loop_goes_on_after_its_pauses():
    def body(trips):
        return tosa.while_loop(lambda left, _: left > 0, lambda left, total: [left - 1, total + 3], [trips, trips])[1]

    assert run(build(body, ZERO), ZERO + 2_000_000) == [8_000_000]


@pytest.mark.parametrize(("trips", "threads"), [(0, 1), (7, 2)])
def test_results(trips, threads):
    module = build(lambda *inputs: [y for loop in LOOPS for y in loop(*inputs)], X, ZERO)
    expected = [y for in_numpy in LOOPS.values() for y in in_numpy(X, trips)]
    for got, wanted in zip(run(module, X, ZERO + trips, threads=threads), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_a_loop_whose_results_nobody_reads():
    def body(x, trips):
        recurrent(x, trips)
        return x

    np.testing.assert_array_equal(run(build(body, X, ZERO), X, ZERO + 3)[0], X)


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_threads_and_constants_around_and_inside_control_flow(backend):
    image, weight = rand((1, 40, 40, 32)), rand((32, 3, 3, 32)) / 12

    def layer(x):
        return tosa.tanh(tosa.conv2d(x, weight, pad="same"))

    def body(x, trips):
        zeros = tosa.full(x.shape, 0, x.dtype)
        [y] = tosa.cond_if(trips > 1, lambda y, z: [layer(y) + z], lambda y, z: [z], [layer(x), zeros])
        carried = [tosa.const(ZERO), trips, layer(y), zeros]
        ends = tosa.while_loop(lambda i, n, *_: i < n, lambda i, n, y, z: [i + 1, n, layer(layer(y)) + z, y], carried)
        return [layer(ends[2]) + ends[3], zeros]

    def unrolled(x):
        y, z = layer(layer(layer(x))), 0
        for _ in range(2):
            y, z = layer(layer(y)) + z, y
        return layer(y) + z

    got, zeros = run(build(body, image, ZERO), image, ZERO + 2, threads=2, backend=backend)
    assert_agree(got, interpret(build(unrolled, image), image)[0], 1e-4)
    assert not zeros.any()
