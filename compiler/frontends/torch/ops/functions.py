"""Rounding, activations, and the real functions that TOSA lacks, written with those it has."""

from __future__ import annotations

import math
from collections.abc import Callable

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.ops.arithmetic import register_promoting
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import real


def _erfc(x: Tensor) -> Tensor:
    """In the tail, `1 - erf(x)` has lost its digits, and Laplace's continued fraction is short."""
    start, terms = (2, 16) if x.dtype.itemsize <= 4 else (3, 40)
    tail = fraction = tosa.maximum(x, start)
    for k in range(terms, 0, -1):
        fraction = tail + tosa.reciprocal(fraction) * (k / 2)
    return tosa.select(x > start, tosa.exp(-(tail * tail)) / (fraction * math.sqrt(math.pi)), 1 - tosa.erf(x))


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _hardsigmoid(x: Tensor) -> Tensor:
    return tosa.clamp(x + 3, 0, 6) / 6


def _shrink_backward(cotangent: Tensor, x: Tensor, threshold: Tensor) -> Tensor:
    return tosa.select(abs(x) <= threshold, 0, cotangent)


register_promoting(
    {
        "floor": _on_floats(tosa.floor),
        "ceil": _on_floats(tosa.ceil),
        "trunc": _on_floats(tosa.trunc),
        "round.default": _on_floats(real.round_half_even),
        "reciprocal": tosa.reciprocal,
        "sqrt": tosa.sqrt,
        "rsqrt": tosa.rsqrt,
        "exp": tosa.exp,
        "exp2": lambda x: tosa.pow(2, x),
        "expm1": real.expm1,
        "log": tosa.log,
        "log2": lambda x: tosa.log(x) / math.log(2),
        "log10": lambda x: tosa.log(x) / math.log(10),
        "log1p": real.log1p,
        "erf": tosa.erf,
        "erfc": _erfc,
        "sin": tosa.sin,
        "cos": tosa.cos,
        "tan": real.tan,
        "asin": real.asin,
        "acos": real.acos,
        "atan": real.atan,
        "atan2": real.atan2,
        "angle": lambda x: tosa.select(real.is_nan(x), x, tosa.cast(x < 0, x.dtype) * math.pi),
        "sinh": real.sinh,
        "cosh": real.cosh,
        "tanh": tosa.tanh,
        "asinh": real.asinh,
        "acosh": real.acosh,
        "atanh": real.atanh,
        "sigmoid": tosa.sigmoid,
        "silu": lambda x: x * tosa.sigmoid(x),
        "hardsigmoid": _hardsigmoid,
        "hardswish": lambda x: x * _hardsigmoid(x),
        "hardshrink_backward": _shrink_backward,
        "softshrink_backward": _shrink_backward,
        "leaky_relu": lambda x, slope: tosa.select(x > 0, x, x * slope),
    }
)


@lowers("round.decimals")
def round_to_decimals(call: Call, x: Tensor, *, decimals: int) -> Tensor:
    return real.round_half_even(x * 10.0**decimals) * 10.0**-decimals


@lowers("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    return tosa.gelu(x, approximate=approximate == "tanh")
