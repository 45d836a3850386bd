"""What ONNX's node tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.onnx.harness import Graph, assert_agrees, floats, in_onnx_runtime, integers, onnx

TYPES = onnx.TensorProto


def test_unsigned_integers_keep_their_order_and_wrap():
    g, outputs = Graph(), []
    for dtype in (np.uint8, np.uint32, np.uint64):
        a, b = g.input(integers(dtype, 12)), g.input(integers(dtype, 12, low=1) >> np.arange(12, dtype=dtype) % 4 | 1)
        outputs += [g.Add(a, b), g.Mul(a, b), g.Div(a, b), g.Mod(a, b), g.Less(a, b), g.Max(a, b), g.Pad(a, [1, 0])]
        outputs += [g.Cast(a, to=TYPES.DOUBLE), g.Cast(a, to=TYPES.INT16), g.BitShift(a, dtype(3), direction="RIGHT")]
    assert_agrees(g.model(*outputs), g.arrays)


def test_windows():
    g = Graph()
    line, image = g.input(floats(2, 4, 11)), g.input(floats(1, 4, 9, 8))
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    outputs = [
        g.Conv(line, floats(6, 2, 3), floats(6), group=2, dilations=[2], pads=[3, 0]),
        g.Conv(image, floats(4, 1, 2, 3), group=4, strides=[2, 3], auto_pad="SAME_LOWER"),
        g.ConvTranspose(line, floats(4, 3, 4), floats(3), strides=[2], pads=[1, 2], output_padding=[1]),
        g.ConvTranspose(image, floats(4, 1, 3, 3), group=2, strides=[2, 2], auto_pad="SAME_UPPER"),
        g.AveragePool(image, count_include_pad=1, **window),
        g.AveragePool(image, **window),
        g.AveragePool(line, kernel_shape=[4], strides=[3], auto_pad="SAME_UPPER", count_include_pad=1),
        g.MaxPool(image, outputs=2, **window),
        g.Conv(g.Unsqueeze(line, [3]), floats(2, 4, 3, 1), pads=[2, 0, 1, 0], strides=[2, 1]),
        g.LRN(image, size=3, alpha=0.5),
    ]
    assert_agrees(g.model(*outputs), g.arrays)


def test_resizing():
    g = Graph()
    image, line, outputs = g.input(floats(1, 2, 6, 7)), g.input(floats(1, 2, 9)), []
    for mode, how in itertools.product(("nearest", "linear"), ("half_pixel", "asymmetric", "align_corners")):
        method = {"mode": mode, "coordinate_transformation_mode": how, "nearest_mode": "floor"}
        outputs += [
            g.Resize(image, None, [1.0, 1, 2, 3], **method),
            g.Resize(image, None, None, [1, 2, 11, 3], **method),
        ]
        outputs.append(g.Resize(line, None, [1.0, 1, 1.7], **method))
    assert_agrees(g.model(*outputs), g.arrays)


def test_old_opsets():
    g = Graph(opset=9)
    x = g.input(floats(2, 3, 4, 4))
    outputs = [
        g.Softmax(x),
        g.Slice(x, starts=[1], ends=[-1], axes=[2]),
        g.Clip(x, min=-0.5),
        g.Squeeze(g.Unsqueeze(x, axes=[0, 2])),
    ]
    outputs += [g.Pad(x, pads=[0, 0, 1, 2, 0, 0, 3, 0], mode="reflect"), g.Upsample(x, [1.0, 1, 2, 1.5], mode="linear")]
    assert_agrees(g.model(*outputs, g.TopK(x, k=2, outputs=2), g.Split(x, split=[1, 2], axis=1, outputs=2)), g.arrays)


def test_recurrent_layers_stop_at_each_length():
    g = Graph()
    x, lengths, start = g.input(floats(6, 3, 4)), g.input(np.int32([6, 2, 0])), g.input(floats(2, 3, 5))

    def weights(gates):
        return floats(2, gates * 5, 4), floats(2, gates * 5, 5) / 3, floats(2, gates * 10)

    both = {"direction": "bidirectional", "hidden_size": 5}
    activations = {
        "activations": ["HardSigmoid", "Softsign"] * 2,
        "activation_alpha": [0.3, 0.1],
        "activation_beta": [0.4, 0.6],
    }
    outputs = [
        g.LSTM(x, *weights(4), lengths, start, start, floats(2, 15), outputs=3, **both),
        g.LSTM(x, *weights(4), input_forget=1, clip=0.8, **both),
        g.GRU(x, *weights(3), lengths, start, outputs=2, **both),
        g.GRU(x, *weights(3), linear_before_reset=1, **activations, **both),
    ]
    assert_agrees(g.model(*outputs), g.arrays)


def test_products():
    g = Graph()
    a, b, v = g.input(floats(2, 3, 4)), g.input(floats(2, 4, 4)), g.input(floats(4))
    outputs = [g.MatMul(v, b), g.MatMul(a, v), g.MatMul(v, floats(4, 2)), g.Einsum(a, b, v, equation="bij,bjk,k->ib")]
    outputs += [g.Einsum(b, a, equation="...ii,...ji"), g.Einsum(v, a, equation="i,abc->cia")]
    assert_agrees(g.model(*outputs), g.arrays)


def test_attention_whose_nans_are_zeroed_keeps_its_kernel():
    g, scores, values = Graph(), floats(2, 3, 4), floats(2, 4, 5)
    scores[:, 1], values[1, 2, 3] = -np.inf, np.inf
    weights = g.Softmax(g.input(scores))
    model = g.model(g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), g.input(values)))
    np.testing.assert_allclose(tosakit.compile(model)(*g.arrays), in_onnx_runtime(model, g.arrays)[0], atol=1e-6)
    (product,) = (op for op in tosakit.load(model).walk() if op.name == "tosa.matmul")
    assert product.operands[0].producer.origin.op == "Softmax"


def test_float16_weights_stay_small():
    g = Graph()
    y = g.Relu(g.MatMul(g.input(floats(2, 64).astype("f2")), floats(64, 64).astype("f2")))
    assert_agrees(g.model(y), g.arrays, tolerance=2e-3)
    assert "64x64xf16" in str(tosakit.optimize(tosakit.load(g.model(y))))


def test_a_quotient_that_is_rounded_next_is_exact():
    g = Graph()
    assert_agrees(g.model(g.Floor(g.Div(g.input(np.arange(20, dtype="f4") * 41), 41.0))), g.arrays, tolerance=0)


def test_transposes_cancel_between_convolutions():
    g = Graph()
    y = g.Relu(g.BatchNormalization(g.Conv(g.input(floats(1, 3, 8, 8)), floats(4, 3, 3, 3)), *[np.ones(4, "f4")] * 4))
    y = g.Concat(g.Resize(g.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), None, [1.0, 1, 2, 2]), y, axis=1)
    y = g.Conv(g.Mul(y, g.HardSigmoid(g.GlobalAveragePool(y))), floats(2, 8, 1, 1))
    assert [op.name for op in tosakit.optimize(tosakit.load(g.model(y))).walk()].count("tosa.transpose") == 2


def test_a_bad_index_or_divisor_fails_the_call():
    g = Graph()
    rows, divisor = g.input([-3, 2]), g.input(2)
    executable = assert_agrees(g.model(g.Gather(floats(3, 2), rows), g.Div([7, -7], divisor)), g.arrays)
    with pytest.raises(tosakit.Error, match=r"Gather in layer .* outside -3 to 2"):
        executable(np.array([0, 3]), np.array(2))
    with pytest.raises(tosakit.Error, match="divided by zero"):
        executable(np.array([0, 1]), np.array(0))


def test_random_numbers_follow_their_distributions_and_repeat_after_a_reset():
    g = Graph()
    chances = g.input(np.full(20_000, 0.25, "f4"))
    outputs = [g.RandomNormalLike(chances, mean=1.0, scale=2.0), g.RandomNormalLike(chances), g.Bernoulli(chances)]
    outputs += [
        g.RandomUniform(shape=[20_000], low=2.0, high=4.0),
        g.Multinomial(np.log([[0.2, 0.8]], dtype="f4"), sample_size=5000),
    ]
    executable = tosakit.compile(g.model(*outputs))
    first, second = executable(*g.arrays), executable(*g.arrays)
    assert np.allclose([x.mean() for x in first], [1, 0, 0.25, 3, 0.8], atol=0.04)
    assert np.allclose([x.std() for x in first], [2, 1, 0.433, 0.577, 0.4], atol=0.04)
    assert np.abs(np.corrcoef([first[0], first[1], second[0], np.roll(first[0], 1)]) - np.eye(4)).max() < 0.03
    executable.reset()
    assert all(map(np.array_equal, executable(*g.arrays), first))


def test_the_generator_gives_threefrys_published_answer():
    from tosakit.compiler import tosa
    from tosakit.compiler.lowerings.random import threefry

    counter = np.uint32([0x243F6A88, 0x85A308D3])
    words = threefry((0x13198A2E, 0x03707344), *map(tosa.const, counter))
    assert [int(word.numpy().view(np.uint32)) for word in words] == [0xC4923A9C, 0x483DF7A0]
