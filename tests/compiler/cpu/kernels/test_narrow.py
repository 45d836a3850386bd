"""Convolutions with few output channels, whose lanes run along the window."""

import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.building import build, run
from tests.compiler.cpu.kernels.test_weights import assert_close, normal
from tests.compiler.cpu.stages import plan_of
from tosakit.compiler import cpu, tosa


def random_layer(seed, lanes):
    """Its input, its function and its result, with a bias and an addend for each channel or each pixel."""
    dice = random.Random(seed)
    depth, channels = dice.choice([11, 16, 21, 33]), dice.randint(1, lanes // 2)
    kernel, stride, dilation = (dice.randint(2, 3), dice.randint(2, 5)), dice.randint(1, 2), dice.randint(1, 2)
    pad = [dice.randint(0, 2) for _ in range(4)]
    x = normal(dice.randint(1, 2), 6, dice.choice([5, 12, 23, 270]) * stride + kernel[1] - sum(pad[2:]), depth)
    weights, bias = normal(channels, *kernel, depth), normal(channels)
    padded = np.pad(x.astype(float), [(0, 0), pad[:2], pad[2:], (0, 0)])
    windows = sliding_window_view(padded, ((kernel[0] - 1) * dilation + 1, kernel[1]), (1, 2))
    y = np.einsum("nyxihw,ohwi->nyxo", windows[:, :, ::stride, :, ::dilation], weights)
    addend = normal(*dice.choice([(channels,), y.shape[2:]]), seed=seed)

    def layer(x):
        return tosa.conv2d(x, weights, bias, stride=(1, stride), dilation=(dilation, 1), pad=pad) + addend

    return x, layer, y + bias + addend


def labels_of(module, target):
    return [
        program.label.partition(" ")[0] for each in plan_of(module, target=target).phases for program in each.programs
    ]


@pytest.mark.parametrize(("lanes", "registers", "threads"), [(4, 16, 1), (8, 16, 3), (16, 32, 1)])
def test_random_layers(lanes, registers, threads, monkeypatch):
    target = replace(cpu.target_for("host"), name="other", lanes=lanes, registers=registers)
    monkeypatch.setitem(cpu.TARGETS, "other", target)
    feeds, layers, right = zip(*(random_layer(lanes * 10 + i, lanes) for i in range(7)), strict=True)
    module = build(lambda *xs: [layer(x) for layer, x in zip(layers, xs, strict=True)], *feeds)
    assert labels_of(module, "other").count("narrow") >= 5
    assert_close(run(module, *feeds, target="other", threads=threads), right)


def test_an_infinity_reaches_only_the_windows_that_hold_it():
    x, weights = np.ones((1, 1, 40, 3), np.float32), np.ones((1, 1, 7, 3), np.float32)
    x[0, 0, 20] = np.inf
    module = build(lambda x: tosa.conv2d(x, weights), x)
    assert labels_of(module, "x86-64-v3") == ["narrow"]
    np.testing.assert_array_equal(run(module, x)[0].ravel(), [21] * 14 + [np.inf] * 7 + [21] * 13)
