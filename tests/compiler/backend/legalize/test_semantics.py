"""Corners of TOSA that a back end could get wrong in silence, on both back ends."""

import numpy as np
import pytest

from tests.building import build, run
from tests.compiler.cpu.stages import stage_names
from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.emit import create, emit
from tosakit.compiler.tosa.core.evaluate import EVALUATORS
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UnsupportedError

on_both = pytest.mark.parametrize("backend", ["tuned", pytest.param("iree", marks=pytest.mark.slow)])


def computed(backend, body, *arrays, **options):
    module = build(body, *arrays)
    assert stage_names(module)  # which fails if an op is left to IREE
    return run(module, *arrays, backend=backend, **options)


@on_both
def test_long_sums_do_not_drift(backend):
    """Equal terms are the worst case: one running total is off by 1e-3 here."""
    x = np.full((1, 509, 601, 2), 0.9, np.float32)
    sums = [
        lambda x: tosa.mean(x),
        lambda x: tosa.mean(x.reshape(-1)),
        lambda x: tosa.mean(x.reshape(-1, 2), 0),
        lambda x: tosa.avg_pool2d(x, x.shape[1:3]),
        lambda x: tosa.avg_pool2d(x, (400, 500), stride=(109, 101)),
        lambda x: tosa.cast(tosa.mean(tosa.cast(x, np.float16)), np.float32) * (0.9 / float(np.float16(0.9))),
        lambda x: (x.reshape(1, -1) @ x.reshape(-1, 1)) / (0.9 * x.size),
    ]
    errors = [np.abs(y / np.float32(0.9) - 1).max() for y in computed(backend, lambda x: [f(x) for f in sums], x)]
    np.testing.assert_array_less(errors, [1e-6] * 4 + [1e-5, 1e-6, 3e-5] if backend == "tuned" else 3e-5)


def test_a_folded_sum_does_not_drift():
    assert tosa.reduce_sum(tosa.const(np.ones((5000, 2), np.float16)), 0).numpy().tolist() == [5000, 5000]


@on_both
def test_float16_formulas_work_in_float32(backend):
    x = np.random.default_rng(0).uniform(-300, 300, (3, 70_000)).astype(np.float16)
    flat, normal = computed(backend, lambda x: [tosa.softmax(x * 0.001), tosa.layer_norm(x)], x)
    wide, exponentials = x.astype(float), np.exp((x * np.float16(0.001)).astype(float))
    np.testing.assert_allclose(flat, exponentials / exponentials.sum(1, keepdims=True), atol=6e-8)
    np.testing.assert_allclose(normal, (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize("target", ["host", "x86-64-v2"] if host.architecture() == "x86_64" else ["host"])
def test_every_float16_converts_both_ways(target):
    """Also each float32 that is at, or next to, the middle between two float16."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        middles = np.append((halves[:-1].astype(np.float32) + halves[1:]) / 2, np.float32([65520, 1e30, 1e-30]))
        singles = np.concatenate([middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)])
        wide, narrow = run(
            build(lambda a, b: [a.astype("f4"), b.astype("f2")], halves, singles), halves, singles, target=target
        )
        for got, expected in ((wide, halves.astype(np.float32)), (narrow, singles.astype(np.float16))):
            np.testing.assert_array_equal(got, expected)
            np.testing.assert_array_equal(np.signbit(got), np.signbit(expected))


@on_both
def test_a_pool_of_infinities_and_nans(backend):
    x = np.float32([-np.inf, -np.inf, np.nan, np.nan, 1]).reshape(1, 1, 5, 1)

    def body(x):
        pool = tosa.max_pool2d(x, (1, 2), pad=(0, 0, 1, 0))
        return [pool, tosa.rebuild(pool.producer, nan_mode="IGNORE")]

    spreading, ignoring = computed(backend, body, x)
    np.testing.assert_array_equal(spreading.ravel(), [-np.inf, -np.inf, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(ignoring.ravel(), [-np.inf, -np.inf, -np.inf, np.nan, 1])


@on_both
def test_int48_keeps_its_sign_at_inputs_and_outputs(backend):
    x, bias = np.int16([-32768, -1, 32767]).reshape(1, 1, 3, 1), np.array([-(1 << 40)]).view(tosa.INT48)

    def body(x, bias):
        return [tosa.conv2d(x, np.full((1, 1, 1, 1), 100, np.int8), bias, weight_zp=-45), bias]

    y, same = computed(backend, body, x, bias)
    assert y.ravel().tolist() == [145 * n - (1 << 40) for n in x.ravel().tolist()]
    assert same.tolist() == bias.tolist()


def test_a_deep_int16_product_needs_more_than_32_bits_for_each_byte():
    x, weights = np.full((1, 1, 1, 40_001), 255, np.int16), np.full((1, 1, 1, 40_001), 127, np.int8)
    products = computed("tuned", lambda x: [tosa.conv2d(x, weights, [7], weight_zp=-128), x @ np.full(x.size, 255)], x)
    assert [y.item() for y in products] == [255 * 255 * x.size + 7, 255 * 255 * x.size]


@on_both
def test_parameters_that_are_given_at_run_time(backend):
    x, zero_point = np.uint8([100, 128, 200, 255]), np.uint8([130])

    def body(x, zp):
        rescale = tosa.rescale(x, 1 << 30, 30, np.int8, input_unsigned=True).producer
        row, column = x.reshape(1, 1, 4), x.reshape(1, 4, 1)
        return [
            tosa.rebuild(rescale, [*rescale.operands[:3], zp, [0]]),
            emit("matmul", [row, column, zp, zp], (1, 1, 1), np.dtype(np.int32)),
            tosa.depthwise_conv2d(
                x.reshape(1, 1, 4, 1), np.full((1, 1, 1, 1), 3, np.int8), pad=(0, 0, 1, 0), input_zp=5
            ),
        ]

    rescaled, product, padded = computed(backend, body, x.view(np.int8), zero_point.view(np.int8))
    signed = x.view(np.int8).astype(int)
    assert rescaled.tolist() == [-30, -2, 70, 125]
    assert product.item() == ((signed + 126) ** 2).sum()
    assert padded.ravel().tolist() == [0, *(3 * (signed - 5))]


def test_fourier_transforms_and_float64_layers():
    random = np.random.default_rng(0)
    x, image, weights = random.random((2, 4, 8), np.float32), random.random((1, 4, 4, 3)), random.random((4, 3, 5))

    def body(x, image, weights):
        inverse = create("fft2d", [x, x * x], [(x.shape, x.dtype)] * 2, inverse=True)
        real = create("rfft2d", [x], [((2, 4, 5), x.dtype)] * 2)
        doubles = [
            image @ weights,
            tosa.max_pool2d(image, 2, stride=2),
        ]
        return [*inverse.results, *real.results, *doubles]

    a, b, c, d, product, largest = computed("tuned", body, x, image, weights)
    np.testing.assert_allclose(a + 1j * b, np.fft.ifft2(x + 1j * x * x, norm="forward"), atol=1e-5)
    np.testing.assert_allclose(c + 1j * d, np.fft.rfft2(x), atol=1e-5)
    windows = image.reshape(1, 2, 2, 2, 2, 3)
    np.testing.assert_allclose(product, image @ weights, rtol=1e-14)
    np.testing.assert_array_equal(largest, windows.max((2, 4)))


def test_a_window_over_a_constant_image():
    image, x = np.arange(128, dtype=np.float16).reshape(1, 8, 8, 2), np.ones((), np.float16)
    (y,) = computed("tuned", lambda x: tosa.max_pool2d(tosa.const(image), 2, stride=2) * x, x)
    np.testing.assert_array_equal(y, image[:, 1::2, 1::2])


def test_a_quotient_by_a_huge_or_tiny_constant():
    x = np.float32([3e38, 1e-37])
    np.testing.assert_allclose(run(build(lambda x: x / np.float32([2e38, 1e-39]), x), x)[0], [1.5, 100], rtol=1e-5)


def test_an_attribute_that_nobody_reads_stops_a_fold_and_a_kernel():
    x = np.ones(3, np.float32)
    with pytest.raises(UnsupportedError, match=r"tosa\.add with the attribute saturate"):
        EVALUATORS["add"](x, x, saturate=True)
    with pytest.raises(UnsupportedError, match=r"tosa\.add with the attribute saturate"):
        run(build(lambda x: create("add", [x, x], [(x.shape, x.dtype)], saturate=True).result, x), x)
