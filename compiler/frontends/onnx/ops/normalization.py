"""Normalizations. Their statistics are in float32 at least, whatever `stash_type` says."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.onnx.reading import dtype_of
from tosakit.compiler.frontends.onnx.registry import lowers
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.values import Value
from tosakit.compiler.lowerings import normalization, pooling
from tosakit.compiler.lowerings.convolution import channels_first, channels_last
from tosakit.compiler.lowerings.patches import Windows
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.emit import normalize_axis


def _from(axis: int, x: Tensor) -> range:
    return range(normalize_axis(axis, x.rank), x.rank)


@lowers("BatchNormalization")
def batch_norm(
    node: Node,
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    weight, bias, mean, variance = (tosa.cast(each, x.dtype) for each in parameters)
    if not training_mode and (node.opset >= 14 or not node.wants(1)):  # before that, its outputs told the mode
        rows = x if spatial and x.rank > 1 else x.reshape(x.shape[0], -1)
        return [normalization.batch_norm(rows, weight, bias, mean, variance, epsilon).reshape(x.shape)]
    axes = [0, *range(2, x.rank)]
    centre = tosa.mean(x, axes)
    spread = tosa.mean((x - normalization.per_channel(centre, x)) ** 2, axes)
    running = [old * momentum + new * (1 - momentum) for old, new in ((mean, centre), (variance, spread))]
    return [normalization.batch_norm(x, weight, bias, centre, spread, epsilon), *running]


@lowers("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return tosa.layer_norm(
        x, _from(2, x), normalization.per_channel(weight, x), normalization.per_channel(bias, x), epsilon
    )


@lowers("GroupNormalization")
def group_norm(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21 the weights are those of the groups."""
    weight, bias = (tosa.tile(each[:, None], [1, x.shape[1] // each.size]) for each in (weight, bias))
    return normalization.group_norm(x, num_groups, weight, bias, epsilon)


@lowers("LayerNormalization")
def layer_norm(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor | Value]:
    y = tosa.layer_norm(x, _from(axis, x), weight, bias, epsilon)
    if not node.wants(1) and not node.wants(2):
        return [y]
    mean = tosa.mean(x, _from(axis, x), keepdims=True)
    return [y, *(Value.of(each, dtype_of(stash_type)) for each in (mean, _inverse_rms(x - mean, axis, epsilon)))]


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return tosa.rsqrt(tosa.mean(x * x, _from(axis, x), keepdims=True) + epsilon)


@lowers("RMSNormalization", "SimplifiedLayerNormalization", like=1)
def rms_norm(
    node: Node, x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return tosa.cast(x * _inverse_rms(x, axis, epsilon), weight.dtype) * weight


@lowers("LpNormalization")
def lp_norm(node: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = tosa.reduce_sum(abs(x) ** p, axis, keepdims=True) ** (1 / p)
    return tosa.select(tosa.equal(norm, 0), 0, x / norm)


@lowers("LRN")
def local_response_norm(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    rows = channels_last(x).reshape(-1, 1, x.shape[1], 1)
    windows = Windows(rows.shape[1:3], rows.shape[1:3], (1, size), (1, 1), (1, 1), (0, (size - 1) // 2))
    means = pooling.avg_pool(rows * rows, windows, np.array([size]))
    return channels_first((rows * tosa.pow(means * alpha + bias, -beta)).reshape(channels_last(x).shape))
