"""A real Fourier transform on one thread, beside scipy.fft's in float32. It needs SciPy."""

import functools

import numpy as np
import scipy.fft

import tosakit
from benchmarks.common import print_table
from tosakit.compiler.lowerings.fourier import Complex, fourier
from tosakit.compiler.tosa.core.module import build
from tosakit.measuring.timing import interleave

LENGTHS, ROWS = (512, 3000, 4096, 4099), (1, 64)


def race(rows: int, length: int) -> list[object]:
    x = np.random.default_rng(0).standard_normal((rows, length), np.float32)
    ours = tosakit.compile(build(lambda x: fourier(Complex(x), length // 2 + 1).parts, x), threads=1)
    (real, imag), expected = ours(x), scipy.fft.rfft(x)
    np.testing.assert_allclose(real + 1j * imag, expected, atol=1e-5 * abs(expected).max())
    first, second = (t.median for t in interleave([functools.partial(call, x) for call in (ours, scipy.fft.rfft)]))
    return [length, rows, f"{first * 1e6:.1f}", f"{second * 1e6:.1f}", f"{first / second:.2f}"]


def main() -> None:
    table = [race(rows, length) for length in LENGTHS for rows in ROWS]
    print_table("A real FFT", ["Points", "Rows", "tosakit, µs", "scipy.fft, µs", "Ratio"], table)


if __name__ == "__main__":
    main()
