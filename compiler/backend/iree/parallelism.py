"""Whether a model has enough work to pay for waking a second thread.

The figures are microseconds on a desktop core. Only their orders of magnitude matter.
"""

from __future__ import annotations

import math

from tosakit.compiler.tosa import Block, Op
from tosakit.compiler.tosa.core.module import Module

_HANDOVER = 35.0  # waking the workers, then the caller: once a call, and again for each loop condition
_BARRIER = 1.0
_MULTIPLY_ADDS = 35_000.0  # per microsecond
_WEIGHT_BYTES = 30_000.0
_ELEMENTS = 8_000.0
_ASSUMED_TRIPS = 16
_FREE = ("tosa.const", "tosa.const_shape", "tosa.reshape", "tosa.identity")


def gains_from_threads(module: Module) -> bool:
    return any(_saving(function) > _HANDOVER for function in module.functions)


def _saving(block: Block) -> float:
    """What two threads save over one."""
    return sum(map(_op_saving, block.ops))


def _op_saving(op: Op) -> float:
    if op.name == "tosa.while_loop":
        return _ASSUMED_TRIPS * (sum(map(_saving, op.regions)) - 2 * _HANDOVER)
    if op.name == "tosa.cond_if":
        return max(map(_saving, op.regions)) - _HANDOVER
    if op.name in _FREE or not op.results or not op.name.startswith("tosa."):
        return 0.0
    elements = math.prod(op.results[0].shape)
    depth = _products_per_element(op)
    if depth is None:  # most of these fuse into a neighbour, so they add no barrier
        return elements / _ELEMENTS / 2
    weight = op.operands[1]
    weight_bytes = math.prod(weight.shape) * weight.dtype.itemsize
    return max(elements * depth / _MULTIPLY_ADDS, weight_bytes / _WEIGHT_BYTES) / 2 - _BARRIER


def _products_per_element(op: Op) -> float | None:
    match op.name:
        case "tosa.conv2d" | "tosa.conv3d" | "tosa.transpose_conv2d":
            return math.prod(op.operands[1].shape[1:])
        case "tosa.depthwise_conv2d":  # bound by loads, at about a third of the peak
            return 3 * math.prod(op.operands[1].shape[:2])
        case "tosa.matmul":
            return op.operands[0].shape[-1]
    return None
