"""Compact weights stay small through the builder, the passes and files, and mean what NumPy says."""

import numpy as np
import pytest

import tosakit
from tests.building import build, run
from tests.passes.harness import floats, ints
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.tosa.patterns import compact, dynamic_range

SHAPE = (96, 128)
FORMS = {
    "int8 per tensor": compact.Weights(ints(*SHAPE), floats(1, 1), ints(1, 1)),
    "int8 per channel": compact.Weights(ints(*SHAPE), floats(96, 1)),
    "int4 per channel": compact.Weights(ints(*SHAPE, limit=7), floats(96, 1), bits=4),
    "int4 in blocks": compact.Weights(ints(*SHAPE, limit=7), floats(96, 4, dtype=np.float16), bits=4),
    "int4 with zero points": compact.Weights(ints(*SHAPE, limit=7), floats(96, 2), ints(96, 2, limit=7), bits=4),
    "float16": compact.Weights(floats(*SHAPE, dtype=np.float16), bits=16),
}


def real(weights):
    def spread(part, default):
        return default if part is None else np.kron(part, np.ones(np.floor_divide(weights.shape, part.shape), "f4"))

    return (weights.values.astype(np.float32) - spread(weights.zero_point, 0)) * spread(weights.scale, 1)


def stored_bytes(module):
    return sum(op.result.size * op.result.dtype.itemsize for op in module.walk() if op.name == "tosa.const")


@pytest.mark.parametrize("form", FORMS)
def test_weights_stay_compact_through_passes_and_files(form, tmp_path):
    weights, x = FORMS[form], floats(3, 128)
    module = tosakit.optimize(build(lambda x: x @ weights.tensor().transpose(1, 0) + floats(96), x), "default")
    module.save(tmp_path / "m.mlirbc")
    module = tosakit.load(tmp_path / "m.mlirbc")
    assert stored_bytes(module) < weights.values.size * weights.bits / 8 + 1500
    (product,) = (op for op in module.walk() if op.name in ("tosa.matmul", "tosa.conv2d"))
    found = compact.match(product.operands[1])
    assert (found.bits, np.prod(found.block)) == (weights.bits, np.prod(weights.block))
    np.testing.assert_allclose(interpret(module, x)[0], x @ real(weights).T + floats(96), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_every_form_compiles(backend):
    x = floats(3, 128)
    module = build(lambda x: [x @ weights.tensor().transpose(1, 0) for weights in FORMS.values()], x)
    for got, weights in zip(run(module, x, backend=backend), FORMS.values(), strict=True):
        np.testing.assert_allclose(got, x @ real(weights).T, rtol=1e-4, atol=1e-3)


def test_a_hand_written_cast_and_scale_stays_int8():
    values, scale = ints(*SHAPE), floats(128)
    module = build(lambda x: x @ (scale * tosa.cast(tosa.const(values), np.float32)), floats(1, 96))
    module = tosakit.optimize(module, "default")
    assert stored_bytes(module) < values.size + 1500
    (product,) = (op for op in module.walk() if op.name in ("tosa.matmul", "tosa.conv2d"))
    assert compact.match(product.operands[1]).scale.size == 128


@pytest.mark.parametrize("form", FORMS)
def test_cost_counts_the_bytes_that_are_stored(form):
    weights = FORMS[form]
    cost = tosakit.cost(build(lambda x: x @ weights.tensor().transpose(1, 0), floats(1, 128)))
    parts = (part.nbytes for part in (weights.scale, weights.zero_point) if part is not None and part.size > 1)
    assert cost.parameter_bytes == weights.values.size * weights.bits // 8 + sum(parts)
    assert (cost.flops, cost.peak_activation_bytes) == (2 * 96 * 128, 4 * (128 + 96))


def test_biases_still_fold():
    assert tosa.cast(tosa.const(floats(1000, dtype=np.float16)), np.float32).constant is not None


@pytest.mark.parametrize("seed", range(12))
def test_scales_follow_any_views(seed):
    random = np.random.default_rng(seed)
    weights = list(FORMS.values())[seed % 5]
    expected = real(weights)

    def body(x):
        nonlocal expected
        y = weights.tensor()
        for _ in range(5):
            shape = []
            for _ in range(random.integers(3)):
                left = y.size // int(np.prod(shape))
                shape.append(random.choice([n for n in range(1, left + 1) if left % n == 0]))
            perms = random.permutation(len(shape) + 1)
            y, expected = (z.reshape(*shape, -1).transpose(perms) for z in (y, expected))
            first = random.integers(y.shape[0] // 2 + 1) * random.integers(2)
            y, expected = y[first:], expected[first:]
            np.testing.assert_array_equal(compact.match(y).expanded(), expected)
        return x

    build(body, floats(1))


def test_an_odd_count_of_int4():
    weights = compact.Weights(ints(9, 15, limit=7), floats(9, 1), bits=4)
    module = build(lambda x: x * weights.tensor(), floats(9, 15))
    np.testing.assert_array_equal(interpret(module, np.ones((9, 15), np.float32))[0], real(weights))


def rounded(rows, symmetric):
    low, high = np.minimum(rows.min(1, keepdims=True), 0), np.maximum(rows.max(1, keepdims=True), 0)
    scale = np.maximum(np.maximum(-low, high) / 127 if symmetric else (high - low) / 255, 1e-30)
    zero = 0 if symmetric else np.rint(-128 - low / scale)
    return (np.clip(np.rint(rows / scale) + zero, -128, 127) - zero) * scale


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("form", ["int8 per channel", "int4 per channel", "int4 in blocks"])
def test_dynamic_range_dense(form, symmetric):
    weights, x = FORMS[form], floats(3, 128) * np.float32([[1], [0], [50]])
    module = build(lambda x: dynamic_range.matmul(x, weights.transpose((1, 0)), symmetric=symmetric), x)
    np.testing.assert_allclose(interpret(module, x)[0], rounded(x, symmetric) @ real(weights).T, rtol=1e-4, atol=1e-2)
    (product,) = (op for op in module.walk() if op.name == "tosa.matmul")
    assert product.operands[0].dtype == np.int8 or dynamic_range.match(product.operands[0]).values.dtype == np.int8


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "scales"),
    [("conv2d", (6, 3, 3, 4), (6, 1, 1, 1)), ("depthwise_conv2d", (3, 3, 4, 2), (1, 1, 4, 2))],
)
def test_dynamic_range_convolutions_pad_with_real_zeros(name, shape, scales, symmetric):
    weights, x = compact.Weights(ints(*shape), floats(*scales)), floats(2, 6, 7, 4) + 1
    window = {"stride": 2, "pad": "same"}
    module = build(lambda x: getattr(dynamic_range, name)(x, weights, symmetric=symmetric, **window), x)
    plain = build(lambda x: getattr(tosa, name)(x, real(weights), **window), x)
    (expected,) = interpret(plain, rounded(x.reshape(2, -1), symmetric).reshape(x.shape).astype(np.float32))
    np.testing.assert_allclose(interpret(module, x)[0], expected, rtol=1e-4, atol=1e-2)
