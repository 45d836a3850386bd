"""Constants, shapes as tensors, and tensors that are made of a few numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.onnx.reading import dtype_of
from tosakit.compiler.frontends.onnx.registry import lowers
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, is_known, likely_distance, number, shape_in
from tosakit.compiler.frontends.onnx.values import Value, container, index
from tosakit.compiler.lowerings import integers
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import SizeTensor
from tosakit.compiler.tosa.core.types import Array, DType
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.runtime.base.errors import UnsupportedError


@lowers("Constant")
def constant(node: Node, **attribute: Any) -> Value:
    ((name, value),) = attribute.items()
    if "string" in name:
        raise UnsupportedError("tensors of strings are not supported; move that step out of the model")
    return Value.constant(np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None))


@lowers("Shape", takes="values")
def shape_of(node: Node, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return index(tosa.const(x.shape[start:end], np.int64))


@lowers("Size", takes="values")
def size_of(node: Node, x: Value) -> Value:
    return index(tosa.const(x.held.size, np.int64))


@lowers("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor, *, value: Array | None = None) -> Value:
    fill = Value.constant(np.zeros((), np.float32) if value is None else value.reshape(()))
    return fill.holding(tosa.broadcast_to(fill.elements, shape_in(shape)))


@lowers("EyeLike", takes="values")
def eye_like(node: Node, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    ones = tosa.equal(arange(rows)[:, None] + k, arange(columns))
    return Value.of(tosa.cast(ones, np.int32), x.dtype if dtype is None else dtype_of(dtype))


@lowers("Range")
def range_(node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, delta = start.reshape(()), delta.reshape(())
    return tosa.cast(arange(_count(node, start, limit.reshape(()), delta)), start.dtype) * delta + start


def _count(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> int:
    """torch casts a size to a float for a range of floats, so the size is looked for behind that cast."""
    source = node.scope.graph.producers.get(node.operator.inputs[1])
    size = node.scope.read(source.inputs[0]) if source and source.name == "Cast" else None
    end = size.numbers if isinstance(size, Value) and isinstance(size.held, SizeTensor) else limit
    if all(map(is_known, (start, end, delta))):
        first, last, step = (number(x, "range") for x in (start, end, delta))
        if start.dtype.kind == "f" and (not sizes.varies(last) or first % 1 or step % 1):
            return max(math.ceil((last - first) / step), 0)
        return sizes.maximum(-((sizes.integer(first) - last) // sizes.integer(step)), 0)
    if start.dtype.kind == "f":
        count = tosa.cast(tosa.ceil((limit - start) / delta), np.int64)
    else:
        is_unit = delta.constant is not None and delta.constant == 1
        count = limit - start if is_unit else -integers.flooring_divmod(start - limit, delta)[0]
    count, distance = tosa.clamp(count, 0), likely_distance(start, limit)
    if distance is not None and delta.constant is not None and delta.constant > 0:
        most = max(math.ceil(distance / delta.constant), 1)
        return lengths.size_from(count, most, int(most == 1))
    return lengths.size_from(count, node.bound(value_range(count)[1]))


@lowers("OneHot", takes="values")
def one_hot(node: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, positions = int(number(depth.numbers, "depth")), indices.numbers.astype(np.int64)
    positions = tosa.cast(tosa.clamp(tosa.select(positions < 0, positions + count, positions), -1, count), np.int32)
    hits = tosa.move_axis(tosa.equal(positions[..., None], arange(count)), -1, axis)
    return values.holding(tosa.select(hits, values.elements[1], values.elements[0]))


@lowers("Trilu", takes="values")
def trilu(node: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonals = tosa.cast(arange(x.shape[-1]) - arange(x.shape[-2])[:, None], np.int64)
    offset = tosa.const(0, np.int64) if k is None else k.numbers.reshape(())
    return x.holding(tosa.select(diagonals >= offset if upper else diagonals <= offset, x.elements, zero_of(x.dtype)))


def zero_of(dtype: DType) -> Tensor:
    """As an element."""
    return Value.constant(np.zeros((), container(dtype))).elements
