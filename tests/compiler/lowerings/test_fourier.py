"""The Fourier transform, against NumPy's."""

import numpy as np
import pytest

import tosakit
from tests.building import build, run
from tosakit.compiler.lowerings.fourier import Complex, fourier
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.executable import manifest_of


def test_long_real_signals_are_folded_into_matrices_of_half_the_size():
    x, lengths = np.random.default_rng(0).standard_normal((3, 140)).astype(np.float32), (128, 131)
    module = build(lambda x: [part for n in lengths for part in fourier(Complex(x), n // 2 + 1, n).parts], x)
    assert max(op.operands[0].shape[-1] for op in module.walk() if op.name == "tosa.matmul") == 65
    parts = iter(run(module, x))
    for length in lengths:
        np.testing.assert_allclose(next(parts) + 1j * next(parts), np.fft.rfft(x, length), atol=5e-5)


def spectra(x, y, cases):
    results = (fourier(Complex(x, y if is_complex else None), bins, length) for length, bins, is_complex in cases)
    return [part for z in results for part in z.parts]


def assert_spectra(parts, x, y, cases, tolerance=2e-6):
    for real, imag, (length, bins, is_complex) in zip(parts[::2], parts[1::2], cases, strict=True):
        expected = np.fft.fft(x + 1j * y.astype(float) * is_complex, length)[..., :bins]
        assert real.dtype == x.dtype
        np.testing.assert_allclose(real + 1j * imag, expected, rtol=0, atol=tolerance * abs(expected).max())


# Powers of two, every radix, odd lengths, large primes, cut and padded signals, and the mirrored half of real ones.
LONG = [(512, 257, False), (4096, 2049, False), (1024, 1024, True), (3000, 1501, False), (1001, 1001, False)]
LONG += [(567, 567, True), (1352, 9, False), (520, 400, False), (1009, 505, False), (514, 514, True)]
SIGNALS = np.random.default_rng(1).standard_normal((2, 3, 1, 3000)).astype(np.float32)


def test_long_transforms_of_any_length_need_no_matrix():
    module = build(lambda x, y: spectra(x, y, LONG), *SIGNALS)
    executable = tosakit.compile(module)
    assert "tosa.matmul" not in {op.name for op in module.walk()} and not manifest_of(executable).kernels.left_to_iree
    assert_spectra(executable(*SIGNALS), *SIGNALS, LONG)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float16", 1e-3)])
def test_other_floats(dtype, tolerance):
    signals, cases = SIGNALS.astype(dtype), [(512, 257, False), (600, 600, True)]
    assert_spectra(run(build(lambda x, y: spectra(x, y, cases), *signals), *signals), *signals, cases, tolerance)


def test_iree_runs_them_as_products():
    cases = [(1024, 513, False), (600, 600, True)]
    executable = tosakit.compile(build(lambda x, y: spectra(x, y, cases), *SIGNALS), backend="iree")
    assert_spectra(executable(*SIGNALS), *SIGNALS, cases, 1e-5)


def test_the_number_of_rows_may_be_known_only_at_run_time():
    module, cases, (x, y) = Module(), [(512, 257, False), (600, 600, True), (521, 9, False)], SIGNALS
    shapes = dict.fromkeys("xy", (sizes.named("n", 3), *x.shape[1:]))
    with module.function("main", [TensorSpec(name, x.shape, x.dtype) for name in "xy"], shapes) as function:
        function.returns(spectra(*function.arguments, cases))
    assert_spectra(tosakit.compile(module)(x[:2], y[:2]), x[:2], y[:2], cases)
