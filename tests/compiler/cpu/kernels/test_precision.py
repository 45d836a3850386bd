"""Windows and products at the edges: long sums, NaNs and infinities, and integers that could overflow."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.building import build, run
from tests.compiler.cpu.kernels.test_weights import convolved, normal, stored
from tosakit.compiler import tosa
from tosakit.compiler.cpu.fusion.anchors import find_anchor
from tosakit.compiler.cpu.kernels import winograd
from tosakit.compiler.tosa.core.emit import emit


def test_long_sums_of_equal_terms_do_not_drift():
    length, tenth = 300_000, np.float32(0.1)
    row, rows, image = (np.full(shape, tenth) for shape in [(1, length), (7, length), (1, 600, 501, 2)])
    ones = np.ones((length, 2), np.float32)

    def model(row, rows, image, computed):
        taps = np.ones((600, 500, 2, 1), np.float32)
        sums = [row @ ones, rows @ ones, rows @ computed, tosa.depthwise_conv2d(image, taps)]
        return [*(y * (1 / length) for y in sums), tosa.avg_pool2d(image, (600, 500))]

    for y in run(build(model, row, rows, image, ones), row, rows, image, ones):
        np.testing.assert_allclose(y, tenth, rtol=2e-5)  # one running total is off by 3e-3


def test_a_nan_or_an_infinity_reaches_only_its_windows():
    x, weights, taps = normal(1, 22, 23, 16), normal(20, 3, 3, 16), normal(2, 3, 5, 16)
    x[0, 5, 6, 3], x[0, 15, 0, 1], x[0, 21, 12, 15] = np.nan, np.inf, -np.inf
    spread = np.zeros((1, 45, 71, 2))
    with np.errstate(invalid="ignore"):
        for i, j in np.ndindex(3, 5):
            spread[:, i : i + 43 : 2, j : j + 67 : 3] += np.einsum("nyxi,oi->nyxo", x, taps[:, i, j])
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        wanted = np.einsum("nyxihw,ohwi->nyxo", windows, weights), spread
    module = build(lambda x: [tosa.conv2d(x, weights, pad=1), tosa.transpose_conv2d(x, taps, stride=(2, 3))], x)
    for got, expected in zip(run(module, x), wanted, strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-4)


def test_a_local_bound_is_kept_beside_a_huge_value():
    x, weights = normal(1, 24, 24, 32), normal(32, 3, 3, 32)
    x[0, 13, 13] = 1e8
    [y] = run(build(lambda x: tosa.rebuild(tosa.conv2d(x, weights, pad=1).producer, local_bound=True), x), x)
    bound = convolved(abs(x), abs(weights).astype(float)) * 2.0**-24 * 2 * (9 * 32 + 1)
    assert (abs(y - convolved(x, weights.astype(float))) <= bound).all()


def test_max_pools_of_nans_and_infinities():
    x = np.array([np.nan, np.nan, -np.inf, -np.inf, np.nan, 1], np.float32).reshape(1, 1, 6, 1)

    def model(x):
        pool = tosa.max_pool2d(x, (1, 2), pad=(0, 0, 1, 0))
        return pool, tosa.rebuild(pool.producer, nan_mode="IGNORE")

    propagated, ignored = run(build(model, x), x)
    np.testing.assert_array_equal(propagated.ravel(), [np.nan, np.nan, np.nan, -np.inf, np.nan, np.nan])
    np.testing.assert_array_equal(ignored.ravel(), [np.nan, np.nan, -np.inf, -np.inf, -np.inf, 1])


def test_an_attribute_that_the_kernel_does_not_read_stops_it():
    def model(x):
        known = tosa.max_pool2d(x, 2)
        return known, emit("max_pool2d", [x], known.shape, known.dtype, **known.producer.attrs, ceil_mode=True)

    module = build(model, normal(1, 4, 4, 2))
    assert [bool(find_anchor(op)) for op in module.walk() if op.name == "tosa.max_pool2d"] == [True, False]


def test_integer_winograd_is_exact_on_the_worst_inputs(monkeypatch):
    sizes, emit_item = [], winograd._Winograd.emit
    monkeypatch.setattr(
        winograd._Winograd, "emit", lambda self, *args: sizes.append(self.size) or emit_item(self, *args)
    )
    random = np.random.default_rng(0)
    signs = np.array([-128, 127], np.int8)
    # The first has the largest transforms, the second the largest sums that F(4×4) takes, the third ones beyond it.
    layers = [(random.choice(signs, (21, 3, 3, 34)), random.choice(signs, (2, 13, 18, 34)))]
    layers += [(np.full((16, 3, 3, n), -128, np.int8), np.full((1, 16, 16, n), -128, np.int8)) for n in (226, 228)]
    layers += [(stored("int8", (16, 3, 3, 32))[0].values, random.choice(signs, (1, 16, 16, 32)))]
    zero_points = [(0, 0), (0, 0), (0, 0), (-77, 120)]

    def model(*xs):
        parts = zip(xs, layers, zero_points, strict=True)
        return [tosa.conv2d(x, w, pad=1, input_zp=x_zp, weight_zp=w_zp) for x, (w, _), (x_zp, w_zp) in parts]

    images = [x for _, x in layers]
    results = run(build(model, *images), *images, target="x86-64-v2")
    for got, (w, x), (x_zp, w_zp) in zip(results, layers, zero_points, strict=True):
        np.testing.assert_array_equal(got, convolved(x.astype(int) - x_zp, w.astype(int) - w_zp))
    assert sorted(sizes) == [2, 2, 4, 4]
