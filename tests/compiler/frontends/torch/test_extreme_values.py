"""PyTorch's elementwise ops and reductions on huge, tiny, zero, infinite and NaN values.

A result must agree with torch's in float32 or in float64, since torch's own float32 steps may overflow. Denormals and
the sign of zero are left to the sweep of TOSA's ops.
"""

import numpy as np
import pytest

import tosakit
from tests.compiler.backend import extremes
from tests.compiler.frontends.torch.harness import as_list, torch

F = torch.nn.functional
TINY = np.finfo(np.float32).smallest_normal


def named(space, names):
    return {name: getattr(space, name) for name in names.split()}


def normal(x):
    return torch.from_numpy(np.where(np.abs(x) < TINY, np.copysign(0, x), x).astype(np.float32))


UNARY = named(
    torch,
    """abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf erfc exp exp2 expm1 floor frac isfinite isinf
    isnan log log10 log1p log2 logit nan_to_num neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt
    square tan tanh trunc""",
)
UNARY |= named(
    F, "celu elu hardshrink hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus softshrink softsign"
)
UNARY |= {f"x ** {n}": lambda x, n=n: x**n for n in (-3, -0.5, 1.5, 3, 17)} | {"x % 7": lambda x: x % 7}
# These cancel near a zero, in torch too, so their error is measured against 1.
CANCELLING = named(F, "gelu hardsigmoid hardswish tanhshrink") | {"gelu tanh": lambda x: F.gelu(x, approximate="tanh")}
BINARY = named(
    torch,
    """add atan2 copysign div eq floor_divide fmax fmin fmod ge gt hypot le logaddexp lt maximum minimum mul ne pow
    remainder sub xlogy""",
)
BINARY |= {"div trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc")}
REDUCTIONS = named(
    torch, "all amax amin any argmax argmin cumsum log_softmax logsumexp max mean min nansum softmax sum"
)
REDUCTIONS |= {"sort": lambda x, axis: x.sort(dim=axis, stable=True), "norm": lambda x, axis: x.norm(dim=axis)}
FLOORS = dict.fromkeys([*CANCELLING, "logaddexp", "logit"], 1e-6)
FLOORS |= dict.fromkeys(["log_softmax", "logsumexp"], 37 * 2.0**-24)  # a row's sum near 1, if each addition rounds up
FLOORS["norm"] = TINY**0.5  # below which a square is a denormal
GROUPS = [
    ([normal(extremes.singles("float32"))], UNARY | CANCELLING),
    ([normal(x) for x in extremes.pairs("float32")], BINARY),
    ([normal(extremes.rows("float32", 0))], {name: lambda x, f=f: f(x, 1) for name, f in REDUCTIONS.items()}),
]


def everything(*groups):
    cases = [(name, f(*xs)) for xs, (_, functions) in zip(groups, GROUPS, strict=True) for name, f in functions.items()]
    return {f"{name} {i}": y for name, results in cases for i, y in enumerate(as_list(results))}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tuned", "iree"])
def test_sweep(backend):
    inputs = [xs for xs, _ in GROUPS]
    single, double = everything(*inputs), everything(*([x.double() for x in xs] for xs in inputs))
    executable = tosakit.compile(lambda *groups: list(everything(*groups).values()), tuple(inputs), backend=backend)
    faults = []
    for name, got in zip(single, executable(*(x for xs in inputs for x in xs)), strict=True):
        stem = name.rpartition(" ")[0]
        floor = FLOORS.get(stem, 100 * TINY)
        with np.errstate(all="ignore"):
            oracles = [side[name].numpy().astype(got.dtype) for side in (single, double)]
            wrong = ~np.any([np.isclose(got, each, 2e-5, floor, equal_nan=True) for each in oracles], 0)
        if (stem, backend) == ("pow", "iree"):  # its error, which the manual gives, can carry it past the largest float
            wrong &= np.abs(oracles[0]) != np.finfo(np.float32).max
        for place in map(tuple, np.argwhere(wrong)[:3]):
            xs = next(xs for xs, functions in GROUPS if stem in functions)
            operands = [np.unique(x[place[0]].numpy()) for x in xs]
            faults.append(f"{name} of {operands} is {got[place]!s}, not {oracles[0][place]!s} ({wrong.sum()} such)")
    assert not faults, "\n".join(faults)
