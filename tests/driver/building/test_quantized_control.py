"""Loops, branches, state and token ids in integers."""

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.passes.harness import floats
from tests.passes.quantization.quantizing import decibels, has_floats
from tosakit.compiler import tosa
from tosakit.compiler.formats.conformance import check
from tosakit.compiler.lowerings.scan import scan
from tosakit.runtime.abi.signature import TensorSpec


def in_reals(module, items):
    model = tosakit.compile(module, threads=1)
    [source], [result] = model.inputs, model.outputs
    outputs = [model(source.quantize(x) if source.scale else x) for x in items]
    return [result.dequantize(y) if result.scale else y for y in outputs]


def stateful(step, shape):
    """`step(x, state)` gives the result and the next state."""
    module = tosakit.Module()
    state = module.variable("h", np.zeros(shape, np.float32))
    with module.function("main", [TensorSpec("x", (1, 8), np.float32)]) as function:
        y, following = step(function.arguments[0], state.read())
        state.write(following)
        function.returns([y])
    return module


def lstm(item, hidden, cell):
    admit, forget, candidate, emit = tosa.split(item + hidden @ (floats(8, 32) / 4), 4, -1)
    cell = tosa.sigmoid(forget + 1) * cell + tosa.sigmoid(admit) * tosa.tanh(candidate)
    return [tosa.sigmoid(emit) * tosa.tanh(cell), cell]


def test_a_loop_longer_than_what_calibration_keeps_of_it_carries_integers():
    zeros = tosa.full((1, 8), 0, np.float32)
    items = [floats(80, 1, 8, seed=seed) for seed in range(12)]
    original = build(lambda x: scan(lstm, x @ (floats(8, 32, seed=1) / 3), [zeros, zeros])[0], items[0])
    module = tosakit.quantize(original, "int8", items[:8], integer_io=True)
    assert (has_floats(module), check(module).violations) == (False, [])
    assert any(op.name == "tosa.while_loop" for op in module.walk())
    assert decibels(in_reals(module, items[8:]), in_reals(original, items[8:])) > 30


def test_a_branch_is_calibrated_only_if_the_data_takes_it():
    def body(x):
        branches = [lambda y, seed=seed: [y @ floats(8, 8, seed=seed)] for seed in (1, 2)]
        return tosa.cond_if(x[0, 0] > 0, *branches, [x])[0]

    items = [floats(4, 8, seed=seed) + np.float32(0.5) for seed in range(16)]
    for x, sign in zip(items, [2, -2] * 8, strict=True):
        x[0, 0] = sign
    original = build(body, items[0])
    both = tosakit.quantize(original, "int8", items, integer_io=True)
    with pytest.warns(UserWarning, match="no item of the calibration data reached it"):
        one = tosakit.quantize(original, "int8", items[::2])
    assert not has_floats(both)
    assert min(decibels(in_reals(module, items), in_reals(original, items)) for module in (both, one)) > 30


def test_a_delay_line_is_int8_and_is_never_converted():
    def step(x, past):
        window = tosa.concat([past, x @ floats(8, 8)], 0)
        return window.reshape(1, -1) @ floats(32, 4), window[1:]

    original, items = stateful(step, (3, 8)), [floats(1, 8, seed=seed) for seed in range(64)]
    module = tosakit.quantize(original, "int8", items[:48], integer_io=True)
    assert [initial.dtype for initial in module.variables.values()] == [np.int8]
    assert sum(op.name == "tosa.rescale" for op in module.walk()) == 2
    assert decibels(in_reals(module, items), in_reals(original, items)) > 25


@pytest.mark.parametrize("decay", [None, 0.9999])
def test_state_that_outgrows_its_calibration_stays_float(decay):
    def step(x, total):
        total = (total if decay is None else total * decay) + abs(x @ floats(8, 8))
        return total @ floats(8, 8, seed=1), total

    original, items = stateful(step, (1, 8)), [floats(1, 8, seed=seed) for seed in range(200)]
    with pytest.warns(UserWarning, match="state that keeps growing"):
        module = tosakit.quantize(original, "int8", items[:20])
    assert decibels(in_reals(module, items), in_reals(original, items)) > 25


def test_what_follows_a_counter_stays_float():
    original = tosakit.Module()
    counter = original.variable("calls", np.zeros((1, 1), np.int32))
    with original.function("main", [TensorSpec("x", (1, 8), np.float32)]) as function:
        counter.write(calls := counter.read() + 1)
        function.returns([(function.arguments[0] + tosa.cast(calls, np.float32)) @ floats(8, 8)])
    items = [floats(1, 8, seed=seed) for seed in range(100)]
    with pytest.warns(UserWarning, match="state that keeps growing"):
        module = tosakit.quantize(original, "int8", items[:10])
    assert decibels(in_reals(module, items), in_reals(original, items)) > 25


def test_token_ids_become_int32_and_rare_small_rows_keep_their_digits():
    table = floats(64, 16) * np.geomspace(1, 0.01, 64, dtype=np.float32)[:, None]
    ids = np.arange(64).reshape(2, 32)
    original = build(lambda ids: tosa.layer_norm(tosa.take(table, ids), epsilon=1e-12), ids)
    module = tosakit.quantize(original, "int8", [ids], integer_io=True)
    found = check(module)
    assert (found.profiles, found.extensions, found.violations) == (["PRO-INT"], [], [])
    assert decibels(in_reals(module, [ids]), in_reals(original, [ids])) > 35
