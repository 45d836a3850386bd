"""Values at the ends of their types, single NaNs, and masks whose shape is fixed again later."""

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import Suite, floats, integers, torch

F = torch.nn.functional


def with_one(value, *shape):
    x = floats(*shape)
    x[(..., *(size // 3 for size in shape[2:]))] = value
    return x


def scaled_where_negative(x):
    x = x.clone()
    x[x < 0] *= 0.1
    x[x > 1] = x[x > 1].log() + 1
    return x


def rows_changed(x, y):
    x, chosen = x.clone(), y[:, 0] > 0
    x[chosen] += y[chosen] * torch.arange(5.0)
    x[:, y[0] > 0] /= 2
    return x, y[chosen].sum(), x[x > 0].mean()


def masked_spectrum(wave, gate):
    window = torch.hann_window(16)
    spectrum = torch.stft(wave, 16, 4, window=window, return_complex=True) * gate
    return torch.istft(spectrum, 16, 4, window=window), torch.istft(spectrum[0], 16, 5, 8, gate[:8, 0] + 9, length=90)


def decoding_step(cache, positions, new, query):
    cache = cache.index_copy(2, positions, new)
    cache[:, :, positions[:1] - 8] = new[0, :, 1:] * 2
    repeated = cache[:, :, None].expand(2, 2, 3, 6, 4).reshape(2, 6, 6, 4)
    visible = torch.arange(6) <= positions[:, None]
    by_repeating = F.scaled_dot_product_attention(query, repeated, repeated, visible)
    return cache, by_repeating, F.scaled_dot_product_attention(query, cache, cache, is_causal=True, enable_gqa=True)


SHIFTS = torch.tensor([-1, 0, 7, 8, 31, 32, 63, 64, 100])
CASES = Suite(
    {
        "nan_in_pools": (
            lambda x: (F.adaptive_avg_pool2d(x, (7, 2)), *F.max_pool2d(x, 2, 1, return_indices=True)),
            with_one(torch.nan, 1, 1, 16, 17),
        ),
        "nan_in_adaptive_max": (lambda x: F.adaptive_max_pool2d(x, 3, True), with_one(torch.nan, 1, 2, 7, 8)),
        "infinity_in_pools": (lambda x: F.adaptive_avg_pool2d(x, (5, 3)), with_one(torch.inf, 1, 1, 12, 10)),
        "nan_in_resizing": (
            lambda x: (
                F.interpolate(x, scale_factor=2, mode="bicubic"),
                F.interpolate(x, (4, 4), mode="bilinear", antialias=True),
            ),
            with_one(torch.nan, 1, 1, 16, 16),
        ),
        "only_minus_infinity": (
            lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
            -torch.inf * torch.ones(1, 4, 4),
        ),
        "remainders": (lambda t: (t % 7, torch.fmod(-t, 6.2831855), t // 60), torch.linspace(1.6e9, 1.8e9, 50)),
        "wide_shifts": (lambda x, bits: (x << bits, x >> bits, x >> 64), integers(-99, 99, 9), SHIFTS),
        "narrow_shifts": (
            lambda x, bits: (x << bits, x >> bits, x.byte() << bits.byte(), x.byte() >> bits.byte()),
            integers(-99, 99, 9, dtype=torch.int8),
            SHIFTS.to(torch.int8),
        ),
        "masked_writes": (scaled_where_negative, floats(4, 5) * 3),
        "masked_rows": (rows_changed, floats(4, 5), floats(4, 5)),
        "cache": (decoding_step, floats(2, 2, 6, 4), torch.tensor([4, 1]), floats(2, 2, 2, 4), floats(2, 6, 2, 4)),
        "istft": (masked_spectrum, floats(2, 80), floats(9, 21)),
    }
)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    CASES.check(name)


def test_sizes_and_tails_keep_their_relative_precision():
    def model(x, tail):
        z = torch.complex(x, x)
        return torch.hypot(x, x), z.abs(), (z / torch.complex(x, -x)).imag, torch.erfc(tail)

    inputs = torch.tensor([1e20, 1e-25, 3.0]), torch.linspace(-3, 9, 25)
    for got, expected in zip(tosakit.compile(model, inputs, threads=1)(*inputs), model(*inputs), strict=True):
        np.testing.assert_allclose(got, expected, 5e-5)
