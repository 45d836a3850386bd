"""The kernels for WebAssembly, Armv7 and RISC-V give LiteRT's results, and TOSA's on extreme values."""

import numpy as np
import pytest

from tests.building import build
from tests.compiler.backend import test_extreme_values as extremes
from tests.compiler.cpu.networks import deep, single_layers
from tests.compiler.cpu.products import Products
from tests.shipping import run_on
from tosakit.compiler import tosa

pytestmark = pytest.mark.through_iree  # so LLVM runs in its own process, and keeps a target's options to itself

EMULATED = ["armv7", "riscv64", "riscv64+v"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("target", ["wasm32", *map(slow, EMULATED)])
def test_layers(target, dtype):
    network = single_layers(dtype, "targets", 6)
    network.check(run_on(target, network.module(), *network.feeds, threads=1))


@pytest.mark.parametrize("target", ["armv7", slow("riscv64"), slow("riscv64+v")])
def test_threads_share_a_deep_network(target):
    network = deep("uint8", "targets", 3)
    network.check(run_on(target, network.module(), *network.feeds, threads=3))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["wasm32", "armv7"])
def test_compact_weights(target):
    network = Products()
    network.check(run_on(target, network.module(), *network.feeds, threads=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype"), [("wasm32", "int32"), *((target, "float32") for target in ("wasm32", "armv7", "riscv64+v"))]
)
def test_extreme_values(target, dtype, monkeypatch):
    monkeypatch.setattr(extremes, "run", lambda module, *arrays, backend: run_on(target, module, *arrays, threads=1))
    faults, _ = extremes.outcome.__wrapped__("tuned", dtype)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("target", ["wasm32", slow("armv7")])
def test_a_rescale_rounds_as_tosa_does_on_both_sides_of_every_step(target):
    """Channels differ in their shifts, some so much that their result is constant, and inputs reach past saturation."""
    random, arrays, settings = np.random.default_rng(0), [], []
    for shifts, zero_point, double in [
        ((36, 45), -128, True),
        ((31, 40), 5, True),
        ((24, 50), 0, False),
        ((38, 63), -3, True),
    ]:
        shift, multiplier = random.integers(*shifts, 12), random.integers(1 << 30, 1 << 31, 12)
        multiplier[:2] = 1 << 30  # which makes ties
        steps = np.ldexp(np.arange(-260, 260)[:, None] + 0.5, shift) // multiplier
        far = np.ldexp([[-1], [1]], np.minimum(shift - 1, 31)) * 0.99
        x = np.concatenate([*(steps + near for near in range(-2, 3)), far])
        arrays.append(np.clip(x, far[0], far[1]).astype(np.int32))
        settings.append((multiplier, shift, zero_point, double))

    def exact(x, multiplier, shift, zero_point, double):
        nudge = (double & (shift > 31)) * np.where(x >= 0, 1 << 30, -(1 << 30))
        return np.clip((x * multiplier + (1 << shift - 1) + nudge >> shift) + zero_point, -128, 127)

    def rescaled(x, multiplier, shift, zero_point, double):
        return tosa.rescale(
            x, multiplier, shift, np.int8, output_zp=zero_point, rounding="DOUBLE_ROUND" if double else "SINGLE_ROUND"
        )

    module = build(lambda *xs: [rescaled(x, *each) for x, each in zip(xs, settings, strict=True)], *arrays)
    for got, x, each in zip(run_on(target, module, *arrays, threads=1), arrays, settings, strict=True):
        np.testing.assert_array_equal(got, exact(x, *each))
