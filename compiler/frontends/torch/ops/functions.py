"""Rounding, activations, and the real functions that TOSA lacks, written with those it has."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.arithmetic import is_negative, register_promoting
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.tosa import Tensor


def _series(x: Tensor, limit: float, coefficient: Callable[[int], float]) -> Tensor:
    """A power series, with as many terms as the dtype can tell apart for `abs(x) <= limit`."""
    count = next(n for n in range(1, 99) if abs(coefficient(n)) * limit**n < np.finfo(x.dtype).eps / 4)
    total = x * coefficient(count - 1) + coefficient(count - 2)
    for n in reversed(range(count - 2)):
        total = total * x + coefficient(n)
    return total


def _with_sign_of(x: Tensor, magnitude: Tensor) -> Tensor:
    return tosa.select(x < 0, -magnitude, magnitude)


def _round(x: Tensor) -> Tensor:
    """Ties go to the even neighbour."""
    below = tosa.floor(x)
    odd = below * 0.5 > tosa.floor(below * 0.5)
    return tosa.select((x - below > 0.5) | ((x - below >= 0.5) & odd), below + 1, below)


def _expm1(x: Tensor) -> Tensor:
    return tosa.select(abs(x) < 0.5, x * _series(x, 0.5, lambda n: 1 / math.factorial(n + 1)), tosa.exp(x) - 1)


def _log1p(x: Tensor) -> Tensor:
    """The second factor undoes the rounding of `1 + x`."""
    total = x + 1
    corrected = tosa.log(total) * tosa.select(abs(x) < 1, x / (total - 1), 1)
    return tosa.select(tosa.equal(total, 1), x, corrected)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Folded to an angle within π/8 of zero, where the series is short."""
    low, high = tosa.minimum(abs(y), abs(x)), tosa.maximum(abs(y), abs(x))
    ratio = tosa.select(tosa.equal(low, high), tosa.cast(high > 0, x.dtype), low / high)
    far = ratio > math.tan(math.pi / 8)
    t = tosa.select(far, (ratio - 1) / (ratio + 1), ratio)
    angle = t * _series(t * t, math.tan(math.pi / 8) ** 2, lambda n: (-1) ** n / (2 * n + 1))
    angle = tosa.select(far, angle + math.pi / 4, angle)
    angle = tosa.select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = tosa.select(is_negative(x), math.pi - angle, angle)
    return tosa.select(is_negative(y), -angle, angle)


def _sinh(x: Tensor) -> Tensor:
    grown = _expm1(abs(x))
    return _with_sign_of(x, (grown + tosa.select(grown > 1e18, 1, grown / (grown + 1))) * 0.5)


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    moderate = _log1p(size + size * size / (tosa.sqrt(size * size + 1) + 1))
    return _with_sign_of(x, tosa.select(size > 1e9, tosa.log(size) + math.log(2), moderate))


def _acosh(x: Tensor) -> Tensor:
    moderate = _log1p(x - 1 + tosa.sqrt(x - 1) * tosa.sqrt(x + 1))
    return tosa.select(x > 1e9, tosa.log(x) + math.log(2), moderate)


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _hardsigmoid(x: Tensor) -> Tensor:
    return tosa.clamp(x + 3, 0, 6) / 6


register_promoting(
    {
        "floor": _on_floats(tosa.floor),
        "ceil": _on_floats(tosa.ceil),
        "trunc": _on_floats(tosa.trunc),
        "round.default": _on_floats(_round),
        "reciprocal": tosa.reciprocal,
        "sqrt": tosa.sqrt,
        "rsqrt": tosa.rsqrt,
        "exp": tosa.exp,
        "exp2": lambda x: tosa.pow(2, x),
        "expm1": _expm1,
        "log": tosa.log,
        "log2": lambda x: tosa.log(x) / math.log(2),
        "log10": lambda x: tosa.log(x) / math.log(10),
        "log1p": _log1p,
        "erf": tosa.erf,
        "erfc": lambda x: 1 - tosa.erf(x),
        "sin": tosa.sin,
        "cos": tosa.cos,
        "tan": lambda x: tosa.sin(x) / tosa.cos(x),
        "asin": lambda x: _atan2(x, tosa.sqrt((1 - x) * (1 + x))),
        "acos": lambda x: _atan2(tosa.sqrt((1 - x) * (1 + x)), x),
        "atan": lambda x: _atan2(x, tosa.const(1, x.dtype)),
        "atan2": _atan2,
        "sinh": _sinh,
        "cosh": lambda x: (tosa.exp(x) + tosa.exp(-x)) * 0.5,
        "tanh": tosa.tanh,
        "asinh": _asinh,
        "acosh": _acosh,
        "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
        "sigmoid": tosa.sigmoid,
        "silu": lambda x: x * tosa.sigmoid(x),
        "hardsigmoid": _hardsigmoid,
        "hardswish": lambda x: x * _hardsigmoid(x),
        "leaky_relu": lambda x, slope: tosa.select(x > 0, x, x * slope),
    }
)


@lowers("round.decimals")
def round_to_decimals(call: Call, x: Tensor, *, decimals: int) -> Tensor:
    return _round(x * 10.0**decimals) * 10.0**-decimals


@lowers("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    return tosa.gelu(x, approximate=approximate == "tanh")
