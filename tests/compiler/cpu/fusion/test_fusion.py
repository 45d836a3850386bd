"""Which ops share a dispatch, and that sharing one never changes a result."""

import numpy as np
import pytest

from tests.building import build, run
from tests.compiler.cpu.graphs import RandomGraph
from tests.compiler.cpu.stages import stage_names
from tests.compiler.frontends.tflite.harness import assert_agree, rand
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.backend import compile_module
from tosakit.compiler.tosa.ops import extensions

X = rand((2, 37, 50))


def softmax(x):
    powers = tosa.exp(x - tosa.reduce_max(x, 2, keepdims=True))
    return powers * tosa.reciprocal(tosa.reduce_sum(powers, 2, keepdims=True))


def layer_norm(x):
    centred = x - tosa.reduce_sum(x, 2, keepdims=True) * 0.02
    variance = tosa.reduce_sum(centred * centred, 2, keepdims=True) * 0.02
    return centred * tosa.rsqrt(variance + 1e-5) * rand(50) + rand(50, seed=1)


def dense_with_gelu(x):
    y = tosa.matmul(x.reshape(1, 74, 50), rand((1, 50, 21)) / 8) + rand(21)
    return y * 0.5 * (tosa.tanh((y + y * y * y * 0.044715) * 0.7978846) + 1)


def scores(x):
    return tosa.matmul(x, x.transpose(0, 2, 1)) * 0.125


FUSED = {softmax: "rowwise", layer_norm: "rowwise", dense_with_gelu: "conv1x1", scores: "matmul"}


@pytest.mark.parametrize("body", FUSED, ids=lambda body: body.__name__)
def test_is_one_kernel(body):
    assert stage_names(build(body, X)) == [(FUSED[body],)]


def test_the_fused_kernels_keep_the_numbers():
    module = build(lambda x: [body(x) for body in FUSED], X)
    for got, expected in zip(run(module, X), interpret(module, X), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_random_graphs(dtype, batch):
    graphs = [RandomGraph(dtype, seed, steps=14 if seed % 13 else 40) for seed in range(13 * batch, 13 * batch + 13)]
    inputs = [x for graph in graphs for x in graph.inputs]
    module = build(lambda *xs: [y for i, graph in enumerate(graphs) for y in graph(*xs[3 * i : 3 * i + 3])], *inputs)
    for got, expected in zip(run(module, *inputs, threads=1 + batch % 2), interpret(module, *inputs), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_layers_with_the_same_weights_store_them_once():
    weight = rand((300, 1, 1, 300))

    def body(x):
        for _ in range(10):
            x = tosa.tanh(tosa.conv2d(x, weight))
        return x

    assert len(compile_module(build(body, rand((1, 1, 1, 300))))) < 1.2 * weight.nbytes


@pytest.mark.parametrize("words", [1000, 1013])
def test_an_embedding_reads_the_packed_weights_that_it_is_tied_to(words):
    table, tokens = rand((words, 101)), np.array([0, 23, 24, 500, words - 9, words - 1], np.int32)
    module = build(lambda at: tosa.take(tosa.const(table), at, 0) @ table.T, tokens)
    assert len(compile_module(module)) < 1.2 * table.nbytes
    assert_agree(run(module, tokens)[0], table[tokens] @ table.T)


def test_a_product_of_two_int8_inputs_is_exact_at_any_depth():
    left, right = rand((2, 5, 700), "int8", 120, 127), rand((2, 700, 11), "int8", -128, -120)
    module = build(lambda a, b: tosa.matmul(a, b, a_zp=-128, b_zp=127), left, right)
    assert ("matmul",) in stage_names(module)
    assert_agree(run(module, left, right)[0], (left.astype(np.int32) + 128) @ (right.astype(np.int32) - 127))


def test_conv3d_runs_on_the_kernels_of_conv2d():
    def body(x, quantized):
        window = {"pad": (2, 1, 0, 1, 1, 1), "stride": (3, 1, 2), "dilation": (2, 1, 1)}
        return [
            tosa.conv3d(x, rand((7, 3, 2, 3, 5)), rand(7), **window),
            tosa.conv3d(quantized, rand((7, 3, 2, 3, 5), "int8"), rand(7, "int32"), input_zp=-9, **window),
        ]

    inputs = [rand((2, 8, 6, 9, 5), dtype) for dtype in ("float32", "int8")]
    module = build(body, *inputs)
    assert stage_names(module).count(("conv2x3",)) == 2
    for got, expected in zip(run(module, *inputs), interpret(module, *inputs), strict=True):
        assert_agree(got, expected)


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_scatter_reduce_combines_in_order_and_drops_what_is_out_of_range(backend):
    values, updates, rows = rand((5, 11)), rand((7, 11), seed=1), np.int32([4, -1, 0, 4, 5, 4, 2])
    ufuncs = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "replace": lambda _, new: new}
    module = build(lambda *xs: [extensions.scatter_reduce(*xs, name) for name in ufuncs], values, rows, updates)
    assert stage_names(module).count(("scatter_reduce",)) == len(ufuncs)
    for got, combine in zip(run(module, values, rows, updates, backend=backend), ufuncs.values(), strict=True):
        expected = values.copy()
        for row, update in zip(rows, updates, strict=True):
            if 0 <= row < 5:
                expected[row] = combine(expected[row], update)
        np.testing.assert_array_equal(got, expected)


def test_gather_and_scatter_stay_inside_their_table():
    table, positions = rand((1, 5, 3)), np.array([[-(1 << 31), -1, 2, 5, (1 << 31) - 1]], np.int32)
    module = build(lambda x, at: [tosa.gather(x, at), tosa.scatter(x, at, -x)], table, positions)
    rows, written = run(module, table, positions)
    np.testing.assert_array_equal(written, table[:, [1, 1, 2, 3, 4]] * np.array([-1, 1, -1, 1, -1])[:, None])
    np.testing.assert_array_equal(rows, table[:, [0, 0, 2, 4, 4]])
