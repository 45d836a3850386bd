"""Rules for arithmetic: what treats each position alone needs none, and what mixes them hides the unused ones first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import emit as emitting
from tosakit.compiler.tosa.core import sizes, traits
from tosakit.compiler.tosa.core.bounded import Axis, Bounded
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.length_rules import rule
from tosakit.compiler.tosa.core.sizes import VaryingSize
from tosakit.compiler.tosa.core.types import DType
from tosakit.compiler.tosa.lengths.axes import (
    aligned,
    axes_of,
    axis_of,
    compacted,
    data_of,
    filled,
    lowest,
    relaid,
    room_of,
    wrap,
)
from tosakit.compiler.tosa.lengths.values import computed, folded
from tosakit.compiler.tosa.ops import checks, extensions
from tosakit.runtime.base.errors import BuildError

_ELEMENTWISE_EXTENSIONS = ("bitcast", "remainder")


def identity_of(name: str, dtype: DType) -> float:
    if name in ("argmax", "reduce_max"):
        return lowest(dtype)
    if name == "reduce_min":
        return math.inf if dtype.kind == "f" else int(np.iinfo(dtype).max)
    return int(name in ("reduce_all", "reduce_product"))


@rule
def emit(name: str, operands: Sequence[Tensor], shape: Sequence[int], dtype: DType, **attrs: Any) -> Tensor:
    """The ops that the builder's functions hand over as they are."""
    if not any(isinstance(x, Bounded) for x in operands):
        result = folded(name, operands, tuple(map(int, shape)), dtype, attrs)
        return emitting.emit(name, list(map(computed, operands)), shape, dtype, **attrs) if result is None else result
    if name == "cast":
        return relaid(operands[0], lambda x: emitting.emit(name, [x], x.shape, dtype, **attrs), axes_of(operands[0]))
    if (full_name := f"tosa.{name}") in traits.ELEMENTWISE:
        count = len(operands) - len(traits.PARAMETERS.get(full_name, ()))
        arguments, axes = _broadcast(operands[:count])
        if name == "intdiv":  # which would trap on a zero that means nothing
            arguments[1] = tosa.select(tosa.equal(arguments[1], 0), 1, arguments[1])
        arguments += operands[count:]
    elif full_name in traits.REDUCTIONS or name == "argmax":
        x, position = operands[0], attrs["axis"]
        x = compacted(x, [position] if name == "argmax" else [])
        arguments, axes = [data_of(filled(x, position, identity_of(name, x.dtype)))], axes_of(x)
        axes[position : position + 1] = [] if name == "argmax" else [()]
    elif name == "matmul":
        arguments, axes = _factors(*operands)
    else:
        raise VaryingSize(*(size for x in operands for size in x.shape))
    return wrap(emitting.emit(name, arguments, list(map(room_of, axes)), dtype, **attrs), axes)


def _broadcast(operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Axis]]:
    """The data of operands of one rank, and the axes of their result."""
    operands, axes = list(operands), []
    for position in range(operands[0].rank):
        whole = [i for i, x in enumerate(operands) if axes_of(x)[position] and x.shape[position] != 1]
        whole = whole or [i for i, x in enumerate(operands) if axes_of(x)[position]]
        for i, x in zip(whole, aligned([operands[i] for i in whole], [position] * len(whole)), strict=True):
            operands[i] = x
        axes.append(axes_of(operands[whole[0]])[position] if whole else ())
    return list(map(data_of, operands)), axes


def _factors(a: Tensor, b: Tensor, a_zp: Tensor, b_zp: Tensor) -> tuple[list[Tensor], list[Axis]]:
    """Both sides are hidden along the depth, since zero times NaN is not zero."""
    a, b = aligned(aligned([a, b], [0, 0]), [2, 1])
    sizes.mark_mixed(a.shape[2])
    left, right = (
        data_of(x if all(extent.zeroed for extent in axes_of(x)[depth]) else filled(x, depth, zero))
        for x, depth, zero in ((a, 2, a_zp), (b, 1, b_zp))
    )
    return [left, right, a_zp, b_zp], [*axes_of(a)[:2], axes_of(b)[2]]


@rule
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """One select serves the maximum and the sum, which keeps the form that passes and kernels know."""
    axis, axes = normalize_axis(axis, x.rank), axes_of(x)
    axes = [
        tuple(extent._replace(zeroed=i == axis and sizes.low(x.shape[axis]) > 0) for extent in each)
        for i, each in enumerate(axes)
    ]
    return wrap(tosa.softmax(data_of(filled(x, axis, -math.inf)), axis), axes, keeps_zeros=True)


@rule
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    return wrap(tosa.log_softmax(data_of(filled(x, axis, -math.inf)), axis), axes_of(x))


@rule
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if not sizes.varies(low, high):
        return wrap(tosa.clamp(data_of(x), low, high), axes_of(x))
    x = x if low is None else tosa.maximum(x, low)
    return x if high is None else tosa.minimum(x, high)


@rule
def cumsum(x: Tensor, axis: int) -> Tensor:
    return causally(lambda data: extensions.cumsum(data, axis), x, axis)


def causally(function: Callable[[Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """A static `function` that keeps the shape, and in which a position of `axis` sees only earlier ones."""
    x = compacted(x, [axis := normalize_axis(axis, x.rank)])
    sizes.mark_mixed(x.shape[axis])
    return wrap(function(data_of(x)), axes_of(x))


@rule
def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The sort is stable, so an unused position comes after even the lowest value."""
    if not x.rank or not sizes.assume_at_most(0, k) or not sizes.assume_at_most(k, x.shape[-1]):
        raise BuildError(f"cannot take the {k} largest elements along the last axis of {x}")
    sizes.mark_mixed(k)
    data = data_of(filled(compacted(x, [x.rank - 1]), x.rank - 1, lowest(x.dtype)))
    room = min(sizes.high(k), data.shape[-1])
    values, positions = (wrap(y, [*axes_of(x)[:-1], axis_of(k, room)]) for y in extensions.top_k(data, room))
    return values, positions


@rule
def non_max_suppression(
    boxes: Tensor, scores: Tensor, iou_threshold: Tensor, decay: Tensor, count: int, per_class: int
) -> tuple[Tensor, ...]:
    """An unused box is out of the running."""
    sizes.mark_mixed(count)
    boxes, scores = aligned([compacted(boxes, [0]), compacted(scores, [0, 1])], [0, 1])
    boxes, scores = filled(boxes, 0, 0), filled(filled(scores, 0, -math.inf), 1, -math.inf)
    most = sizes.high(per_class) if per_class in (count, boxes.shape[0]) else int(per_class)
    results = extensions.non_max_suppression(
        data_of(boxes), data_of(scores), iou_threshold, decay, sizes.high(count), most
    )
    return tuple(wrap(y, [axis_of(count)]) for y in results)


@rule
def expect(conditions: Tensor, complaint: str) -> None:
    """A call fails if any item would, so a check keeps no batch from being split."""
    symbols = [symbol for symbol in sizes.symbols_in(*conditions.shape) if not symbol.is_mixed]
    if not checks.always_holds(data_of(conditions)):
        checks.expect(tosa.reduce_all(conditions), complaint)
    for symbol in symbols:
        symbol.is_mixed = False


@rule
def custom(
    name: str, inputs: Sequence[Tensor], results: Sequence[tuple[Sequence[int], DTypeLike]], **options: Any
) -> list[Tensor]:
    if name == "require":
        arguments, axes = [inputs[0], data_of(inputs[1])], axes_of(inputs[1])
    elif name in _ELEMENTWISE_EXTENSIONS:
        arguments, axes = _broadcast(inputs)
    else:
        shapes = [*(x.shape for x in inputs), *(shape for shape, _ in results)]
        raise VaryingSize(*(size for shape in shapes for size in shape))
    return [wrap(tosa.custom(name, arguments, [(list(map(room_of, axes)), results[0][1])], **options)[0], axes)]
