"""AVX-VNNI and AMX, whose instructions are emulated one by one where this CPU lacks them."""

import ctypes
import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tosakit
from tests.building import build, run
from tests.compiler.cpu.kernels import test_dynamic as dynamic
from tests.compiler.cpu.kernels.test_weights import assert_close, convolved, normal, stored
from tests.compiler.cpu.networks import Network
from tests.compiler.cpu.products import Products
from tests.compiler.cpu.stages import plan_of, runs_here
from tests.environment import require_tool
from tosakit.compiler import cpu, tosa
from tosakit.compiler.backend import compile_module
from tosakit.compiler.cpu.targets import amx
from tosakit.compiler.tosa.patterns import compact
from tosakit.runtime.base import host

AMX = "x86-64-v4+amx"
# The weights, the rows, the depth, the channels, and the inputs that share a scale.
DYNAMIC_LAYERS = [
    ("int8", 37, 256, 75, 32),
    ("int8 blocks", 13, 64, 16, 64),
    ("int4 blocks", 16, 224, 43, 32),
    ("int4 blocks zero", 50, 192, 19, 64),
    ("int8", 24, 118, 33, 118),
    ("int8", 30, 384, 40, 384),
]


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    if not runs_here(cpu.TARGETS["x86-64-v3"]):
        pytest.skip("the emulation needs AVX2")
    source, library = Path(__file__).with_name("x86_emulator.c"), tmp_path_factory.mktemp("emulator") / "emulator.so"
    subprocess.run([require_tool("cc"), "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def emulating(emulator, monkeypatch, features):
    has_them, pretended = all(map(host.features().get, features)), host.features() | dict.fromkeys(features, True)
    monkeypatch.setattr(host, "features", lambda: pretended)
    products = ctypes.c_long.in_dll(emulator, "products")
    products.value = 0
    emulator.start()
    yield
    emulator.stop()
    assert has_them or products.value


@pytest.fixture
def avx_vnni(emulator, monkeypatch):
    yield from emulating(emulator, monkeypatch, ["avxvnni"])


@pytest.fixture
def with_amx(emulator, monkeypatch):
    """Around AMX's own instructions, AVX-512's vectors are made of AVX2's if need be."""
    if not runs_here(cpu.TARGETS["x86-64-v4+vnni"]):
        record = cpu.TARGETS[AMX]
        dots = tuple(dataclasses.replace(dot, rule=None) for dot in record.dots)
        features = cpu.TARGETS["x86-64-v3"].features | amx.FEATURES
        monkeypatch.setitem(
            cpu.TARGETS, AMX, dataclasses.replace(record, cpu="x86-64-v3", features=features, dots=dots)
        )
    yield from emulating(emulator, monkeypatch, amx.FEATURES)


def assert_all_on_amx(module, count):
    labels = [program.label for phase in plan_of(module, target=AMX, threads=2).phases for program in phase.programs]
    assert sum("tdpbusd" in label for label in labels) == count


def test_avx_vnni(avx_vnni):
    network = Products()
    network.check(network.run(target="x86-64-v3+vnni"))


def assert_one_copy_serves_an_embedding_and_any_rows(target):
    record, real = stored("int8 blocks", (1001, 512))
    feeds = np.array([[3, 1000, 500]], np.int32), *(normal(rows, 512) for rows in (1, 7, 40))

    def model(at, *xs):
        products = (dynamic.rounded(x, 32) @ record.tensor().transpose(1, 0) for x in xs)
        return [tosa.take(record.tensor(), at, 0), *products]

    module = build(model, *feeds)
    assert len(compile_module(module, target=target)) < 1.5 * real.size
    right = [real[feeds[0]], *(dynamic.expected(x, 32, real) for x in feeds[1:])]
    assert_close(run(module, *feeds, target=target), right)


def test_an_embedding_reads_the_unsigned_weights_of_vnni(avx_vnni):
    assert_one_copy_serves_an_embedding_and_any_rows("x86-64-v3+vnni")


def test_amx_shares_its_signed_weights_with_layers_of_few_rows(with_amx):
    assert_one_copy_serves_an_embedding_and_any_rows(AMX)


def test_amx_gives_litert_s_int8_layers(with_amx):
    network = Network("int8", "amx")
    for shape, channels in [((1, 5, 29, 64), 40), ((2, 1, 14, 96), 67), ((1, 3, 6, 1536), 17)]:
        network.returns(network.pointwise(network.input(shape), channels))
    assert_all_on_amx(network.module(), 3)
    network.check(network.run(target=AMX, threads=2))


def test_amx_takes_windows_strides_and_int4_weights(with_amx):
    random = np.random.default_rng(0)
    layers = [((35, 3, 3, 64), 8, 1), ((16, 3, 3, 32), 4, 2), ((20, 5, 5, 24), 8, 1), ((200, 3, 3, 512), 4, 2)]
    weights = [random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, np.int8) for shape, bits, _ in layers]
    images = [random.integers(-128, 128, (1, 5, 27, shape[3]), np.int8) for shape, _, _ in layers]

    def model(*xs):
        return [
            tosa.conv2d(x, compact.Weights(w, bits=bits).integers(), pad=w.shape[1] // 2, stride=stride)
            for x, w, (_, bits, stride) in zip(xs, weights, layers, strict=True)
        ]

    module = build(model, *images)
    assert_all_on_amx(module, len(layers))
    for got, x, w, (*_, stride) in zip(run(module, *images, target=AMX), images, weights, layers, strict=True):
        np.testing.assert_array_equal(got, convolved(x, w.astype(int), w.shape[1] // 2)[:, ::stride, ::stride])


def test_amx_multiplies_inputs_that_are_rounded_as_the_model_runs(with_amx):
    weights = [stored(kind, (channels, depth)) for kind, _, depth, channels, _ in DYNAMIC_LAYERS]
    feeds = [normal(rows, depth) for _, rows, depth, _, _ in DYNAMIC_LAYERS]
    layers = [(block, *pair) for (*_, block), pair in zip(DYNAMIC_LAYERS, weights, strict=True)]

    def model(*xs):
        pairs = zip(xs, layers, strict=True)
        return [dynamic.rounded(x, block) @ w.tensor().transpose(1, 0) for x, (block, w, _) in pairs]

    module = build(model, *feeds)
    assert_all_on_amx(module, len(layers))
    right = [dynamic.expected(x, block, real) for x, (block, _, real) in zip(feeds, layers, strict=True)]
    assert_close(run(module, *feeds, target=AMX, threads=2), right)


def test_amx_takes_only_the_real_rows_of_a_short_call(with_amx):
    record, real = stored("int8", (40, 64))
    executable = tosakit.compile(dynamic.layer_of_any_rows(record), target=AMX, threads=2)
    for x in (normal(1, 1, 64), normal(3, 7, 64), normal(3, 100, 64)):
        assert_close([executable(x)], [dynamic.expected(x, 32, real)])


def test_a_module_asks_linux_for_amx_as_it_loads():
    """The stock tools of IREE would not."""
    module = build(lambda x: x + x, normal(4))
    for target, asks in ((AMX, True), ("x86-64-v4+vnni", False)):
        lowered = cpu.LoweredModule(plan_of(module, target=target))
        lowered.finish({})
        assert any('"syscall"' in text for text in lowered.library.texts) == asks
