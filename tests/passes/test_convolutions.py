"""The passes that fold something into a convolution, or take one apart."""

import itertools

import numpy as np
import pytest

from tests.passes.harness import declines, fires, floats, ints
from tosakit.passes import tosa

X, WEIGHT = floats(2, 6, 7, 3), floats(4, 3, 3, 3)
AROUND = [(0, 0), (1, 2), (2, 0), (0, 0)]
CONVOLUTIONS = {
    "conv2d": lambda x: tosa.conv2d(x, WEIGHT, floats(4), pad=1),
    "depthwise_conv2d": lambda x: tosa.depthwise_conv2d(x, floats(3, 2, 3, 2), floats(6), dilation=2),
    "transpose_conv2d": lambda x: tosa.transpose_conv2d(x, WEIGHT, floats(4), stride=2, out_pad=(0, 1, -1, 2)),
    "conv3d": lambda x: tosa.conv3d(tosa.expand_dims(x, 0), floats(4, 2, 2, 2, 3)),
}


def batch_norm(y):
    mean, scale, gamma, beta = (floats(y.shape[-1], seed=seed) for seed in (1, 2, 3, 4))
    return beta + (y - mean) * scale * gamma


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_batch_norm_folds(name):
    assert fires("fold-batch-norm", lambda x: batch_norm(CONVOLUTIONS[name](x)), X).keys() - {"reshape"} == {name}


def test_an_integer_convolution_takes_in_additions_only():
    def body(x):
        return (tosa.conv2d(x, ints(4, 1, 1, 3), input_zp=5) + ints(4, dtype=np.int32)) * ints(4, dtype=np.int32)

    assert fires("fold-batch-norm", body, ints(1, 2, 2, 3)) == {"conv2d": 1, "mul": 1}


@pytest.mark.parametrize(
    ("reason", "tail"),
    [
        ("per-channel", lambda y: y * floats(4, 1)),  # as long as the channels, but along the width
        ("per-channel", lambda y: [y * floats(4), y]),
        ("per-channel", lambda y: floats(4) - y),
        ("per-channel", lambda y: y * y),
        ("per-channel", lambda y: tosa.clamp(y, 0) * floats(4)),
        ("finite", lambda y: y * np.array([1, 2, np.inf, 4])),
    ],
)
def test_what_is_not_a_batch_norm_stays(reason, tail):
    declines("fold-batch-norm", reason, lambda x: tail(tosa.conv2d(x, WEIGHT)), floats(1, 6, 6, 3))


@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d", "conv3d"])
def test_pads_fold(name):
    padding = [(0, 0)] * 2 + AROUND[2:] if name == "conv3d" else AROUND
    assert "pad" not in fires("fold-pads", lambda x: CONVOLUTIONS[name](tosa.pad(x, padding)), X)


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_pads_fold_when_the_stride_leaves_a_remainder(stride):
    def body(x):
        return tosa.conv2d(tosa.pad(tosa.pad(x, AROUND), AROUND), WEIGHT, stride=stride)

    assert "pad" not in fires("fold-pads", body, X)


def test_a_quantized_pad_folds_only_at_the_zero_point():
    def padded_with(value):
        return lambda x: tosa.conv2d(tosa.pad(x, AROUND, value), ints(4, 3, 3, 3), input_zp=-7)

    assert fires("fold-pads", padded_with(-7), ints(1, 4, 4, 3)) == {"conv2d": 1}
    declines("fold-pads", "does not stand for zero", padded_with(0), ints(1, 4, 4, 3))


def test_a_max_pool_takes_padding_that_cannot_win():
    assert "pad" not in fires("fold-pads", lambda x: tosa.max_pool2d(tosa.pad(x, AROUND, -np.inf), 3), X)
    assert "pad" not in fires("fold-pads", lambda x: tosa.max_pool2d(tosa.pad(tosa.clamp(x, 0), AROUND), 3), X)
    declines("fold-pads", "maximum", lambda x: tosa.max_pool2d(tosa.pad(x, AROUND), 3), X)
    declines("fold-pads", "nothing but padding", lambda x: tosa.max_pool2d(tosa.pad(x, AROUND, -np.inf), 2), X)


def test_other_pads_stay():
    declines("fold-pads", "not a pad", lambda x: tosa.avg_pool2d(tosa.pad(x, AROUND), 3), X)
    declines("fold-pads", "does not stand for zero", lambda x: tosa.conv2d(tosa.pad(x, AROUND, 1), WEIGHT), X)
    declines("fold-pads", "batch", lambda x: tosa.conv2d(tosa.pad(x, [(1, 0), *AROUND[1:]]), WEIGHT), X)
    declines("fold-pads", "same value", lambda x: tosa.pad(tosa.pad(x, AROUND, 1), AROUND), X)


@pytest.mark.parametrize(
    ("kernel", "stride", "out_pad"),
    list(itertools.product([(1, 1), (3, 2), (4, 5)], [1, (2, 3), (3, 1)], [(0,) * 4, (-2, -1, -1, 0), (1, 3, 4, 0)])),
)
def test_a_transposed_convolution_decomposes(kernel, stride, out_pad):
    def body(x, quantized):
        options = {"stride": stride, "out_pad": out_pad}
        bias = ints(2, dtype=np.int32)
        return [
            tosa.transpose_conv2d(x, floats(2, *kernel, 3), floats(2), **options),
            tosa.transpose_conv2d(quantized, ints(2, *kernel, 3), bias, input_zp=9, weight_zp=-4, **options),
        ]

    ops = fires("decompose-transposed-conv", body, floats(2, 4, 3, 3), ints(1, 4, 3, 3))
    assert ops["conv2d"] >= 2 and not ops["transpose_conv2d"]  # float phases with fewer taps get their own


def test_a_transposed_convolution_with_a_wider_accumulator_stays():
    def body(x):
        conv = tosa.transpose_conv2d(x, WEIGHT).producer
        wide = tosa.rebuild(conv, conv.operands, acc_type=np.dtype(np.float32))
        conv.mlir.erase()
        return wide

    declines("decompose-transposed-conv", "accumulates", body, X.astype(np.float16))


@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d", "transpose_conv2d"])
def test_a_convolution_becomes_a_matmul(name):
    ops = fires("conv2d-to-matmul", CONVOLUTIONS[name], X)
    assert (ops[name], ops["matmul"]) == (0, 1)


def test_a_quantized_convolution_becomes_a_matmul_unless_it_is_int16():
    def quantized(x):
        return tosa.conv2d(x, ints(4, 3, 3, 3), stride=2, pad="same", input_zp=3 * (x.dtype == np.int8))

    assert fires("conv2d-to-matmul", quantized, ints(1, 5, 5, 3))["matmul"] == 1
    declines("conv2d-to-matmul", "int16", quantized, ints(1, 5, 5, 3, dtype=np.int16))


def test_conv2d_to_matmul_undoes_matmul_to_conv2d():
    ops = fires("matmul-to-conv2d,conv2d-to-matmul,fold-reshapes", lambda x: x @ floats(3, 5) + floats(5), X[0, :1])
    assert ops == {"matmul": 1, "add": 1}


def test_a_grouped_convolution_decomposes():
    def quantized(x):
        return tosa.depthwise_conv2d(x, ints(3, 3, 3, 1), stride=2, pad="same", input_zp=3, weight_zp=1)

    for body, x in ((CONVOLUTIONS["depthwise_conv2d"], X), (quantized, ints(1, 5, 5, 3))):
        assert fires("decompose-grouped-conv", body, x) == {"slice": 3, "conv2d": 3, "concat": 1}
    declines("decompose-grouped-conv{max_groups=2}", "3 groups", CONVOLUTIONS["depthwise_conv2d"], X)
