"""Weights are stored once and as compact as the model has them, and the kernels read them so."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.building import build, run
from tests.compiler.cpu.stages import plan_of
from tosakit.compiler import cpu, tosa
from tosakit.compiler.backend import compile_module
from tosakit.compiler.tosa.patterns import compact, dynamic_range

CODE_BYTES = 100_000


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def stored(kind, shape):
    """Weights whose first axis is the channel and whose last has the blocks, and the numbers that they stand for."""
    random = np.random.default_rng(shape)
    if kind == "float16":
        values = normal(*shape).astype(np.float16)
        return compact.Weights(values, bits=16), values.astype(float)
    bits = 4 if "int4" in kind else 8
    values = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, np.int8)
    block = next(size for size in (32, 12, shape[-1]) if shape[-1] % size == 0) if "blocks" in kind else shape[-1]
    grid = (shape[0], *[1] * (len(shape) - 2), shape[-1] // block)
    scale = random.uniform(0.01, 0.03, grid).astype(np.float16 if bits == 4 else np.float32)
    zero_point = random.integers(-3, 4, grid, np.int8) if "zero" in kind else np.zeros(grid, np.int8)
    real = (values.astype(float) - zero_point.repeat(block, -1)) * scale.repeat(block, -1)
    return compact.Weights(values, scale, zero_point, bits), real


def convolved(x, ohwi, pad=1):
    padded = np.pad(x.astype(ohwi.dtype), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    return np.einsum("nyxihw,ohwi->nyxo", sliding_window_view(padded, ohwi.shape[1:3], (1, 2)), ohwi, optimize=True)


def assert_close(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("kind", ["float16", "int8", "int4 blocks", "int4 blocks zero"])
def test_layers_on_compact_weights(kind):
    dense = [(1, 96, 43), (3, 60, 17), (9, 37, 21), (13, 3072, 35)]
    weights = [stored(kind, (channels, depth)) for _, depth, channels in dense]
    narrow, wide, depthwise = (stored(kind, shape) for shape in [(10, 3, 3, 3), (20, 3, 3, 24), (24, 3, 3, 1)])
    table, rows = stored(kind, (50, 60)), np.array([[49, 0, 7]], np.int32)
    inputs = [normal(count, depth) for count, depth, _ in dense]
    small, image = normal(1, 6, 7, 3), normal(1, 14, 15, 24)

    def model(positions, small, image, *xs):
        return [
            tosa.take(table[0].tensor(), positions, 0),
            tosa.conv2d(small, narrow[0].tensor(), pad=1),
            tosa.conv2d(image, wide[0].tensor(), pad=1),
            tosa.conv2d(image, depthwise[0].tensor(), pad=1, groups=24),
            *(x @ record.tensor().transpose(1, 0) for x, (record, _) in zip(xs, weights, strict=True)),
        ]

    expected = [table[1][rows], convolved(small, narrow[1]), convolved(image, wide[1])]
    expected += [convolved(image, depthwise[1] * np.eye(24)[:, None, None])]
    expected += [x @ real.T for x, (_, real) in zip(inputs, weights, strict=True)]
    feeds = rows, small, image, *inputs
    assert_close(run(build(model, *feeds), *feeds), expected)


def as_bfloat16(x):
    return (x.view(np.int32) & ~0xFFFF).view(np.float32)


def as_float16(x):
    return x.astype(np.float16).astype(np.float32)


def but_for_the_last(x):
    x = as_bfloat16(x)
    x.flat[-1] = 1 + 2**-20
    return x


def beyond_float16(x):
    x = as_float16(x)
    x.flat[-1] = 2**-20 + 2**-30  # its digits would fit, at a larger size
    return x


@pytest.mark.parametrize(
    ("rounded", "bytes_each"), [(as_bfloat16, 2), (as_float16, 2), (but_for_the_last, 4), (beyond_float16, 4)]
)
def test_large_float32_weights_are_stored_in_16_bits_if_nothing_is_lost(rounded, bytes_each):
    tied, table, window = (rounded(normal(*shape)) for shape in [(1001, 200), (700, 203), (130, 3, 3, 128)])
    ids, few, many, image = np.array([[699, 0, 1000]], np.int32), normal(2, 200), normal(13, 200), normal(1, 9, 9, 128)

    def model(ids, few, many, image):
        rows = [tosa.take(tosa.const(x), tosa.minimum(ids, len(x) - 1), 0) for x in (tied, table)]
        return [*rows, few @ tied.T, many @ tied.T, tosa.conv2d(image, window, pad=1)]

    feeds = ids, few, many, image
    module = build(model, *feeds)
    results = run(module, *feeds)
    np.testing.assert_array_equal(results[0], tied[ids])
    np.testing.assert_array_equal(results[1], table[np.minimum(ids, 699)])
    assert_close(results[2:], [few @ tied.T.astype(float), many @ tied.T.astype(float), convolved(image, window)])
    stored_bytes = cpu.LoweredModule(plan_of(module, target="x86-64-v3")).weights.size
    assert 1 <= stored_bytes / (bytes_each * (tied.size + table.size + window.size)) < 1.1


@pytest.mark.parametrize("kind", ["int8", "int4 blocks"])
def test_compact_weights_take_any_input_that_float_ones_take(kind):
    record, real = stored(kind, (21, 256))
    feeds = [normal(rows, 256) * np.float32(size) for rows, size in [(1, 1e30), (3, 1e36), (2, 1e-30)]]
    module = build(lambda *xs: [x @ record.tensor().transpose(1, 0) for x in xs], *feeds)
    assert_close(run(module, *feeds), [x @ real.T for x in feeds])


def test_integer_layers_on_int4_weights():
    random = np.random.default_rng(0)
    shapes = [(11, 3, 3, 3), (19, 3, 3, 32), (9, 1, 1, 45)]
    weights = [random.integers(-8, 8, shape, np.int8) for shape in shapes]
    sizes = [(1, 5, 6, 3), (1, 12, 13, 32), (1, 1, 2, 45)]
    images = [random.integers(-128, 128, size, np.int8) for size in sizes]

    def model(*xs):
        records = [compact.Weights(values, bits=4) for values in weights]
        return [tosa.conv2d(x, w.integers(), pad=w.shape[1] // 2) for x, w in zip(xs, records, strict=True)]

    for got, x, values in zip(run(build(model, *images), *images), images, weights, strict=True):
        np.testing.assert_array_equal(got, convolved(x, values.astype(int), values.shape[1] // 2))


def test_weights_of_seven_bits_take_a_faster_product_that_never_saturates():
    random = np.random.default_rng(0)
    image = random.integers(-128, 128, (1, 3, 7, 22), np.int8)
    image[0, 0] = 127
    weights = [random.integers(-64, 65, (19, 1, 1, 22), np.int8) for _ in range(2)]
    weights[0][:2], weights[1][0] = np.int8([64, -64]).reshape(2, 1, 1, 1), 65
    module = build(lambda x: [tosa.conv2d(x, each) for each in weights], image)
    assert {stage.dot.name for phase in plan_of(module).phases for stage in phase.stages} == {"pmaddubsw", "pmaddwd"}
    np.testing.assert_array_equal(run(module, image), [convolved(image, each.astype(int), 0) for each in weights])


@pytest.mark.parametrize(("kind", "bits"), [("float32", 32), ("int8", 8), ("int4 blocks", 4.5)])
def test_a_weight_is_stored_once_for_all_row_counts_and_its_embedding(kind, bits):
    record, real = stored(kind, (1024, 1024))
    feeds = [np.array([[3, 1023, 500]], np.int32), *(normal(count, 1024) for count in (1, 3, 16, 100))]

    def model(positions, *xs):
        def weight():
            return tosa.const(real.astype(np.float32)) if kind == "float32" else record.tensor()

        return [tosa.take(weight(), positions, 0), *(x @ weight().transpose(1, 0) for x in xs)]

    module = build(model, *feeds)
    assert len(compile_module(module)) < real.size * bits / 8 + CODE_BYTES
    assert_close(run(module, *feeds), [real[feeds[0]], *(x @ real.T for x in feeds[1:])])


@pytest.mark.parametrize(("kind", "bits"), [("int8", 8), ("int4", 4), ("int4 blocks zero", 4.75)])
def test_an_embedding_shares_the_weights_of_a_dynamic_range_layer(kind, bits):
    record, real = stored(kind, (1001, 512))
    feeds = np.array([[3, 1000, 500]], np.int32), normal(2, 512)
    module = build(
        lambda at, x: [tosa.take(record.tensor(), at, 0), dynamic_range.matmul(x, record.transpose((1, 0)))], *feeds
    )
    assert len(compile_module(module)) < real.size * bits / 8 + CODE_BYTES
    assert_close(run(module, *feeds)[:1], [real[feeds[0]]])


def test_what_is_derived_for_speed_is_not_stored():
    floats, integers = normal(128, 3, 3, 128), stored("int8", (256, 3, 3, 128))[0].values
    feeds = normal(1, 28, 28, 128), np.zeros((1, 28, 28, 128), np.int8)
    module = build(lambda x, y: [tosa.conv2d(x, floats, pad=1), tosa.conv2d(y, integers, pad=1)], *feeds)
    assert len(compile_module(module)) < floats.nbytes + integers.nbytes + CODE_BYTES


def test_a_table_that_climbs_in_small_steps_is_stored_as_those():
    positions = np.arange(1 << 16, dtype=np.int32)
    smooth = (np.tanh((positions - 40_000) / 3000) * 4000).astype(np.int16) * 8
    steep = np.where(positions < 500, smooth + 200, smooth)
    assert len(compile_module(build(lambda at: tosa.take(tosa.const(smooth), at, 0), positions))) < smooth.nbytes / 2
    tables = smooth, smooth + 1, steep
    module = build(lambda at: [tosa.take(tosa.const(table), at, 0) for table in tables], positions)
    np.testing.assert_array_equal(run(module, positions), tables)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_tile_takes_strips_that_lie_apart_where_the_weights_exceed_the_cache(threads, monkeypatch):
    monkeypatch.setitem(cpu.TARGETS, "other", replace(cpu.target_for("host"), name="other", last_cache_bytes=0))
    (blocks, real), (plain, _), bias = stored("int4 blocks", (555, 96)), stored("int8", (555, 96)), normal(555)
    x = np.random.default_rng(0).integers(-126, 127, (2, 96)).astype(np.float32)
    x[:, 0] = 127  # so that rounding changes nothing

    def model(x, integers):
        sums = tosa.conv2d(integers, plain.values.reshape(555, 1, 1, 96))
        return [
            x @ tosa.const(real.T, np.float32) + bias,
            tosa.tanh((x[:1] @ blocks.tensor().transpose(1, 0) + bias) / 512),
            dynamic_range.matmul(x, blocks.transpose((1, 0)), symmetric=True) + bias,
            tosa.tanh(tosa.cast(sums, np.float32) / 65536).reshape(2, 555),
        ]

    feeds, y = (x, x.astype(np.int8).reshape(1, 1, 2, 96)), x @ real.T + bias
    results = run(build(model, *feeds), *feeds, target="other", threads=threads)
    assert_close(results, [y, np.tanh(y[:1] / 512), y, np.tanh(x @ plain.values.T / 65536)])
