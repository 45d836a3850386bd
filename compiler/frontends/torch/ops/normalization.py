"""Softmax and the normalizations. torch's decompositions cover training and the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings import normalization
from tosakit.compiler.tosa import Tensor


@lowers("softmax.int", "_softmax")
def softmax(call: Call, x: Tensor, axis: int, result_dtype: Any) -> Tensor:
    return tosa.softmax(call.promote(x if x.rank else x[None]), axis)


@lowers("log_softmax.int", "_log_softmax")
def log_softmax(call: Call, x: Tensor, axis: int, result_dtype: Any) -> Tensor:
    return tosa.log_softmax(call.promote(x if x.rank else x[None]), axis)


@lowers("layer_norm")
def layer_norm(
    call: Call, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float, _: bool
) -> Tensor:
    return tosa.layer_norm(x, range(-len(shape), 0), weight, bias, epsilon)


@lowers("native_layer_norm")
def layer_norm_with_statistics(call: Call, x: Tensor, shape: Sequence[int], *rest: Any) -> list[Tensor]:
    axes = range(-len(shape), 0)
    mean = tosa.mean(x, axes, keepdims=True)
    centred = x - mean
    return [tosa.layer_norm(x, axes, *rest), mean, tosa.rsqrt(tosa.mean(centred * centred, axes) + rest[-1])]


@lowers("group_norm")
def group_norm(
    call: Call, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float, _: bool
) -> Tensor:
    return normalization.group_norm(x, groups, weight, bias, epsilon)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(call: Call, *operands: Any) -> Tensor:
    x, weight, bias, mean, variance, _momentum, epsilon = operands
    return normalization.batch_norm(x, weight, bias, mean, variance, epsilon)
