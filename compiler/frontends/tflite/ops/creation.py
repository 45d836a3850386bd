"""Ops that make a tensor from a few numbers, or from a smaller one."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, require, size_in
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.symbolic import sums
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError, UnsupportedError


@lowering("FILL", types="moved")
def fill(node: Node) -> Tensor:
    return tosa.broadcast_to(node.input(1).reshape(()), node.shape(0, node.input(0).size))


@lowering("ZEROS_LIKE")
def zeros_like(node: Node) -> Tensor:
    return tosa.full(node.input(0).shape, node.output.raw_zero, node.output.dtype)


@lowering("RANGE", note="of floats, the number of elements must be known at compile time")
def range_(node: Node) -> Tensor:
    start, limit, delta = (node.input(position, kinds="if").reshape(()) for position in range(3))
    span = (limit - start).constant if start.constant is not None and limit.constant is not None else None
    if span is None and start.dtype.kind == "i" and delta.constant is not None and (stride := delta.constant.item()):
        if (known := (sums(limit)[0] - sums(start)[0]).known) is None:
            known = size_in(limit - start if stride > 0 else start - limit) * (1 if stride > 0 else -1)
        if sizes.varies(known):
            require(sizes.assume_at_most(0, known * stride), f"steps of {stride} never cover a distance of {known}")
            return start + tosa.cast(tosa.arange(-(-known // stride)), start.dtype) * stride
        span = np.array(known)
    if span is None or delta.constant is None:
        raise UnsupportedError(
            "its number of elements is not known at compile time; count in integers, by a fixed step"
        )
    step = delta.constant
    if not np.isfinite(span / step) or np.sign(span) == -np.sign(step):
        raise FileError(f"steps of {step} never cover a distance of {span}")
    count = math.ceil(span / step)
    limits.check_table(count)
    if start.constant is None:
        return start + np.arange(count) * step
    steps = np.concatenate([start.constant.reshape(1), np.full(count, step)])
    return tosa.const(np.cumsum(steps, dtype=start.dtype)[:count])  # floats gather rounding errors as in LiteRT


@lowering("ONE_HOT")
def one_hot(node: Node) -> Tensor:
    indices, (depth,) = node.input(0), node.shape(1, 1)
    limits.check_table(sizes.high(depth))
    axis = normalize_axis(node.options.axis, indices.rank + 1)
    classes = tosa.cast(tosa.arange(depth), np.result_type(indices.dtype, np.int32)).reshape(
        -1, *[1] * (indices.rank - axis)
    )
    is_hot = tosa.equal(tosa.cast(tosa.expand_dims(indices, axis), classes.dtype), classes)
    return tosa.select(is_hot, node.input(2).reshape(()), node.input(3).reshape(()))


def _on_diagonal(rows: int, columns: int) -> Tensor:
    return tosa.equal(tosa.arange(rows)[:, None], tosa.arange(columns))


@lowering("MATRIX_DIAG")
def matrix_diag(node: Node) -> Tensor:
    diagonal = node.rows(0)
    return tosa.select(_on_diagonal(diagonal.shape[-1], diagonal.shape[-1]), diagonal[..., None], node.output.raw_zero)


@lowering("MATRIX_SET_DIAG")
def matrix_set_diag(node: Node) -> Tensor:
    x, diagonal = node.rows(0, 2), node.rows(1)
    rows, columns = x.shape[-2:]
    by_row = tosa.pad(diagonal, [(0, 0)] * (diagonal.rank - 1) + [(0, rows - diagonal.shape[-1])])
    return tosa.select(_on_diagonal(rows, columns), by_row[..., None], x)


@lowering("BUCKETIZE")
def bucketize(node: Node) -> Tensor:
    x: Tensor = node.input(0)
    boundaries = node.options.boundaries
    if not boundaries:
        return tosa.full(x.shape, 0, np.int32)
    x = x if x.dtype.kind == "f" else tosa.cast(x, np.float32)
    return tosa.reduce_sum(tosa.cast(~(x[..., None] < np.array(boundaries)), np.int32), -1)
