"""Ops that write or accumulate at positions given by a tensor."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, check_shape, require, size_in
from tosakit.compiler.frontends.tflite.ops.gathering import check_coordinates, flat_positions
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import flip_unsigned
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.bounded import SizeTensor
from tosakit.compiler.tosa.ops import checks, extensions
from tosakit.compiler.tosa.ops.elementwise import widened
from tosakit.compiler.tosa.ops.extensions import Combiner

_SEGMENT_COMBINERS: dict[str, Combiner] = {
    "UNSORTED_SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


def scatter_at(x: Tensor, coordinates: Tensor, updates: Tensor, combiner: Combiner) -> Tensor:
    """`coordinates` `[W, D]` address the first D axes of `x`. An update out of range is dropped."""
    count, depth = coordinates.shape
    require(depth <= x.rank and coordinates.dtype.kind == "i", f"{coordinates} are not coordinates in {x}")
    extents, inner = x.shape[:depth], math.prod(x.shape[depth:])
    inside = tosa.reduce_all(
        (coordinates >= 0) & (widened(coordinates) < tosa.const(extents, widened(coordinates).dtype)), 1
    )
    rows = tosa.select(inside, flat_positions(coordinates, extents), -1)
    flat = extensions.scatter_reduce(
        x.reshape(math.prod(extents), inner), rows, updates.reshape(count, inner), combiner
    )
    return flat.reshape(x.shape)


@lowering("SCATTER_ND")
def scatter_nd(node: Node) -> Tensor:
    indices, updates = node.input(0, kinds="i"), node.input(1)
    bits = flip_unsigned if updates.info.type == "uint8" else lambda x: x
    zeros = tosa.full(node.shape(2), 0, updates.dtype)
    coordinates = indices.reshape(math.prod(indices.shape[:-1]), -1)
    check_coordinates(coordinates, zeros.shape[: coordinates.shape[1]])
    return bits(scatter_at(zeros, coordinates, bits(updates), "add"))


@lowering("SPARSE_TO_DENSE", ignores=["validate_indices"])
def sparse_to_dense(node: Node) -> Tensor:
    shape = node.shape(1)
    coordinates = node.input(0, kinds="i").reshape(-1, len(shape))
    check_coordinates(coordinates, shape)
    background = tosa.broadcast_to(node.input(3).reshape(()), shape)
    return scatter_at(background, coordinates, tosa.broadcast_to(node.input(2), coordinates.shape[:1]), "replace")


def _reduce_segments(x: Tensor, ids: Tensor, count: int, combiner: Combiner) -> Tensor:
    require(x.dtype.kind != "b", "it cannot combine bools")
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combiner]
    return scatter_at(tosa.full((count, *x.shape[ids.rank :]), neutral, x.dtype), ids.reshape(-1, 1), x, combiner)


@lowering(*_SEGMENT_COMBINERS, note="a negative id drops its row")
def unsorted_segments(node: Node) -> Tensor:
    (count,) = node.shape(2, 1)
    x, ids = node.input(0), node.input(1, kinds="i")
    require(x.shape[: ids.rank] == ids.shape, f"{ids} are not ids for the rows of {x}")
    checks.expect(widened(ids) < count, f"a segment id is {count} or more")
    if node.name == "UNSORTED_SEGMENT_PROD" and isinstance(x, SizeTensor) and ids.constant is not None:
        # This is how the converter merges the axes of an einsum whose sizes are open.
        return tosa.const([math.prod(x.contents[ids.constant == segment]) for segment in range(count)], x.dtype)
    return _reduce_segments(x, ids, count, _SEGMENT_COMBINERS[node.name])


@lowering("SEGMENT_SUM", note="ids that are computed must be below the number of rows")
def segment_sum(node: Node) -> Tensor:
    ids = node.input(1, 1, kinds="i")
    checks.expect((ids >= 0) & (ids >= tosa.pad(ids, [(1, -1)])), "its segment ids are not sorted from 0")
    count = size_in(ids[-1] + 1, ids.size)
    check_shape([count])
    return _reduce_segments(node.input(0), ids, count, "add")


@lowering("CUMSUM")
def cumsum(node: Node) -> Tensor:
    x: Tensor = node.input(0)
    axis, backwards = node.axis(1, x.rank), node.options.reverse
    x = tosa.reverse(x, axis) if backwards else x
    if node.options.exclusive:
        x = tosa.pad(x, [(1, -1) if i == axis else (0, 0) for i in range(x.rank)])
    sums = extensions.cumsum(x, axis)
    return tosa.reverse(sums, axis) if backwards else sums
