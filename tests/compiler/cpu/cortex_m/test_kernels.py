"""The kernels of each Cortex-M, in QEMU."""

import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tosakit
from tests.building import build
from tests.compiler.cpu.cortex_m.board import check_on_board, on_board
from tests.compiler.cpu.networks import SAME, Network, single_layers
from tests.compiler.cpu.products import Products
from tests.compiler.frontends.tflite.flatbuffer import Const, Graph, Input, Output
from tests.compiler.frontends.tflite.harness import rand
from tosakit.compiler import tosa
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.backend.c.objects import compile_objects

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("core", "float_abi", "dtype"),
    [
        ("m4", "hard", "int8"),
        ("m55", "hard", "int8"),
        pytest.param("m0plus", None, "int8", marks=slow),
        pytest.param("m3", None, "float32", marks=slow),
        pytest.param("m7", "softfp", "uint8", marks=slow),
        pytest.param("m33", "soft", "int8", marks=slow),
        pytest.param("m85", "softfp", "uint8", marks=slow),
        pytest.param("m4", "hard", "float32", marks=slow),
        pytest.param("m55", "hard", "float32", marks=slow),
    ],
)
def test_every_core_gives_litert_s_results(core, float_abi, dtype):
    check_on_board(single_layers(dtype, core, 4), core, float_abi=float_abi)


@pytest.mark.parametrize(("core", "dtype"), [("m55", "int8"), pytest.param("m4", "uint8", marks=slow)])
def test_sound_as_one_channel_or_one_column(core, dtype):
    network = Network(dtype, core)
    network.returns(network.conv(network.input((2, 9, 14, 1)), 7, kernel=(3, 4), padding=SAME))
    network.returns(network.depthwise(network.input((2, 19, 1, 9)), 1, kernel=(5, 1), dilation=(2, 1), padding=SAME))
    check_on_board(network, core)


@slow
def test_compact_weights_on_helium():
    check_on_board(Products(), "m55")


@pytest.mark.parametrize("core", ["m4", "m55"])
def test_products_at_the_limits_of_their_weights_and_sums(core):
    """The DSP's mixed halves hold neither a weight of -128 nor the sum of a long row of large ones."""
    random = np.random.default_rng(0)
    shapes = {"least": (5, 37, 7), "long": (2, 603, 4), "blocks": (1, 19, 133), "sparse": (4, 16, 41)}
    weights = {name: random.integers(-127, 128, shape[1:], np.int8) for name, shape in shapes.items()}
    inputs = [random.integers(-128, 128, (1, *shape[:2]), np.int8) for shape in shapes.values()]
    weights["least"][::2], weights["long"][:], inputs[1][:] = -128, 127, -128
    weights["sparse"][:, random.random(41) < 0.6] = 0
    pairs = list(weights.values())
    module = build(lambda *xs: [tosa.matmul(x, w[None], a_zp=-3) for x, w in zip(xs, pairs, strict=True)], *inputs)
    for y, x, w in zip(on_board(module, core)(*inputs), inputs, pairs, strict=True):
        np.testing.assert_array_equal(y, (x.astype(np.int32) + 3) @ w)


def test_helium_rescales_as_tosa_defines():
    random = np.random.default_rng(0)
    x = (random.integers(-(1 << 15), 1 << 15, (300, 7)) >> random.integers(0, 14, (300, 1))).astype(np.int16)
    multipliers = np.array([1 << 30, 3 << 29, 5 << 28, *random.integers(1 << 30, 1 << 31, 4)])  # the first three tie
    cases = [
        (rounding, dtype, np.arange(least, least + 7))
        for rounding in ("SINGLE_ROUND", "DOUBLE_ROUND")
        for dtype, least in ((np.int32, 20), (np.int16, 28), (np.int8, 33))
    ]
    module = build(lambda x: [tosa.rescale(x, multipliers, shift, t, rounding=r) for r, t, shift in cases], x)
    for y, (rounding, dtype, shift) in zip(on_board(module, "m55", passes="none")(x), cases, strict=True):
        nudge = (rounding == "DOUBLE_ROUND") * (shift > 31) * np.where(x >= 0, 1 << 30, -(1 << 30))
        exact = (x * multipliers + (1 << shift - 1) + nudge) >> shift
        np.testing.assert_array_equal(y, np.clip(exact, np.iinfo(dtype).min, np.iinfo(dtype).max))


@pytest.mark.parametrize("core", ["m4", "m55"])
def test_tables_are_exact_in_less_flash_and_floats_round_without_libm(core):
    noise, positions = np.random.default_rng(0).integers(0, 4096, 3001), np.arange(3001, dtype=np.int32)[None]
    smooth = (32000 * np.tanh(np.linspace(-3, 3, 3001))).astype(np.int16)
    tables = [smooth, smooth + (noise % 9).astype(np.int16), noise.astype(np.int8)]
    x = np.float32([-2.5, -1.5, -0.3, 0, 0.5, 0.7, 1.5, 8388607.5, -8388609, 1e20, -np.inf])

    def body(positions, x):
        found = [tosa.gather(table.reshape(1, -1, 1), positions) for table in tables]
        return [*found, tosa.floor(x), tosa.ceil(x), tosa.cast(x[:9], np.int32)]

    library = on_board(build(body, positions, x), core)
    expected = [*tables, np.floor(x), np.ceil(x), np.rint(x[:9]).astype(np.int32)]
    assert [y.tobytes() for y in library(positions, x)] == [y.tobytes() for y in expected]
    assert library.interface.flash_bytes < sum(table.nbytes for table in tables) * 0.75


@slow
def test_channels_that_nothing_reads_cost_nothing():
    def network(live):
        layers = Network("int8", 0)
        parameters = layers._parameters

        def with_zeros(x, shape, axis):
            weight, bias = parameters(x, shape, axis)
            weight.value[..., live:] *= axis == 3
            return weight, bias

        x = layers.depthwise(layers.pointwise(layers.input((1, 9, 9, 8)), 48), 1, kernel=(3, 3), stride=(1, 1))
        layers._parameters = with_zeros
        return layers.returns(layers.pointwise(x, 8))

    dense, sparse = (check_on_board(network(live), "m4").instructions() for live in (48, 10))
    assert sparse < 0.4 * dense


@slow
def test_an_int16_dense_layer_reads_its_weights_once():
    graph = Graph()
    x, weight = Input(rand((1, 90), "int16"), 0.001), Const(rand((50, 90), "int8", -127, 127), 0.002)
    inputs = [graph.tensor(x), weight, Const(rand(50, "int32", -9999, 9999).astype(np.int64), 0.000002)]
    graph.returns(
        graph.op("FULLY_CONNECTED", inputs, Output("int16", 0.004, 0, (1, 50)), schema.FullyConnectedOptionsT())
    )
    assert tosakit.verify(graph.to_bytes(), target="cortex-m4").verdict == "match"
    layers = tosakit.cost(graph.to_bytes(), target="cortex-m4").rows
    assert sum(row.kernel.startswith("conv") for row in layers) == 1


@pytest.mark.parametrize(("core", "instruction", "share"), [("m4", "smlad", 0.5), ("m55", "vmlava", 0.45)])
def test_the_innermost_loop_is_mostly_products_and_spills_no_sum(core, instruction, share):
    layers, files = Network("int8", 0), {}
    module = layers.returns(layers.pointwise(layers.input((1, 6, 6, 256)), 32)).module()
    compile_objects(module, "net", BuildOptions(f"cortex-{core}"), files.__setitem__)
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:le\tlr, |b\w\w\t)\1$", files["kernels.s"], re.MULTILINE)
    body = max((body for _, body in loops), key=lambda body: body.count(instruction))
    assert body.count(instruction) >= share * len(re.findall(r"^\t[a-z]", body, re.MULTILINE))
    assert body.count("[sp") <= 2  # its counter
