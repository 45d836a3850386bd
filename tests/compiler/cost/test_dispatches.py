"""Costs read from the compiled program, on both back ends."""

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.environment import DIGITS
from tosakit.analysis.dispatches import compiled_program
from tosakit.compiler import tosa
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.cost.program import DispatchRow, Step
from tosakit.compiler.cost.timeline import seconds_by_step
from tosakit.compiler.tosa import Origin

BACKENDS = ["tuned", "iree"]


def floats(*shape):
    return np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)


def layer(name, index):
    return Origin(name, "OP", index).location()


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_flop_and_weight_is_in_one_dispatch_and_traced_to_its_layer(backend):
    module = tosakit.optimize(tosakit.load(DIGITS))
    ops, dispatches = tosakit.cost(module, "layer"), tosakit.cost(module, "dispatch", backend=backend, threads=1)
    assert (dispatches.flops, dispatches.multiply_adds) == (ops.flops, ops.multiply_adds)
    assert dispatches.weight_bytes_read >= ops.weight_bytes_read
    traced = {name for row in dispatches.rows if row.flops for name in row.layers}
    assert traced == {row.layer for row in ops.rows if row.flops}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dispatch_reads_only_what_it_needs_and_keeps_fused_values_to_itself(backend):
    def model(x, indices):
        with layer("dense", 0):
            y = x @ floats(32, 48) + floats(48)
        with layer("relu", 1):
            y = tosa.clamp(y, 0, 6)
        with layer("lookup", 2):
            return [y, tosa.gather(tosa.const(floats(1, 1000, 16)), indices)]

    module = build(model, floats(8, 32), np.zeros((1, 5), np.int32))
    cost = tosakit.cost(module, "dispatch", backend=backend, threads=1)
    [dense] = [row for row in cost.rows if row.multiply_adds]
    assert (dense.layer, dense.layers) == ("dense", ("dense", "relu"))
    assert (dense.weight_bytes_read, dense.activation_bytes_read, dense.bytes_written) == (33 * 48 * 4, 1024, 1536)
    assert cost.weight_bytes_read - dense.weight_bytes_read == 5 * 16 * 4
    assert "dense +1" in str(cost)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reshape_is_free_and_a_transpose_that_is_returned_moves_its_data(backend):
    def model(x, y):
        with layer("flatten", 0):
            x = x.reshape(4, 60)
        with layer("turn", 1):
            return [tosa.exp(x), y.transpose(1, 0)]

    program = compiled_program(build(model, floats(4, 6, 10), floats(30, 20)), BuildOptions(backend=backend))
    assert [(each.layer, each.op, each.bytes_moved) for each in program.movements] == [
        ("flatten", "tosa.reshape", 0),
        ("turn", "tosa.transpose", 2400),
    ]


def test_kernels_that_share_a_dispatch_keep_their_rows():
    def model(x):
        for index in range(3):
            with layer(f"dense{index}", index):
                x = x @ floats(256, 256 + index)[:, :256]
        return x

    module = build(model, floats(128, 256))
    program = compiled_program(module, BuildOptions(threads=2))
    assert (program.kernels, program.dispatches) == (3, 1)
    traffic = [(row.layer, row.flops, row.bytes_read, row.bytes_written) for row in program.tally.rows]
    assert traffic == [(f"dense{i}", 2 * 128 * 256**2, pytest.approx(3 << 17, 0.01), 1 << 17) for i in range(3)]
    assert "these 3 run in 1" in program.tally.assumptions[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_counts_each_trip(backend):
    def model(x):
        body = lambda i, x: [i + 1, x @ floats(16, 16)]  # noqa: E731
        return tosa.while_loop(lambda i, x: i < 5, body, [tosa.const(np.zeros((), np.int32)), x])[1]

    cost = tosakit.cost(build(model, floats(4, 16)), "dispatch", passes="none", backend=backend)
    [product] = [row for row in cost.rows if row.multiply_adds]
    assert (product.multiply_adds, product.weight_bytes_read) == (5 * 4 * 256, 5 * 1024)


def test_the_copies_of_state_and_loops_have_their_sizes(corpus):
    cost = tosakit.cost(corpus / "models" / "tflm_mnist_lstm_f32.tflite", "dispatch")
    assert [row.op for row in cost.rows if not row.bytes_written] == []


def test_launches_of_one_export_are_told_apart_by_order_and_copies_share_the_gap():
    def step(name, written=0):
        return Step(DispatchRow("", name, "", 0, 0, 0, 0, written), name != "copy", False, 1, {})

    steps = [step("a"), step("copy", 100), step("copy", 300), step("a"), step("b")]
    durations, waits = {"a": [1, 4, 1, 6, 1, 5], "b": [2, 2, 2]}, {"a": [0, 8] * 3}
    assert seconds_by_step(steps, 3, durations, waits, "") == [1, 2, 6, 5, 2]


@pytest.mark.parametrize(("scheme", "is_integer"), [("int8-dynamic", True), ("int8-weights", False)])
def test_a_layer_that_rounds_its_inputs_is_held_to_the_integer_peak(scheme, is_integer):
    module = tosakit.quantize(build(lambda x: x @ (floats(64, 48) - 1.5), floats(8, 64)), scheme)
    steps = compiled_program(tosakit.optimize(module), BuildOptions(threads=1)).steps
    assert [step.is_integer for step in steps if step.row.multiply_adds] == [is_integer]
