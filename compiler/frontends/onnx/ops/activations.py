"""Activations, as ops and as the attributes of recurrent and fused ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.ops import real


def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return tosa.select(x < 0, real.expm1(x) * alpha, x)


def _softplus(x: Tensor) -> Tensor:
    return tosa.clamp(x, 0) + real.log1p(tosa.exp(-abs(x)))


ACTIVATIONS: dict[str, Any] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "Celu": lambda x, alpha=1.0: tosa.select(x < 0, real.expm1(x / alpha) * alpha, x),
    "Elu": _elu,
    "Gelu": lambda x, approximate="none": tosa.gelu(x, approximate={"none": False, "tanh": True}[approximate]),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: tosa.clamp(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * (tosa.clamp(x + 3, 0, 6) / 6),
    "LeakyRelu": lambda x, alpha=0.01: tosa.select(x > 0, x, x * alpha),
    "Mish": lambda x: x * tosa.tanh(_softplus(x)),
    "Relu": lambda x: tosa.clamp(x, 0),
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: tosa.tanh(x * beta) * alpha,
    "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: _elu(x, alpha) * gamma,
    "Sigmoid": lambda x: tosa.sigmoid(x),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (abs(x) + 1),
    "Swish": lambda x, alpha=1.0: x * tosa.sigmoid(x if alpha == 1 else x * alpha),
    "Tanh": lambda x: tosa.tanh(x),
    "ThresholdedRelu": lambda x, alpha=1.0: tosa.select(x > alpha, x, 0),
}


@lowers(*ACTIVATIONS)
def activation(node: Node, x: Tensor, **attributes: Any) -> Tensor:
    return ACTIVATIONS[node.operator.kind](x, **attributes)


@lowers("PRelu")
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    return tosa.select(x > 0, x, x * slope)


@lowers("Shrink")
def shrink(node: Node, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    y = x if x.dtype.kind == "f" else tosa.cast(x, np.float64)
    return tosa.select(y < -lambd, y + bias, tosa.select(y > lambd, y - bias, 0)).astype(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    rows = tosa.move_axis(x, axis, -1)
    hits = tosa.equal(tosa.argmax(rows, -1)[..., None], np.arange(rows.shape[-1]))
    return tosa.move_axis(tosa.cast(hits, x.dtype), -1, axis)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term of the sum is kept apart, so that a small loss keeps its digits."""
    shifted = x - tosa.reduce_max(x, axis, keepdims=True)
    is_peak = tosa.equal(shifted, 0)
    others = tosa.reduce_sum(tosa.select(is_peak, 0, tosa.exp(shifted)), axis, keepdims=True)
    return shifted - real.log1p(others + (tosa.reduce_sum(tosa.cast(is_peak, x.dtype), axis, keepdims=True) - 1))


@lowers("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node, x: Tensor, *, axis: int | None = None, opset: int | None = None) -> Tensor:
    """Before opset 13 it spans all the axes from `axis` on. `opset` is QLinearSoftmax's way to say which is meant."""
    functions: dict[str, Callable[[Tensor, int], Tensor]]
    functions = {"Softmax": tosa.softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}
    function = functions[node.operator.kind]
    if (opset or node.opset) >= 13:
        return function(x, -1 if axis is None else axis)
    axis = normalize_axis(1 if axis is None else axis, x.rank)
    return function(x.reshape(*x.shape[:axis], -1), -1).reshape(x.shape)
