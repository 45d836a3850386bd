"""Ops that read at positions given by a tensor. As in LiteRT, a position out of range fails the call."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, require, size_in
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import flip_unsigned
from tosakit.compiler.frontends.tflite.weights import integer_weights, is_mislabelled
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.ops import checks, extensions
from tosakit.compiler.tosa.patterns.compact import in_blocks
from tosakit.runtime.base.errors import FileError, UnsupportedError


def check_coordinates(coordinates: Tensor, extents: Sequence[int]) -> None:
    """Fail the call unless they lie within the extents. Of several extents, each has a place on the last axis."""
    for axis, extent in enumerate(extents if coordinates.size else ()):
        indices = coordinates if len(extents) == 1 else coordinates[..., axis]
        if indices.constant is not None and (
            indices.constant.min() < 0 or indices.constant.max() >= sizes.high(extent)
        ):
            raise FileError(f"its constant indices are out of range for {extent} elements")
        checks.positions(indices, extent)


def _take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    known = indices.constant
    if known is None or not known.size or (np.diff(known.reshape(-1)) != 1).any():
        return tosa.take(x, indices, axis)
    run = tosa.narrow(x, axis, int(known.flat[0]), known.size)
    return run.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@lowering("GATHER", types="moved")
def gather(node: Node) -> Tensor:
    x, indices = node.input(0), node.input(1, kinds="i")
    axis, shared = normalize_axis(node.options.axis, x.rank), node.options.batch_dims
    shared += indices.rank * (shared < 0)
    check_coordinates(indices, [x.shape[axis]])
    if not shared:
        return _take(x, indices, axis)
    if not 0 < shared <= axis or x.shape[:shared] != indices.shape[:shared]:
        raise FileError(f"{x} and {indices} do not share {shared} leading axes")
    require(x.size and indices.size, "it cannot gather from or into an empty batch")
    batch, between = math.prod(x.shape[:shared]), math.prod(x.shape[shared:axis])
    rows = tosa.broadcast_to(indices.reshape(batch, 1, -1), (batch, between, indices.size // batch))
    picked = tosa.gather(x.reshape(batch * between, x.shape[axis], -1), rows.reshape(batch * between, -1))
    return picked.reshape(x.shape[:axis] + indices.shape[shared:] + x.shape[axis + 1 :])


def flat_positions(coordinates: Tensor, extents: tuple[int, ...]) -> Tensor:
    """From coordinates on the last axis, each within its extent, to int32 positions in row-major order."""
    strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    return tosa.reduce_sum(tosa.cast(coordinates, np.int32) * tosa.const(strides, np.int32), -1)


@lowering("GATHER_ND", types="moved")
def gather_nd(node: Node) -> Tensor:
    x, indices = node.input(0), node.input(1, kinds="i")
    require(indices.rank and indices.shape[-1] <= x.rank, f"{indices} are not coordinates in {x}")
    extents, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    check_coordinates(indices, extents)
    return _take(x.reshape(math.prod(extents), *rest), flat_positions(indices, extents), 0)


@lowering("EMBEDDING_LOOKUP", note="a quantized table stays quantized")
def embedding_lookup(node: Node) -> Tensor:
    ids, table = node.input(0, kinds="i"), node.rows(1)
    check_coordinates(ids, table.shape[:1])
    quantization = table.quantization
    if node.output.dtype.kind != "f" or table.dtype.kind == "f":
        return tosa.cast(_take(table, ids, 0), node.output.dtype)
    if quantization is None or (quantization.per_channel and quantization.axis):
        raise UnsupportedError("a quantized table needs one scale, or scales for each row")
    if not quantization.blocks and (quantization.zero_points != table.info.raw_zero).any():
        raise UnsupportedError("a quantized table must have zero points of 0")
    rows = _take(integer_weights(table), ids, 0)
    y = tosa.cast(flip_unsigned(rows) if is_mislabelled(table) else rows, np.float32)
    scales, zero_points = quantization.parts(table.rank)
    if quantization.blocks and zero_points.any():
        y = tosa.sub(*_beside_its_blocks(y, zero_points, ids, table.shape)).reshape(rows.shape)
    return tosa.cast(tosa.mul(*_beside_its_blocks(y, scales, ids, table.shape)).reshape(rows.shape), node.output.dtype)


def _beside_its_blocks(rows: Tensor, part: Array, ids: Tensor, table: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Rows of a table, and their own scales or zero points, in shapes that broadcast."""
    split, spread = in_blocks(table[1:], part.shape[1:])
    if len(part) == 1:
        return rows.reshape(*ids.shape, *split), tosa.const(part.reshape(spread))
    each_row = part.repeat(table[0] // len(part), 0).reshape(-1, *spread)
    return rows.reshape(*ids.shape, *split), tosa.take(each_row, ids)


@lowering("HASHTABLE_LOOKUP")
def hashtable_lookup(node: Node) -> list[Tensor]:
    wanted, keys, values = node.input(0), node.input(1), node.input(2)
    matches = tosa.equal(wanted.reshape(-1, 1), keys)
    found = tosa.reduce_any(matches, 1)
    rows = tosa.take(values, tosa.argmax(tosa.cast(matches, np.int8), 1))
    rows = tosa.select(found.reshape(-1, *[1] * (values.rank - 1)), rows, node.output.raw_zero)
    return [rows, flip_unsigned(tosa.cast(found, np.int8))]


@lowering("TOPK_V2")
def top_k(node: Node) -> list[Tensor]:
    x, k = node.rows(0), node.input(1, kinds="i")
    require(k.size == 1, f"its k must be one number, not {k}")
    values, positions = extensions.top_k(x, size_in(k, x.shape[-1]))
    return [values, tosa.cast(positions, node.outputs[-1].dtype if node.outputs else np.int32)]


@lowering("WHERE", types="moved", note="the output comes back at its true size")
def where(node: Node) -> Tensor:
    x = node.rows(0)
    mask = x if x.dtype.kind == "b" else ~tosa.equal(x, x.info.raw_zero)
    return tosa.cast(lengths.nonzero(mask), node.output.dtype)


@lowering("UNIQUE", ignores=["idx_out_type"], note="the output comes back at its true size")
def unique(node: Node) -> list[Tensor]:
    """In the order in which they first appear."""
    x = node.input(0, 1, kinds="if")
    groups = lengths.unique(x, extensions.top_k(x, x.size)[1])
    firsts = tosa.take(groups.first, groups.inverse)
    is_first = tosa.equal(firsts, tosa.arange(x.size))
    positions = tosa.take(extensions.cumsum(tosa.cast(is_first, np.int32), 0) - 1, firsts)
    return [lengths.compress(x, is_first), tosa.cast(positions, node.outputs[-1].dtype)]


@lowering("SELECT", "SELECT_V2", types="moved")
def select(node: Node) -> Tensor:
    condition: Tensor = node.input(0)
    if node.name == "SELECT" and condition.rank == 1:  # it chooses whole rows
        condition = condition.reshape(-1, *[1] * (node.input(1).rank - 1))
    chosen = tosa.select(condition, node.input(1), node.input(2))
    keeps_recorded_shape = chosen.size == 1 and set(node.output.shape) <= {1}  # as LiteRT does
    return chosen.reshape(node.output.shape) if keeps_recorded_shape else chosen
