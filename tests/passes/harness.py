"""Building small graphs, and checking what passes make of them."""

import zlib
from collections import Counter

import numpy as np

import tosakit
from tests.building import build
from tests.passes.interpreter import interpret


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, zlib.crc32(repr(shape).encode())]).standard_normal(shape).astype(dtype)


def ints(*shape, dtype=np.int8, seed=0, limit=127):
    random = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return np.asarray(random.integers(-limit - 1, limit, shape, endpoint=True), dtype)


def ops_of(module):
    """How many of each op there are, constants aside."""
    names = (op.name.removeprefix("tosa.") for op in module.walk())
    return Counter(name for name in names if name not in ("const", "const_shape", "func.return", "yield"))


def optimize(module, passes, **options):
    """The new module, and each pass's report."""
    reports = []
    return tosakit.optimize(module, passes, on_pass=lambda report, _: reports.append(report), **options), reports


def assert_agree(got, expected, label="", *, exact=False):
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), label
        if b.dtype.kind != "f" or exact:
            np.testing.assert_array_equal(a, b, err_msg=label)
            assert (np.signbit(a) == np.signbit(b))[b == b].all(), label
        else:
            tolerance = 200 * np.finfo(b.dtype).eps if b.itemsize > 2 else 4e-3
            extent = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * (1 + float(extent)), err_msg=label)


def fires(passes, body, *inputs, exact=False):
    """Every pass has a hit and the numbers hold. Returns the ops that are left."""
    before = build(body, *inputs)
    after, reports = optimize(before, passes)
    assert all(report.hits for report in reports), reports
    assert_agree(interpret(after, *inputs), interpret(before, *inputs), exact=exact)
    return ops_of(after)


def declines(name, reason, body, *inputs):
    """The pass leaves the module as it is, and gives the reason."""
    before = build(body, *inputs)
    after, (report,) = optimize(before, name)
    assert (report.hits, str(after)) == (0, str(before))
    assert any(reason in declined.reason for declined in report.declines), report.declines
