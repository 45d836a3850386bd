"""Convolutions and pools over odd geometries give PyTorch's answer, as TOSA that divides exactly."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.building import build
from tests.passes.harness import assert_agree, floats
from tests.passes.interpreter import interpret
from tosakit.compiler import tosa
from tosakit.compiler.formats.conformance import check

SEEDS = range(40)


def channels_first(array):
    return torch.from_numpy(array).movedim(-1, 1)


def assert_same(body, x, expected):
    module = build(body, x)
    assert check(module).violations == []
    assert_agree(interpret(module, x), [expected.movedim(1, -1).numpy()])


def draw(seed):
    choose = random.Random(seed).randint
    return lambda low, high, count=2: [choose(low, high) for _ in range(count)]


@pytest.mark.parametrize("seed", SEEDS)
def test_conv2d(seed):
    pick = draw(seed)
    (groups, depth, multiplier), pad = pick(1, 3, 3), pick(0, 3, 4)
    x, bias = floats(2, *pick(7, 11), groups * depth), floats(groups * multiplier)
    weight = floats(groups * multiplier, *pick(1, 3), depth)
    options = {"stride": pick(1, 4), "dilation": pick(1, 3), "groups": groups}
    padded = functional.pad(channels_first(x), pad[2:] + pad[:2])
    expected = functional.conv2d(padded, channels_first(weight), torch.from_numpy(bias), **options)
    assert_same(lambda x: tosa.conv2d(x, weight, bias, pad=pad, **options), x, expected)


def test_conv3d_with_same_padding():
    x, weight = floats(1, 4, 5, 6, 2), floats(3, 3, 1, 3, 2)
    expected = functional.conv3d(channels_first(x), channels_first(weight), padding="same", dilation=2)
    assert_same(lambda x: tosa.conv3d(x, weight, pad="same", dilation=2), x, expected)


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_transpose_conv2d(seed):
    pick = draw(seed)
    x, weight, stride, (top, left) = floats(1, *pick(5, 6), 2), floats(3, *pick(1, 3), 2), pick(1, 3), pick(0, 2)
    expected = functional.conv_transpose2d(
        channels_first(x), channels_first(weight).transpose(0, 1), None, stride, (top, left)
    )
    assert_same(
        lambda x: tosa.transpose_conv2d(x, weight, stride=stride, out_pad=(-top, -top, -left, -left)), x, expected
    )


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_pools(seed):
    pick = draw(seed)
    x, kernel, stride, (top, left) = floats(1, *pick(5, 9), 2), pick(2, 4), pick(1, 4), pick(0, 1)
    ours, theirs = {"stride": stride, "pad": (top, top, left, left)}, (channels_first(x), kernel, stride, (top, left))
    assert_same(lambda x: tosa.max_pool2d(x, kernel, **ours), x, functional.max_pool2d(*theirs))
    assert_same(
        lambda x: tosa.avg_pool2d(x, kernel, **ours), x, functional.avg_pool2d(*theirs, count_include_pad=False)
    )


def test_a_quantized_window_that_sees_only_padding_sees_the_zero_point():
    x, weight = np.full((1, 1, 1, 1), 100, np.int8), np.ones((1, 1, 1, 1), np.int8)
    module = build(lambda x: tosa.conv2d(x, weight, [7], stride=3, pad=1, input_zp=-5), x)
    assert interpret(module, x)[0].tolist() == [[[[7]]]]
