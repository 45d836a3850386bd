"""Comparing a compiled model with a plain eager call of Keras."""

import numpy as np

import tosakit


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (list(y) if isinstance(y, list | tuple) else [y] for y in (actual, expected))
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.ptp(theirs) > 1e-3, "agreement on a constant proves nothing"
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.ptp(theirs))


def names(specs):
    return [spec.name for spec in specs]


def signature(source, *args, **options):
    return tosakit.load(source, *args, **options).signatures[0]
