"""Ops that reorder or repeat a tensor's elements."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, check_shape, require
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.base.errors import FileError


@lowering("TRANSPOSE", types="moved")
def transpose(node: Node) -> Tensor:
    return tosa.transpose(node.input(0), node.ints(1, "permutation"))


@lowering("REVERSE_V2", types="moved")
def reverse(node: Node) -> Tensor:
    x: Tensor = node.input(0)
    for axis in node.ints(1, "axes"):
        x = tosa.reverse(x, axis)
    return x


@lowering("REVERSE_SEQUENCE", types="moved")
def reverse_sequence(node: Node) -> Tensor:
    x, lengths = node.rows(0, 2), node.input(1, kinds="i").reshape(-1, 1)
    leading = [normalize_axis(axis, x.rank) for axis in (node.options.batch_dim, node.options.seq_dim)]
    order = leading + [axis for axis in range(x.rank) if axis not in leading]
    moved = x.transpose(order)
    checks.within(lengths, 0, moved.shape[1], "the length of a sequence")
    steps = tosa.cast(tosa.arange(moved.shape[1]), lengths.dtype)
    rows = tosa.select(steps < lengths, lengths - 1 - steps, steps)
    reversed_rows = tosa.gather(moved.reshape(*moved.shape[:2], -1), rows)
    return reversed_rows.reshape(moved.shape).transpose(np.argsort(order).tolist())


@lowering("TILE", types="moved")
def tile(node: Node) -> Tensor:
    return tosa.tile(node.input(0), node.ints(1, "multiples"))


@lowering("BROADCAST_TO", types="moved")
def broadcast_to(node: Node) -> Tensor:
    return tosa.broadcast_to(node.input(0), node.shape(1))


@lowering("SPACE_TO_DEPTH", types="moved")
def space_to_depth(node: Node) -> Tensor:
    x, block = node.input(0, 4), node.options.block_size
    require(block > 0, f"its block size {block} is not positive")
    batch, height, width, depth = x.shape
    blocks = x.reshape(batch * (height // block), block, width // block, block * depth)
    return blocks.transpose(0, 2, 1, 3).reshape(batch, height // block, width // block, -1)


@lowering("DEPTH_TO_SPACE", types="moved")
def depth_to_space(node: Node) -> Tensor:
    x, block = node.input(0, 4), node.options.block_size
    require(block > 0, f"its block size {block} is not positive")
    batch, height, width, depth = x.shape
    blocks = x.reshape(batch * height, width, block, depth // block)
    return blocks.transpose(0, 2, 1, 3).reshape(batch, height * block, width * block, -1)


def _blocks_and_margins(node: Node) -> tuple[list[int], list[list[int]]]:
    """The block's size on each spatial axis, and the padding or cropping on every axis."""
    blocks = node.ints(1, "block shape")
    require(0 < len(blocks) < node.rows(0).rank, f"it has blocks of {blocks} for {node.input(0)}")
    margins = node.ints(2, "margins", 2 * len(blocks))
    if min(blocks) < 1 or not all(sizes.assume_at_most(0, margin, "a margin is negative") for margin in margins):
        raise FileError(f"its blocks {blocks} or its margins {margins} are not valid")
    check_shape([*blocks, max(sizes.bounds(margins))])
    pairs = [margins[at : at + 2] for at in range(0, len(margins), 2)]
    return blocks, [[0, 0], *pairs, *[[0, 0]] * (node.input(0).rank - 1 - len(blocks))]


@lowering("SPACE_TO_BATCH_ND", types="moved")
def space_to_batch(node: Node) -> Tensor:
    blocks, margins = _blocks_and_margins(node)
    x, count = tosa.pad(node.input(0), margins, node.output.zero_point), len(blocks)
    counts, rest = [x.shape[1 + axis] // block for axis, block in enumerate(blocks)], x.shape[1 + count :]
    split = x.reshape(x.shape[0], *(n for pair in zip(counts, blocks, strict=True) for n in pair), math.prod(rest))
    last = 2 * count + 1
    return split.transpose(range(2, last, 2), 0, range(1, last, 2), last).reshape(-1, *counts, *rest)


@lowering("BATCH_TO_SPACE_ND", types="moved")
def batch_to_space(node: Node) -> Tensor:
    blocks, margins = _blocks_and_margins(node)
    x, count = node.input(0), len(blocks)
    counts, rest = x.shape[1 : 1 + count], x.shape[1 + count :]
    split = x.reshape(*blocks, -1, *counts, math.prod(rest))
    woven = split.transpose(count, *((count + 1 + axis, axis) for axis in range(count)), 2 * count + 1)
    merged = woven.reshape(-1, *(size * block for size, block in zip(counts, blocks, strict=True)), *rest)
    return tosa.pad(merged, [(-before, -after) for before, after in margins])
