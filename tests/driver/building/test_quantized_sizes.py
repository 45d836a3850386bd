"""A module of several sizes, quantized on data of one."""

import numpy as np
import pytest

import tosakit
from tests.building import build
from tests.passes.harness import floats
from tests.passes.interpreter import interpret
from tests.passes.quantization.quantizing import decibels, has_floats
from tosakit.building.quantization.made_up import made_up_calls
from tosakit.compiler import tosa
from tosakit.compiler.formats.conformance import check
from tosakit.compiler.tosa.core import sizes
from tosakit.runtime.abi.signature import TensorSpec

WEIGHTS = floats(16, 4)


@pytest.mark.filterwarnings("ignore:these layers stay float")
def test_every_size_has_the_integers_that_the_first_describes():
    module = tosakit.Module()
    for rows in (1, 3):
        origin = tosa.Origin(f"dense for {rows}", "Dense", 0)  # as when a frontend takes another route at one size
        with module.function("main", [TensorSpec("x", (rows, 16), np.float32)]) as function, origin.location():
            function.returns([tosa.tanh(function.arguments[0] @ WEIGHTS)])
    x = floats(3, 16, seed=1) / 4
    model = tosakit.compile(tosakit.quantize(module, "int8", list(x), integer_io=True), threads=1)
    y = model(model.inputs[0].quantize(x))
    assert y.dtype == np.int8
    np.testing.assert_allclose(model.outputs[0].dequantize(y), np.tanh(x @ WEIGHTS), atol=0.05)


def test_without_data_the_smallest_size_of_some_length_is_measured():
    module = tosakit.Module()
    for length in (1, 64, 128):
        spec, shape = TensorSpec("x", (length, 16), np.float32), {"x": (sizes.named("time", length), 16)}
        with module.function("main", [spec], shape if length > 1 else None) as function:
            function.returns([function.arguments[0] @ WEIGHTS])
    assert {call.arguments()[0].shape for call in made_up_calls(module)} == {(64, 16)}


@pytest.mark.filterwarnings("ignore:these layers")
def test_a_mean_under_an_int64_mask_needs_only_the_integer_profile():
    def pooled(x, mask):
        total = tosa.reduce_sum((x @ WEIGHTS) * tosa.cast(mask, np.float32), 0)
        return total / tosa.cast(tosa.reduce_sum(mask, 0), np.float32)

    items = [(floats(12, 16, seed=seed), np.int64(np.arange(12)[:, None] < 3 + seed % 9)) for seed in range(24)]
    original = build(pooled, *items[0])
    module = tosakit.quantize(original, "int8", items[:20], integer_io=True)
    assert (check(module).violations, has_floats(module)) == ([], False)
    [source, _], [result] = module.signatures[0].inputs, module.signatures[0].outputs
    got = [result.dequantize(interpret(module, source.quantize(x), np.int32(mask))[0]) for x, mask in items[20:]]
    assert decibels(got, [interpret(original, *item)[0] for item in items[20:]]) > 25


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:these layers")
@pytest.mark.parametrize("integer_io", [False, True])
def test_a_mean_is_right_at_lengths_that_the_data_never_had(integer_io):
    torch = pytest.importorskip("torch")

    class Pooled(torch.nn.Module):
        def forward(self, x):
            return torch.relu(x @ torch.from_numpy(floats(16, 32))).mean(1) @ torch.from_numpy(floats(32, 8))

    options = {"dims": {"x": ("_", "time", "_")}, "sizes": {"time": [64]}, "pad": ["time"]}
    original = tosakit.load(Pooled(), (torch.zeros(1, 12, 16),), **options)
    items = [floats(1, 10 + seed % 5, 16, seed=seed) / 4 + 2 for seed in range(32)]
    module = tosakit.quantize(original, "int8", items, integer_io=integer_io)
    assert has_floats(module) != integer_io
    before, after = (tosakit.compile(each, threads=1) for each in (original, module))
    [source], [result] = after.inputs, after.outputs
    for x in (floats(1, length, 16) / 4 + 2 for length in (2, 64)):
        got = result.dequantize(after(source.quantize(x))) if integer_io else after(x)
        assert decibels(got, before(x)) > 30
