"""Normalizations with a weight and a bias for each channel, on the second axis."""

from __future__ import annotations

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Tensor


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    y = tosa.layer_norm(x.reshape(x.shape[0], groups, -1), epsilon=epsilon).reshape(x.shape)
    y = y if weight is None else y * per_channel(weight, x)
    return y if bias is None else y + per_channel(bias, x)


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    scale = tosa.rsqrt(variance + epsilon)
    scale = scale if weight is None else scale * weight
    shift = -(mean * scale) if bias is None else bias - mean * scale
    return x * per_channel(scale, x) + per_channel(shift, x)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(1, -1, *[1] * (x.rank - 2))
