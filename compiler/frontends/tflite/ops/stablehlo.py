"""The StableHLO ops that converters leave in a .tflite when no older builtin fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.ops.gathering import flat_positions
from tosakit.compiler.frontends.tflite.ops.padding import pad_with, spread
from tosakit.compiler.frontends.tflite.ops.scattering import scatter_at
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops.extensions import Combiner
from tosakit.compiler.tosa.ops.reduction import Reduction
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError

_COMBINERS: dict[str, Combiner] = {
    "STABLEHLO_ADD": "add",
    "STABLEHLO_MULTIPLY": "mul",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_AND": "min",
    "STABLEHLO_OR": "max",
    "ADD": "add",
    "MUL": "mul",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "LOGICAL_AND": "min",
    "LOGICAL_OR": "max",
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": tosa.add,
    "mul": tosa.mul,
    "max": tosa.maximum,
    "min": tosa.minimum,
}
_REDUCTIONS: dict[str, Reduction] = {
    "add": tosa.reduce_sum,
    "mul": tosa.reduce_product,
    "max": tosa.reduce_max,
    "min": tosa.reduce_min,
}
_WINDOW_FUNCTIONS: dict[int, Combiner] = {
    schema.ReduceWindowFunction.ADD: "add",
    schema.ReduceWindowFunction.MUL: "mul",
    schema.ReduceWindowFunction.MAXIMUM: "max",
    schema.ReduceWindowFunction.MINIMUM: "min",
    schema.ReduceWindowFunction.ALL: "min",
    schema.ReduceWindowFunction.ANY: "max",
}


def _require_plain(node: Node, combiner: str) -> None:
    """Sums and products of stored values mean nothing once those are offset or scaled."""
    info = node.input(0).info
    if combiner in ("add", "mul") and (info.type == "uint8" or info.quantization is not None):
        raise UnsupportedError("uint8 and quantized tensors are not supported here")


@lowering("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
def arithmetic(node: Node) -> Tensor:
    _require_plain(node, _COMBINERS[node.name])
    return _BINARY[_COMBINERS[node.name]](node.input(0), node.input(1))


@lowering("STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT")
def bitwise(node: Node) -> Tensor:
    a, b = node.input(0), node.input(1)
    if a.info.type == "uint8":
        raise UnsupportedError("uint8 tensors are not supported here")
    if node.name == "STABLEHLO_AND":
        return a & b
    width = 8 * a.dtype.itemsize
    return tosa.select((b >= 0) & (b < width), a << (b & width - 1), 0)


def _combiner(node: Node, subgraph: int) -> Combiner:
    """What a region of two scalars computes."""
    region = node.scope.subgraph(subgraph)
    if not region.operators and region.outputs == region.inputs[1:]:
        return "replace"
    match region.operators:
        case [op] if op.name in _COMBINERS and {*op.inputs} == {*region.inputs} and op.outputs == region.outputs:
            is_logical = op.name.endswith(("AND", "OR"))
            if not getattr(op.options, "fusedActivationFunction", 0) and (not is_logical or node.output.type == "bool"):
                _require_plain(node, _COMBINERS[op.name])
                return _COMBINERS[op.name]
    raise UnsupportedError("its region must be one sum, product, maximum or minimum of its two arguments")


def _require_axes(axes: Sequence[int], rank: int) -> None:
    require(len(set(axes).intersection(range(rank))) == len(axes), f"{list(axes)} are not distinct axes of {rank}")


def _starts(indices: Tensor, vector_axis: int, axes: Sequence[int], rank: int) -> tuple[Tensor, tuple[int, ...]]:
    """The corner of each window as `[windows, rank]`, and the shape in which the windows are arranged."""
    require(indices.dtype.kind == "i" and indices.size, f"{indices} cannot be positions")
    _require_axes(axes, rank)
    vectors = indices[..., None] if vector_axis == indices.rank else tosa.move_axis(indices, vector_axis, -1)
    flat = vectors.reshape(-1, len(axes))
    zeros = tosa.full((flat.shape[0], 1), 0, flat.dtype)
    columns = [tosa.narrow(flat, 1, list(axes).index(axis), 1) if axis in axes else zeros for axis in range(rank)]
    return tosa.concat(columns, 1), vectors.shape[:-1]


def _coordinates(starts: Tensor, window: Sequence[int], whole: Sequence[int], moving: Sequence[int]) -> Tensor:
    """`[windows, rows of a window, D]`. The axes after the first D are taken whole, and so make up a row."""
    require(
        all(0 < size <= extent for size, extent in zip(window, whole, strict=True)),
        f"a window of {list(window)} does not fit {list(whole)}",
    )
    depth = 1 + max([axis for axis, size in enumerate(window) if size != whole[axis] or axis in moving], default=0)
    limits.check_table(math.prod(window[:depth]))
    return starts[:, None, :depth] + np.indices(window[:depth]).reshape(depth, -1).T


def _window_order(window_axes: Sequence[int], rank: int) -> list[int]:
    _require_axes(window_axes, rank)
    return [axis for axis in range(rank) if axis not in window_axes] + list(window_axes)


@lowering("STABLEHLO_GATHER", ignores=["indices_are_sorted"], types="moved")
def gather(node: Node) -> Tensor:
    x, options = node.rows(0), node.options
    window, collapsed = node.listed("slice_sizes", x.rank), options.collapsed_slice_dims or []
    starts, arrangement = _starts(node.input(1), options.index_vector_dim, options.start_index_map or [], x.rank)
    coordinates = _coordinates(tosa.minimum(tosa.clamp(starts, 0), np.subtract(x.shape, window)), window, x.shape, [])
    extents = x.shape[: coordinates.shape[-1]]
    rows = tosa.take(x.reshape(math.prod(extents), -1), flat_positions(coordinates, extents))
    windows = rows.reshape([*arrangement, *(size for axis, size in enumerate(window) if axis not in collapsed)])
    return windows.transpose(np.argsort(_window_order(options.offset_dims or [], windows.rank)).tolist())


@lowering("STABLEHLO_SCATTER", ignores=["indices_are_sorted", "unique_indices"])
def scatter(node: Node) -> Tensor:
    x, updates, options = node.rows(0), node.input(2), node.options
    moving, window_axes = options.scatter_dims_to_operand_dims or [], options.update_window_dims or []
    inserted = options.inserted_window_dims or []
    _require_axes(window_axes, updates.rank)
    _require_axes(inserted, x.rank)
    require(len(window_axes) + len(inserted) == x.rank, f"its window does not have the axes of {x}")
    sizes = [updates.shape[axis] for axis in window_axes]
    window = [1 if axis in inserted else sizes.pop(0) for axis in range(x.rank)]
    starts, _ = _starts(node.input(1), options.index_vector_dim, moving, x.rank)
    coordinates = _coordinates(starts, window, x.shape, moving)
    windows = updates.transpose(_window_order(window_axes, updates.rank))
    combiner = _combiner(node, options.update_computation_subgraph_index)
    return scatter_at(x, coordinates.reshape(-1, coordinates.shape[-1]), windows, combiner)


def _reduce_windows(
    x: Tensor, initial: Tensor, combiner: str, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """These reductions do not depend on the order of their terms, so one axis can be done after another."""
    require(min([*sizes, *strides, *dilations], default=1) > 0, "its window, strides and dilations must be positive")
    require(combiner in _REDUCTIONS, "its region must combine its two arguments")
    y = tosa.cast(x, np.int8) if x.dtype.kind == "b" else x
    for axis, (extent, size, stride, dilation) in enumerate(zip(x.shape, sizes, strides, dilations, strict=True)):
        corners = range(0, extent - (size - 1) * dilation, stride)
        limits.check_table(max(len(corners), 1) * size)
        dilation = min(dilation, extent)  # any more leaves no window
        if (size, stride) != (1, 1):
            taps = np.array(corners, np.int32)[:, None] + np.arange(size, dtype=np.int32) * dilation
            y = _REDUCTIONS[combiner](tosa.take(y, taps, axis), axis + 1)
    return _BINARY[combiner](tosa.cast(y, x.dtype), initial.reshape(()))


@lowering("STABLEHLO_REDUCE_WINDOW")
def stablehlo_reduce_window(node: Node) -> Tensor:
    x, initial, options = node.input(0), node.input(1), node.options
    dilated = spread(x, [factor - 1 for factor in node.listed("base_dilations", x.rank, 1)], initial)
    padded = pad_with(dilated, np.reshape(node.listed("padding", 2 * x.rank, 0), (-1, 2)).tolist(), initial)
    window = (node.listed(f"window_{name}", x.rank, 1) for name in ("dimensions", "strides", "dilations"))
    return _reduce_windows(padded, initial, _combiner(node, options.body_subgraph_index), *window)


@lowering("REDUCE_WINDOW")
def reduce_window(node: Node) -> Tensor:
    require(node.options.reduce_function in _WINDOW_FUNCTIONS, "it has no known reduce_function")
    combiner = _WINDOW_FUNCTIONS[node.options.reduce_function]
    _require_plain(node, combiner)
    window = (node.ints(i, what, node.input(0).rank) for i, what in enumerate(("window", "strides", "dilations"), 2))
    return _reduce_windows(node.input(0), node.input(1), combiner, *window)
