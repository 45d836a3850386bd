"""Dense layers whose inputs are rounded to int8 as the model runs."""

import random

import numpy as np
import pytest

import tosakit
from tests.building import build, run
from tests.compiler.cpu.kernels.test_weights import assert_close, normal, stored
from tests.compiler.cpu.stages import plan_of, runs_here, stage_names
from tosakit.compiler import cpu, tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.patterns import compact, dynamic_range
from tosakit.runtime.abi.signature import TensorSpec

# The weights, the rows, the depth, the channels, and the inputs that share a scale.
LAYERS = [
    ("int4 blocks", 1, 96, 43, 32),
    ("int4 blocks zero", 14, 192, 19, 64),
    ("int8", 37, 64, 16, 32),
    ("int8 zero", 7, 37, 9, 37),
    ("int8 blocks", 3, 60, 5, 60),
]


def rounded(x, block):
    rows = dynamic_range.quantize_rows(x.reshape(*x.shape[:-1], -1, block), symmetric=True)
    return rows.tensor().reshape(x.shape)


def expected(x, block, real):
    blocks = x.reshape(-1, block)
    scale = np.maximum(np.abs(blocks).max(1, keepdims=True) * np.float32(1 / 127), np.float32(1e-35))
    return (np.rint(blocks * (1 / scale)) * scale.astype(float)).reshape(x.shape) @ real.T


def test_each_block_is_rounded_and_multiplied_in_one_kernel():
    weights = [stored(kind, (channels, depth)) for kind, _, depth, channels, _ in LAYERS]
    feeds = [normal(rows, depth) * np.exp(normal(depth)) for _, rows, depth, _, _ in LAYERS]
    feeds[2][5] = 0
    layers = [(block, *pair) for (*_, block), pair in zip(LAYERS, weights, strict=True)]

    def model(*xs):
        return [rounded(x, block) @ w.tensor().transpose(1, 0) for x, (block, w, _) in zip(xs, layers, strict=True)]

    module = build(model, *feeds)
    assert stage_names(module) == [("dynamic_dense",)] * len(LAYERS)
    right = [expected(x, block, real) for x, (block, _, real) in zip(feeds, layers, strict=True)]
    assert_close(run(module, *feeds, threads=2), right)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_products_do_not_saturate_and_a_nan_stays_in_its_row(bits):
    values = np.repeat(np.int8([[-(2 ** (bits - 1))], [2 ** (bits - 1) - 1]]), 128, 1)
    x = np.repeat(np.float32([[1], [-1], [1]]), 128, 1)
    x[2, 77] = np.nan
    weights = compact.Weights(values, np.ones((2, 2), np.float32) / 2, bits=bits)
    [y] = run(build(lambda x: rounded(x, 64) @ weights.tensor().transpose(1, 0), x), x)
    np.testing.assert_allclose(y, x @ values.T / 2, rtol=1e-6)


# A run of weights, and whether its sums fit 16 bits. Each is at a limit, or one past it.
RUNS = [
    ([64, 64, -64, -64, 0, 0, 0, 0, 127, 0, 0, -127, 0, 0, 0, 0], True),
    ([32, 32, -128, 127, 32, 32, 0, 0, 32, 32, 0, 0, 32, 31, 0, 0], True),
    ([65, 64, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], False),
    ([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, -65, -64], False),
    ([0, 0, -32, -32, 0, 0, -32, -32, 0, 0, -32, -32, 0, 0, -32, -32], False),
]


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3"])
def test_bounded_weights_are_summed_in_16_bits_and_no_others(target):
    if not runs_here(cpu.TARGETS[target]):
        pytest.skip("this CPU lacks it")
    matrices = [np.zeros((70, 128), np.int8) for _ in RUNS]
    for matrix, (weights, _) in zip(matrices, RUNS, strict=True):
        matrix[69, 48:] = weights * 5
    extremes = [np.where(sign * matrix[69] > 0, 127, -128) for matrix in matrices for sign in (1, -1)]
    x = np.array([*extremes, np.full(128, 127), np.full(128, -128)], np.int8)
    feeds = x, x[:1], np.ones((len(x), 1), np.float32)

    def model(many, one, scales):
        rows = [dynamic_range.Rows(each, scales[: each.shape[0]]).tensor() for each in (many, one)]
        records = [compact.Weights(matrix, np.full((70, 2), 0.5, np.float32)) for matrix in matrices]
        return [each @ record.tensor().transpose(1, 0) for record in records for each in rows]

    module = build(model, *feeds)
    labels = [program.label for phase in plan_of(module, target=target).phases for program in phase.programs]
    assert sum("pmaddubsw" in label for label in labels) == 2 * sum(fits for _, fits in RUNS)
    right = [each.astype(int) @ matrix.T / 2 for matrix in matrices for each in feeds[:2]]
    for got, wanted in zip(run(module, *feeds, target=target), right, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_the_rounding_stays_in_the_kernel_when_passes_move_its_reshape():
    (record, real), x = stored("int8", (24, 64)), normal(2, 5, 64)
    module = tosakit.optimize(
        build(lambda x: rounded((x * x).reshape(10, 64), 32) @ record.tensor().transpose(1, 0), x)
    )
    assert stage_names(module) == [("elementwise",), ("dynamic_dense",)]
    assert_close(run(module, x), [expected((x * x).reshape(10, 64), 32, real)])


def test_rows_with_zero_points_as_litert_rounds_them():
    layers = [("int4 blocks", 1, 96, 43), ("int4 blocks zero", 14, 6144, 35), ("int8 zero", 7, 700, 9)]
    weights = [stored(kind, (channels, depth)) for kind, _, depth, channels in layers]
    feeds = [normal(count, depth) + 1 for _, count, depth, _ in layers]
    feeds[0] = np.eye(1, 96, 5, np.float32)  # its zero point cancels nearly all of the sum

    def model(*xs):
        rows = [dynamic_range.quantize_rows(x).tensor() for x in xs]
        filters = weights[0][0].tensor().reshape(43, 1, 1, 96)
        first = tosa.conv2d(rows[0].reshape(1, 1, 1, 96), filters, np.ones(43, "f"))
        others = (x @ record.tensor().transpose(1, 0) for x, (record, _) in zip(rows[1:], weights[1:], strict=True))
        return [first.reshape(1, 43) - 1, *others, *rows]

    module = build(model, *feeds)
    assert stage_names(module).count(("dynamic_dense",)) == len(layers)
    results = run(module, *feeds)
    assert_close(results[:3], [x @ real.T for x, (_, real) in zip(results[3:], weights, strict=True)])


def random_layer(seed):
    """Its input, its function and its result: a convolution on a strided view, with a bias and a residual."""
    dice = random.Random(seed)
    depth = dice.choice([5, 6, 8, 24, 36, 64, 96, 160])
    block = dice.choice([size for size in (4, 12, 16, 32, depth) if depth % size == 0])
    shape, channels = (dice.randint(1, 2), dice.randint(1, 3), dice.randint(1, 13)), dice.randint(1, 70)
    record, real = stored(
        dice.choice(["int4", "int8"]) + dice.choice(["", " blocks", " blocks zero"]), (channels, depth)
    )
    bias, residual, is_doubled = normal(channels), normal(shape[2], channels), dice.random() < 0.3
    x = normal(*shape, depth + 3, seed=seed)

    def layer(x):
        rows = dynamic_range.quantize_rows(x[..., 3:].reshape(-1, block), symmetric=True)
        rows = dynamic_range.Rows(rows.values, rows.scale * 2) if is_doubled else rows
        filters = record.tensor().reshape(channels, 1, 1, depth)
        return tosa.conv2d(rows.tensor().reshape(*shape, depth), filters, bias) + residual

    return x, layer, expected(x[..., 3:], block, real) * (1 + is_doubled) + bias + residual


@pytest.mark.parametrize(("seed", "options"), [(0, {"threads": 3}), (1, {"small": True})])
def test_random_layers(seed, options):
    feeds, layers, right = zip(*(random_layer(10 * seed + i) for i in range(6)), strict=True)
    module = build(lambda *xs: [layer(x) for layer, x in zip(layers, xs, strict=True)], *feeds)
    assert stage_names(module).count(("dynamic_dense",)) == len(layers)
    assert_close(run(module, *feeds, **options), right)


def layer_of_any_rows(record):
    module, lengths = tosakit.Module(), {"x": (sizes.named("batch", 3), sizes.named("time", 100), 64)}
    with module.function("main", [TensorSpec("x", (3, 100, 64), np.dtype(np.float32))], lengths) as function:
        function.returns([rounded(function.arguments[0], 32) @ record.tensor().transpose(1, 0)])
    return module


def test_a_short_call_takes_only_its_real_rows():
    (record, real), x = stored("int8", (20, 64)), normal(3, 100, 64)
    module = layer_of_any_rows(record)
    [stage] = [stage for phase in plan_of(module).phases for stage in phase.stages if stage.name == "dynamic_dense"]
    assert len(stage.padded) == 2
    executable = tosakit.compile(module, threads=2)
    for part in (x[:1, :1], x[:2, :7], x[:, :97], x):
        assert_close([executable(part)], [expected(part, 32, real)])
