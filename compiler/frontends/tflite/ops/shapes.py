"""Ops that change only a tensor's shape, or report it."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, broadcast
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.runtime.base.errors import FileError


@lowering("RESHAPE", ignores=["new_shape"], types="moved")
def reshape(node: Node) -> Tensor:
    x, listed = node.input(0), node.optional(1)
    if listed is not None and listed.rank == 1:
        shape = node.ints(1, "shape")
    else:
        shape = node.options.new_shape or []
        shape = [] if shape == [0] and x.size else shape  # how old files spell a scalar
    if not x.size and -1 in shape:  # zeros on both sides cancel
        shape[shape.index(-1)] = _nonzero_product(x.shape) // -_nonzero_product(shape) if 0 in shape else 0
    return tosa.reshape(x, shape)


def _nonzero_product(shape: tuple[int, ...] | list[int]) -> int:
    return int(np.prod([size for size in shape if size]))


@lowering("SQUEEZE", types="moved")
def squeeze(node: Node) -> Tensor:
    x = node.input(0)
    named = {normalize_axis(axis, x.rank) for axis in node.options.squeeze_dims or []}
    if not named and any(sizes.varies(size) and sizes.low(size) <= 1 for size in x.shape):
        raise sizes.VaryingSize(*x.shape)  # the rank would vary
    if any(x.shape[axis] != 1 for axis in named):
        raise FileError(f"it cannot drop the axes {sorted(named)} of {x}")
    return x.reshape([size for axis, size in enumerate(x.shape) if (axis not in named if named else size != 1)])


@lowering("EXPAND_DIMS", types="moved")
def expand_dims(node: Node) -> Tensor:
    (axis,) = node.ints(1, "axis", 1)
    return tosa.expand_dims(node.input(0), axis)


def _listed(shape: tuple[int, ...], node: Node) -> Tensor:
    return tosa.const(shape if sizes.varies(*shape) else np.array(shape, node.output.dtype), node.output.dtype)


@lowering("SHAPE", ignores=["out_type"], types="moved", note="evaluated at compile time")
def shape(node: Node) -> Tensor:
    return _listed(node.input(0).shape, node)


@lowering("RANK", types="moved", note="evaluated at compile time")
def rank(node: Node) -> Tensor:
    return tosa.const(node.input(0).rank, np.int32)


@lowering("BROADCAST_ARGS", note="evaluated at compile time")
def broadcast_args(node: Node) -> Tensor:
    shape = broadcast(node.shape(0), node.shape(1))
    return _listed(shape, node)


@lowering("DENSIFY", note="evaluated at compile time")
def densify(node: Node) -> Tensor:
    return node.input(0)  # the reader has already made it dense
