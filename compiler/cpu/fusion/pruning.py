"""Dropping the channels that an int8 convolution only multiplies by zero, from every layer that computes them.

Training leaves many: in MLPerf Tiny's visual wake words they are half the work. Floats keep theirs, as 0 × NaN is NaN.
"""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.cpu.codegen.value import I8
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.rewriting import Pattern
from tosakit.compiler.tosa.core.types import Array

_UNIT = 4  # channels stay a multiple of this, which kernels take at once

# For each op that keeps channels apart or makes them: its constant operands that have a channel axis, and that axis.
_CHANNEL_AXES: dict[str, dict[int, int]] = {
    "tosa.avg_pool2d": {},
    "tosa.clamp": {},
    "tosa.conv2d": {1: 0, 2: 0},
    "tosa.depthwise_conv2d": {1: 2, 2: 0},
    "tosa.max_pool2d": {},
    "tosa.rescale": {1: 0, 2: 0},
    "tosa.table": {},
}


def _without_unread_channels(op: Op) -> Tensor | None:
    x, weights_ohwi, bias, input_zp, weight_zp = op.operands
    if x.dtype != I8 or not _has_constant_parameters(op) or not (layers := _layers_behind(x)):
        return None
    is_read = (weights_ohwi.numpy() != weight_zp.numpy()).any((0, 1, 2))
    count = max(int(is_read.sum()), 1)
    kept = np.sort(np.argsort(~is_read, kind="stable")[: count + -count % _UNIT])
    if len(kept) == len(is_read):
        return None
    x = layers[0].operands[0]
    for layer in layers:
        with layer.mlir.location:
            x = tosa.rebuild(layer, [x, *_parameters(layer, kept)])
    return tosa.rebuild(op, [x, weights_ohwi.numpy()[..., kept], bias, input_zp, weight_zp])


def _has_constant_parameters(op: Op) -> bool:
    return all(x.constant is not None for x in op.operands[1:])


def _layers_behind(x: Tensor) -> list[Op]:
    """From the convolution that makes the channels of `x`, if nothing else sees them."""
    layers: list[Op] = []
    while (op := x.producer) and op.name in _CHANNEL_AXES and len(x.users) == 1 and _has_constant_parameters(op):
        layers.insert(0, op)
        if op.name == "tosa.conv2d":
            return layers if op.operands[0].dtype == I8 else []
        if (x := op.operands[0]).shape[-1] != op.result.shape[-1]:
            break
    return []


def _parameters(op: Op, kept: Array) -> list[Tensor | Array]:
    axes, parameters = _CHANNEL_AXES[op.name], list[Tensor | Array]()
    for position, x in enumerate(op.operands[1:], 1):
        is_by_channel = position in axes and x.shape[axes[position]] > 1
        parameters.append(x.numpy().take(kept, axes[position]) if is_by_channel else x)
    return parameters


PRUNING = Pattern(_without_unread_channels, ["tosa.conv2d"])
