"""The Fourier transform of real signals, against NumPy's."""

import numpy as np

from tests.building import build, run
from tosakit.compiler.lowerings.fourier import Complex, fourier


def test_long_real_signals_are_folded_into_matrices_of_half_the_size():
    x, lengths = np.random.default_rng(0).standard_normal((3, 140)).astype(np.float32), (128, 131)
    module = build(lambda x: [part for n in lengths for part in fourier(Complex(x), n // 2 + 1, n).parts], x)
    assert max(op.operands[0].shape[-1] for op in module.walk() if op.name == "tosa.matmul") == 65
    parts = iter(run(module, x))
    for length in lengths:
        np.testing.assert_allclose(next(parts) + 1j * next(parts), np.fft.rfft(x, length), atol=5e-5)
