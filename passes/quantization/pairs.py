"""Putting layers between quantize and dequantize ops, and cancelling those that meet."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Module, Op, Tensor, decline, rewrite, tosa
from tosakit.passes.matching import made_by, uniform_value
from tosakit.passes.quantization.grids import (
    INT8,
    INT16,
    Array,
    DType,
    Grid,
    Quantized,
    dequantize,
    quantize,
    requantize,
)
from tosakit.passes.quantization.layer import Layer, is_float, is_marked, value_of
from tosakit.passes.quantization.products import Weighted


class Borders:
    """Builds the conversions as source ops of their own, so that a partition can part them from their layers."""

    def __init__(self, module: Module) -> None:
        self._indices = itertools.count(max((op.origin.index for op in module.walk()), default=0) + 1)

    def quantize(self, x: Tensor, grid: Grid, layer: str) -> Tensor:
        with self._source_op(layer, "QUANTIZE"):
            return _described(quantize(x, grid), grid)

    def dequantize(self, q: Tensor, grid: Grid, layer: str) -> Tensor:
        with self._source_op(layer, "DEQUANTIZE"):
            return dequantize(_described(q, grid), grid)

    def scale_sums(self, total: Tensor, units: Array, bias: Array, layer: str) -> Tensor:
        with self._source_op(layer, "DEQUANTIZE"):
            return tosa.cast(total, np.float32) * np.float32(units) + np.float32(bias)

    def receive(self, x: Tensor, grid: Grid, layer: str) -> None:
        """Change the type of an argument, or of what state, a loop or a branch gives. Its users get floats."""
        with redirecting(x) as use:
            x.mlir.set_type(types.tensor_type(x.shape, grid.dtype))
            use(self.dequantize(Tensor(x.mlir), grid, layer))

    @contextmanager
    def _source_op(self, layer: str, name: str) -> Iterator[None]:
        with tosa.Origin(layer, name, next(self._indices)).location():
            yield


def _described(q: Tensor, grid: Grid) -> Tensor:
    return q if grid.gains is not None or q.producer is None else q.quantized_as(grid.scale, grid.zero_point)


@contextmanager
def redirecting(x: Tensor) -> Iterator[Callable[[Tensor], None]]:
    """Build just after `x` is made, and name the tensor that its users so far take in its place."""
    uses = [(use.owner, use.operand_number) for use in x.mlir.uses]

    def use(y: Tensor) -> None:
        for user, position in uses:
            user.operands[position] = y.mlir

    with ir.InsertionPoint.after(op.mlir) if (op := x.producer) else ir.InsertionPoint.at_block_begin(x.mlir.owner):
        yield use


class Placement(NamedTuple):
    """The grids of a layer's activations and of its output, and the type of its constants.

    A layer with weights that has no `target` gives floats.
    """

    layer: Layer
    inputs: Mapping[Tensor, Grid]
    target: Grid | None
    dtype: DType


def lower(
    borders: Borders,
    placements: Sequence[Placement],
    result: Callable[[Layer, Op, Tensor], Tensor] = lambda layer, op, y: y,
) -> None:
    """Within a module pass. `result` may put something else in place of each layer's integer form."""

    def integer_form(placement: Placement, op: Op) -> Tensor:
        (layer, grids, target, dtype), name = placement, op.origin.layer
        inputs = [
            Quantized(borders.quantize(x, grids[x], name), grids[x]) if x in layer.activations else _constant(x, dtype)
            for x in layer.inputs
        ]
        with layer.ops[0].mlir.location if layer.is_product else op.mlir.location:
            if isinstance(layer, Weighted) and target is None:
                y = borders.scale_sums(*layer.lower_to_sums(*inputs), name).reshape(layer.output.shape)
                return result(layer, op, y)
            y = layer.lower(inputs, target or inputs[0].grid).reshape(layer.output.shape)
        return result(layer, op, borders.dequantize(y, target, name) if target else y)

    for placement in reversed(placements):  # so that each still finds the inputs that it knows
        rewrite(placement.layer.ops[-1], functools.partial(integer_form, placement))


def _constant(x: Tensor, dtype: DType) -> Quantized:
    value = value_of(x)
    grid = Grid.spanning(float(value.min()), float(value.max()), dtype)
    return Quantized(tosa.const(grid.integers(value)), grid)


def cancel_pairs(module: Module) -> None:
    for op in [op for op in module.walk() if op.name == "tosa.cast"]:
        rewrite(op, _cancel_pair)


def _cancel_pair(op: Op) -> Tensor:
    rounding = as_quantize(op)
    source = rounding and as_dequantized(rounding.x)
    if not rounding or not source:
        return decline("it does not quantize what was dequantized")
    return tosa.clamp(requantize(source, rounding.grid), rounding.low, rounding.high)


def rounds_computed_floats(module: Module) -> bool:
    """Whether it quantizes more than its inputs. Two right back ends may then round a value to different steps."""
    roundings = (as_quantize(op) for op in module.walk() if op.name == "tosa.cast" and is_float(op.operands[0]))
    return any(each and each.x.producer for each in roundings)


class Rounding(NamedTuple):
    x: Tensor
    grid: Grid
    low: float
    high: float


def as_quantize(op: Op) -> Rounding | None:
    """Ours is `cast((x + offset) * inverse)`, and PyTorch's `cast(clamp(cast(x * inverse) + zero_point))`."""
    if op.name != "tosa.cast" or op.result.dtype not in (INT8, INT16):
        return None
    if op.result.dtype == INT16 and is_float(op.operands[0]) and is_marked(op):
        return None  # only the rounding inside one of PyTorch's
    y, low, high = op.operands[0], -np.inf, np.inf
    if clamp := made_by(y, "tosa.clamp"):
        y, low, high = clamp.operands[0], clamp.attrs["min_val"], clamp.attrs["max_val"]
    y, high = _without(y, "tosa.minimum", high)
    y, low = _without(y, "tosa.maximum", low)
    y, zero_point = _without(y, "tosa.add", 0)
    while y.dtype.kind == "i" and (rounding := made_by(y, "tosa.cast")):
        y = rounding.operands[0]
    if not (scaled := _scaled(y)):
        return None
    x, inverse = scaled
    if (shift := made_by(x, "tosa.add")) and shift.origin == op.origin and shift.operands[1].constant is not None:
        steps = shift.operands[1].numpy().ravel() * inverse
        if zero_point or shift.operands[0].shape != x.shape or np.abs(steps - round(steps[0])).max() > 1e-3:
            return None
        x, zero_point = shift.operands[0], round(steps[0])
    grid = _grid(1 / inverse, zero_point, op.result.dtype)
    return Rounding(x, grid, low, high) if grid else None


def as_dequantized(x: Tensor) -> Quantized | None:
    """`(cast(q) - zero_point) * scale`. PyTorch subtracts in int32."""
    if not (scaled := _scaled(x)):
        return None
    q, zero_point = _without(scaled[0], "tosa.sub", 0)
    if (cast := made_by(q, "tosa.cast")) and cast.operands[0].dtype == np.int32 and not zero_point:
        q, zero_point = _without(cast.operands[0], "tosa.sub", 0)
    cast = made_by(q, "tosa.cast")
    if not cast or (q := cast.operands[0]).dtype not in (INT8, INT16) or compact.is_constant(q):
        return None
    grid = _grid(scaled[1], zero_point, q.dtype)
    return Quantized(q, grid) if grid else None


def _without(y: Tensor, name: str, default: float) -> tuple[Tensor, float]:
    """The operand of an op with a number, and that number."""
    op = made_by(y, name)
    number = uniform_value(op.operands[1]) if op and op.operands[0].shape == y.shape else None
    return (op.operands[0], float(number)) if op and number is not None else (y, default)


def _scaled(y: Tensor) -> tuple[Tensor, Array] | None:
    op = made_by(y, "tosa.mul")
    factor = op.operands[1].constant if op and is_float(y) and op.operands[0].shape == y.shape else None
    if not op or factor is None or (factor.size > 1 and factor.size != factor.shape[-1]) or not (factor > 0).all():
        return None
    return op.operands[0], factor.ravel().astype(np.float64)


def _grid(steps: Array, zero_point: float, dtype: DType) -> Grid | None:
    if zero_point not in (range(-128, 128) if dtype == INT8 else (0,)):
        return None
    scale = float(steps.max())
    return Grid(scale, int(zero_point), dtype, scale / steps if steps.size > 1 else None)
