"""Each op that TOSA 1.0 changed, in its older forms, against NumPy. All of them are compiled as one module."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tosakit
from tests.building import run

rng = np.random.default_rng(0)
F = rng.normal(size=(1, 4, 5, 2)).astype(np.float32)
Q = rng.integers(-128, 128, (1, 4, 5, 2), np.int8)
M = rng.integers(-128, 128, (2, 3), np.int8)
N = rng.integers(-1000, 1000, (2, 3), np.int32)
U = np.uint8([0, 127, 128, 255])
INPUTS = {"f": F, "q": Q, "m": M, "n": N, "u": U}
CONSTANTS = {
    "ohwi": rng.integers(-9, 9, (3, 2, 2, 2), np.int8),
    "hwcm": rng.integers(-9, 9, (2, 2, 2, 1), np.int8),
    "oi": rng.integers(-9, 9, (3, 3), np.int8),
    "b": rng.integers(-9, 9, (1, 3, 2), np.int8),
    "a": rng.integers(-9, 9, (1, 2, 3), np.int8),
    "bias": np.int32([5, -6, 7]),
    "onebias": np.int32([4]),
    "perms": np.int32([1, 0]),
    "padding": np.int64([[1, 0], [0, 2]]),
    "nine": np.int8(9),
    "row": np.float32([1, 2]),
    "taps": np.ones((1, 2, 2, 2), np.float32),
    "zero": np.float32([0]),
}
C = {name: value.astype(np.int32) for name, value in CONSTANTS.items()}
WIDE = Q.astype(np.int32)


def windows(x, step=1):
    return sliding_window_view(x, (2, 2), (1, 2))[:, ::step, ::step]


def window(pad="0, 0, 0, 0", stride="1, 1"):
    return f"pad = array<i64: {pad}>, stride = array<i64: {stride}>"


DILATION, KERNEL = "dilation = array<i64: 1, 1>", "kernel = array<i64: 2, 2>"
CONV_QUANT = "quantization_info = #tosa.conv_quant<input_zp = -3, weight_zp = 2>"
PADDED = np.pad(WIDE + 3, [(0, 0), (1, 0), (0, 1), (0, 0)])
CLAMP = "min_fp = -0.5 : f32, max_fp = 0.25 : f32, min_int = -20 : i64, max_int = 2147483647 : i64"
RESCALE = "multiplier = array<i32: 1073741824, 1073741824, 536870912>, shift = array<i8: 32, 33, 31>"

# Each case is the op, its operands, its attributes, and what it should give.
CASES = {
    "conv2d": (
        "conv2d q ohwi bias",
        f"{window('1, 0, 0, 1')}, {DILATION}, {CONV_QUANT}",
        np.einsum("nyxchw,ohwc->nyxo", windows(PADDED), C["ohwi"] - 2) + C["bias"],
    ),
    "conv2d that leaves a column over": (
        "conv2d q ohwi onebias",
        f"pad = [0, 0, 0, 0], stride = [2, 2], dilation = [1, 1], {CONV_QUANT}",
        np.einsum("nyxchw,ohwc->nyxo", windows(WIDE + 3, 2), C["ohwi"] - 2) + 4,
    ),
    "depthwise_conv2d": (
        "depthwise_conv2d q hwcm onebias",
        f"{window()}, {DILATION}, quantization_info = {{input_zp = -3 : i32, weight_zp = 0 : i32}}",
        np.einsum("nyxchw,hwc->nyxc", windows(WIDE + 3), C["hwcm"][..., 0]) + 4,
    ),
    "transpose_conv2d": (
        "transpose_conv2d f taps zero",
        "out_pad = array<i64: 0, 0, 0, 0>, out_shape = array<i64: 1, 8, 10, 1>, stride = array<i64: 2, 2>",
        F.sum(-1, keepdims=True).repeat(2, 1).repeat(2, 2),
    ),
    "fully_connected": (
        "fully_connected m oi bias",
        CONV_QUANT,
        (M.astype(np.int32) + 3) @ (C["oi"] - 2).T + C["bias"],
    ),
    "matmul": (
        "matmul a b",
        "quantization_info = #tosa.matmul_quant<a_zp = 1, b_zp = -2>",
        (C["a"] - 1) @ (C["b"] + 2),
    ),
    "avg_pool2d": ("avg_pool2d f", f"{KERNEL}, {window(stride='2, 2')}", windows(F, 2).mean((4, 5))),
    "max_pool2d": ("max_pool2d q", f"{KERNEL}, {window('0, 1, 0, 0', '2, 2')}", windows(Q, 2).max((4, 5))),
    "float clamp": ("clamp f", CLAMP, F.clip(-0.5, 0.25)),
    "integer clamp": ("clamp q", CLAMP, Q.clip(-20, 127)),
    "reluN": ("reluN f", "max_fp = 0.5 : f32, max_int = 0 : i64", F.clip(0, 0.5)),
    "add of unequal ranks": ("add f row", "", F + CONSTANTS["row"]),
    "mul": ("mul f f", "shift = 0 : i8", F * F),
    "mul that widens": ("mul q q", "shift = 0 : i32", WIDE * WIDE),
    "mul with a shift": ("mul n n", "shift = 3 : i8", (N * N + 4) >> 3),
    "div": ("div n bias", "", np.trunc(N / C["bias"]).astype(np.int32)),
    "negate": (
        "negate m",
        "quantization_info = #tosa.unary_quant<input_zp = 3, output_zp = -7>",
        (-4 - M.astype(np.int32)).clip(-128, 127).astype(np.int8),
    ),
    "pad": (
        "pad m padding",
        "quantization_info = #tosa.pad_quant<input_zp = -5>",
        np.pad(M, C["padding"], constant_values=-5),
    ),
    "pad with a value": ("pad m padding nine", "", np.pad(M, C["padding"], constant_values=9)),
    "reduce_prod": ("reduce_prod f", "axis = 3 : i64", F.prod(3, keepdims=True)),
    "argmax": ("argmax f", "axis = 2 : i64", F.argmax(2).astype(np.int32)),
    "reshape": ("reshape n", "new_shape = [-1, 2]", N.reshape(3, 2)),
    "slice": ("slice f", "start = array<i64: 0, 1, 2, 0>, size = array<i64: 1, 2, -1, 1>", F[:, 1:3, 2:, :1]),
    "tile": ("tile n", "multiples = array<i64: 2, 1>", np.tile(N, (2, 1))),
    "transpose": ("transpose n perms", "", N.T),
    "resize": (
        "resize f",
        'mode = "NEAREST_NEIGHBOR", scale = array<i64: 4, 2, 1, 1>, offset = array<i64: -1, 0>, '
        "border = array<i64: 1, 0>",
        F.repeat(2, 1),
    ),
    "rescale": (
        "rescale n",
        f"{RESCALE}, input_zp = 0 : i32, output_zp = -9 : i32, scale32 = true, double_round = false, "
        "per_channel = true",
        (np.floor(N / [4, 8, 4] + 0.5) - 9).clip(-128, 127).astype(np.int8),
    ),
    "cast from unsigned": ("cast u", "", U.astype(np.float32)),
    "cast to unsigned": ("cast f", "", F.round().clip(0).astype(np.uint8)),
}


def type_of(array):
    element = {"f": "f", "i": "i", "u": "ui"}[array.dtype.kind] + str(8 * array.itemsize)
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element}>"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    values, lines = INPUTS | CONSTANTS, []
    for name, value in CONSTANTS.items():
        kind = type_of(value)
        lines.append(f'%{name} = "tosa.const"() {{value = dense<{value.tolist()}> : {kind}}} : () -> {kind}')
    for position, (call, attributes, expected) in enumerate(CASES.values()):
        op, *operands = call.split()
        signature = f"({', '.join(type_of(values[name]) for name in operands)}) -> {type_of(expected)}"
        lines.append(f"%{position} = tosa.{op} %{', %'.join(operands)} {{{attributes}}} : {signature}")
    inputs = ", ".join(f"%{name}: {type_of(value)}" for name, value in INPUTS.items())
    outputs = ", ".join(type_of(expected) for *_, expected in CASES.values())
    lines.append(f"return {', '.join(f'%{position}' for position in range(len(CASES)))} : {outputs}")
    path = tmp_path_factory.mktemp("old") / "old.mlir"
    path.write_text("\n".join([f"func @main({inputs}) -> ({outputs}) {{", *lines, "}"]))
    return dict(zip(CASES, run(tosakit.load(path), *INPUTS.values()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_old_op(results, name):
    np.testing.assert_allclose(results[name], CASES[name][2], atol=1e-6, strict=True)
