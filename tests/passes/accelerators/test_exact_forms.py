"""The legalizing passes that keep every bit."""

import numpy as np
import pytest

import tosakit
from tests.building import build, run
from tests.passes.harness import declines, fires, ints, ops_of
from tests.passes.interpreter import interpret
from tosakit.compiler.formats import conformance
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.passes import tosa
from tosakit.runtime.abi.signature import TensorSpec

EVERY_INT8 = np.arange(-128, 128, dtype=np.int8)
EVERY_INT16 = np.arange(-(1 << 15), 1 << 15, dtype=np.int16)
EDGES = np.int32([-(2**31), 1 - 2**31, -70000, -6, -5, -1, 0, 1, 4, 5, 6, 70000, 2**31 - 2, 2**31 - 1])


def wide(x):
    return tosa.cast(x, np.int32)


def test_the_unsigned_flip_is_a_rescale_on_either_side():
    assert fires("xor-to-rescale", lambda x: tosa.clamp(x ^ -128, -9, 99) ^ -128, EVERY_INT8)["rescale"] == 2
    declines("xor-to-rescale", "top bit", lambda x: x ^ 64, EVERY_INT8)


@pytest.mark.parametrize("bits", [1, 5, 31])
def test_a_mask_is_shifts(bits):
    assert "bitwise_and" not in fires("bitwise-to-arithmetic", lambda x: x & (1 << bits) - 1, EDGES)
    declines("bitwise-to-arithmetic", "low bits", lambda x: x & 6, EDGES)


@pytest.mark.parametrize("test", [tosa.greater, tosa.greater_equal, tosa.equal])
def test_a_select_is_arithmetic_that_never_overflows(test):
    def body(x, y, small):
        a, b = wide(small), wide(small[::-1])
        return [tosa.select(test(*sides), x, y) for sides in ((x, 5), (-5, x), (a, b))]

    small = np.int8([-128, 3, 7, 127, 0, 5, 9, 9, 4, 0, -128, 8, 2, 127])
    assert "select" not in fires("select-to-arithmetic", body, EDGES, EDGES[::-1] // 3, small)
    declines("select-to-arithmetic", "overflow", lambda x, y: tosa.select(test(x, y), x, y), EDGES, EDGES)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
@pytest.mark.parametrize("count", [7, 256])
def test_a_short_gather_is_tables(dtype, count):
    entries = ints(count, dtype=dtype, limit=np.iinfo(dtype).max)
    entries[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert "gather" not in fires("gather-to-tables", lambda x: tosa.take(entries, wide(x) * 3), EVERY_INT8)
    declines("gather-to-tables", "257 entries", lambda x: tosa.take(np.zeros(257, dtype), x), EVERY_INT8)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("axes", [(1, 2), (3,), (1,), (0, 1, 2, 3)])
def test_a_sum_is_a_convolution(dtype, axes):
    def mean(x):
        return tosa.rescale(tosa.reduce_sum(wide(x), axes, keepdims=len(axes) == 4) - 77, 1 << 30, 34, dtype)

    left = fires("sum-to-conv2d", mean, ints(2, 5, 3, 4, dtype=dtype, limit=np.iinfo(dtype).max))
    assert left.keys() <= {"conv2d", "depthwise_conv2d", "rescale", "reshape"}


def test_a_sum_over_axes_far_apart_stays():
    module = tosakit.optimize(build(lambda x: tosa.reduce_sum(wide(x), (0, 2)), ints(2, 3, 4)), "sum-to-conv2d")
    assert ops_of(module)["reduce_sum"] == 2


def test_an_average_pool_rounds_as_the_kernels_do():
    def body(x):
        return [
            tosa.avg_pool2d(x, k, stride=2, input_zp=zp, output_zp=zp) for k, zp in ((2, 0), (3, -128), ((5, 2), 7))
        ]

    x = ints(1, 13, 12, 32)
    before = build(body, x)
    after = tosakit.optimize(before, "avg-pool-to-conv2d")
    assert "avg_pool2d" not in ops_of(after)
    np.testing.assert_equal(run(after, x), run(before, x))
    declines("avg-pool-to-conv2d", "padding", lambda x: tosa.avg_pool2d(x, 3, pad="same"), x)


@pytest.mark.parametrize("seed", range(12))
def test_kernels_are_split_and_columns_packed(seed):
    random = np.random.default_rng(seed)
    kernel, stride = random.integers(4, 8, 2), (int(random.integers(1, 3)), int(random.choice([2, 3, 4])))
    options = {"stride": stride, "pad": random.integers(0, 4, 4).tolist(), "input_zp": -7, "weight_zp": 3}
    depthwise, bias = seed % 2, ints(4, dtype=np.int32)
    weight = ints(*kernel, 1, 4) if depthwise else ints(4, *kernel, 3)
    convolve, x = tosa.depthwise_conv2d if depthwise else tosa.conv2d, ints(2, 15, 24, 1 if depthwise else 3)

    left = fires("split-kernels", lambda x: convolve(x, weight, bias, dilation=1 + seed % 3 // 2, **options), x)
    assert left["add"] + 1 == np.prod(-(-kernel // 3))
    options["pad"] = "same"
    assert fires("pack-columns", lambda x: convolve(x, weight, bias, **options), x)["reshape"] == 1


def test_a_kernel_as_wide_as_its_input_is_packed_whole():
    assert fires("pack-columns", lambda x: tosa.conv2d(x, ints(5, 2, 9, 1)), ints(1, 6, 9, 1))["reshape"] == 1
    declines("pack-columns", "few channels", lambda x: tosa.conv2d(x, ints(5, 2, 2, 8), stride=2), ints(1, 6, 8, 8))


def saturated(x, dtype):
    return tosa.cast(tosa.clamp(x, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: saturated((wide(x) - 3) * (wide(y) - -128) + 9, np.int8),
        lambda x, y: saturated(((wide(x) << 9) + wide(y) + 4) >> 3, np.int16),
        lambda x, y: saturated(tosa.arithmetic_right_shift(wide(x) * wide(y), 5, round=True), np.int8),
        lambda x, y: saturated(tosa.rescale(wide(x) - wide(y), 2**30 + 12345, 33, np.int32) + 100, np.int8),
    ],
)
def test_casts_and_bounds_become_rescales(body):
    left = fires("plain-rescales", body, EVERY_INT8[:, None], EVERY_INT8[None])
    assert not left.keys() & {"cast", "maximum", "minimum", "logical_left_shift"}


def test_what_wraps_or_is_too_large_is_no_rescale():
    declines("plain-rescales", "known to fit", lambda x: tosa.cast(x, np.int8), EDGES)
    declines("plain-rescales", "larger than a rescale allows", lambda x: saturated(x, np.int8), EDGES)


@pytest.mark.parametrize("seed", range(10))
def test_values_stay_in_their_range(seed):
    random, ranges = np.random.default_rng(seed), []
    steps = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: a * b,
        lambda a, b: tosa.mul(a, b, shift=7),
        lambda a, b: a << 11,
        lambda a, b: tosa.arithmetic_right_shift(a, 3, round=True),
        lambda a, b: tosa.minimum(a, b),
        lambda a, b: wide(tosa.cast(a, np.int8)),
    ]

    def body(x, y):
        made = [wide(x) + wide(y) * 0, wide(y) + wide(x) * 0]
        for _ in range(12):
            made.append(steps[random.integers(len(steps))](*(made[i] for i in random.integers(len(made), size=2))))
        ranges.extend(map(value_range, made))
        return made

    inputs = EVERY_INT8[:, None], EVERY_INT8[None]
    for values, (least, most) in zip(interpret(build(body, *inputs), *inputs), ranges, strict=True):
        assert least <= values.min() <= values.max() <= most
    assert ranges[0] == (-128, 127)


def running_sums(x, limit):
    def step(time, items, history, total):
        total = total + tosa.gather(items, time)
        return [time + 1, items, tosa.scatter(history, time, total), total]

    carried = [tosa.const([[0]]), x, tosa.full(x.shape, -1, np.int32), tosa.full((1, 1, 3), 0, np.int32)]
    return tosa.while_loop(lambda time, items, *_: time < limit(items), step, carried)[2]


def test_a_counted_loop_becomes_slices_and_one_concat():
    x = ints(1, 6, 3, dtype=np.int32)
    module = tosakit.optimize(build(lambda x: running_sums(x, lambda _: 5), x), "unroll-loops,static-indexing")
    assert ops_of(module) == {"slice": 5, "add": 5, "concat": 1}
    np.testing.assert_array_equal(interpret(module, x)[0], np.where(np.arange(6)[:, None] < 5, x.cumsum(1), -1))
    declines("unroll-loops", "depends on the data", lambda x: running_sums(x, lambda items: items[0, 0, 0]), x)
    declines("unroll-loops{max_ops=9}", "more than 9", lambda x: running_sums(x, lambda _: 5), x)


def test_int16_state_and_concats_conform_and_keep_every_value():
    module = tosakit.Module()
    state = module.variable("delay", EVERY_INT16[::-1].copy())
    with module.function("main", [TensorSpec("x", EVERY_INT16.shape, np.int16)]) as function:
        before = state.read()
        state.write(function.arguments[0])
        function.returns([tosa.concat([before, function.arguments[0]], 0)])
    legal = tosakit.optimize(module, "split-int16-state,widen-int16-concat")
    assert conformance.check(module).violations and not conformance.check(legal).violations
    assert [initial.dtype for initial in legal.variables.values()] == [np.int8] * 2
    delayed = tosakit.compile(legal)
    np.testing.assert_array_equal(delayed(EVERY_INT16), np.append(EVERY_INT16[::-1], EVERY_INT16))
    np.testing.assert_array_equal(delayed(EVERY_INT16 // 3), np.append(EVERY_INT16, EVERY_INT16 // 3))
