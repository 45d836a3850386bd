"""Ops that move, choose or average elements, and so need one grid for all their tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import uniform_value
from tosakit.passes.quantization.grids import INT8, INT16, INT32, Grid, Quantized, onto, requantize, rescale
from tosakit.passes.quantization.layer import Layer, is_float, value_of

_MOVES = tuple(f"tosa.{name}" for name in ["gather", "identity", "reshape", "reverse", "slice", "tile", "transpose"])
_CHOICES = ("tosa.argmax", "tosa.max_pool2d", "tosa.reduce_max", "tosa.reduce_min")
_JOINS = ("tosa.concat", "tosa.maximum", "tosa.minimum", "tosa.scatter", "tosa.select")


class Move(Layer):
    keeps_grid = True

    def __init__(self, op: Op) -> None:
        super().__init__([op], op.operands[:1])
        self.op, x = op, op.operands[0]
        self.only_moves = op.name in _MOVES
        last = x.rank - 1
        in_place = op.attrs.get("axis") != last and op.attrs.get("perms", [last])[-1] == last
        self.passes_gains = in_place and is_float(self.output) and x.shape[-1:] == self.output.shape[-1:] != ()

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        return tosa.rebuild(self.op, [inputs[0].values, *self.op.operands[1:]])


class Clamp(Move):
    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self.bounds: tuple[float, float] = op.attrs["min_val"], op.attrs["max_val"]
        # A channel with a gain meets the bound sooner, and gains are chosen so that it does not get that far.
        self.passes_gains &= self.bounds[0] <= 0 <= self.bounds[1]

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        return tosa.clamp(inputs[0].values, *map(target.bound, self.bounds))

    def is_exact_on(self, grid: Grid) -> bool:
        return all(bound in (0, -math.inf, math.inf) for bound in self.bounds)


class Pad(Move):
    """Zero is on every grid, and the infinities of a pool's padding saturate. Another value needs a grid with it."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self._value = float(op.operands[2].numpy().item())
        self.keeps_grid = self._value == 0 or abs(self._value) > 1e30
        self.passes_gains &= self.keeps_grid

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        amounts = self.op.operands[1].numpy().reshape(-1, 2).tolist()
        return tosa.pad(requantize(inputs[0], target), amounts, target.bound(self._value))


class AveragePool(Move):
    averages = True

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        window = {key: self.op.attrs[key] for key in ("kernel", "stride", "pad")}
        return tosa.avg_pool2d(inputs[0].values, **window, input_zp=target.zero_point, output_zp=target.zero_point)


class Bilinear(Move):
    averages = True

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        scale, offset = (x.numpy().tolist() for x in self.op.operands[1:3])
        total = tosa.resize(inputs[0].values, self.output.shape[1:3], scale, offset, mode="BILINEAR")
        return rescale(total, 1 / (scale[0] * scale[2]), target.dtype)  # the zero point is averaged with the rest


class Mask(Move):
    """A choice between a tensor and zero, or an infinity that a maximum or a minimum then passes over."""

    def __init__(self, op: Op, position: int) -> None:
        Layer.__init__(self, [op], [op.operands[position]])
        self.op, self._position, self.only_moves = op, position, False
        self.passes_gains = self.inputs[0].shape[-1:] == self.output.shape[-1:] != ()

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        condition, *values = self.op.operands
        fill = target.bound(uniform_value(values[2 - self._position]))
        choices = (inputs[0].values, fill) if self._position == 1 else (fill, inputs[0].values)
        return tosa.broadcast_to(tosa.select(condition, *choices), self.output.shape)


class Lookup(Layer):
    """Rows of an embedding. They are stored as int8, and for a wider result each has a scale of its own."""

    can_widen = True

    def __init__(self, op: Op) -> None:
        super().__init__([op], op.operands[:1])

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        table, rows = value_of(self.inputs[0]), self.ops[0].operands[1]
        if target.dtype == INT8:
            return tosa.gather(tosa.const(target.integers(table)), rows)
        peaks = np.abs(table).max(-1, keepdims=True).astype(np.float64)
        unit = max(peaks.max(), target.scale) / 127 / 2**20
        steps = np.maximum(np.ceil(peaks / 127 / unit), 1)
        values = np.rint(table / (steps * unit).astype(np.float32)).astype(INT8)
        scales = tosa.gather(tosa.const(steps, INT32), rows)
        return onto(tosa.cast(tosa.gather(tosa.const(values), rows), INT32) * scales, unit, target)


class Join(Layer):
    """Each element of the output is one of an input's."""

    can_widen = reads_either_width = True

    def __init__(self, op: Op) -> None:
        super().__init__([op], [x for x in op.operands if is_float(x)])

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        op = self.ops[0]
        parts = iter(requantize(x, target) for x in inputs)
        operands = [next(parts) if is_float(x) else x for x in op.operands]
        if op.name in ("tosa.maximum", "tosa.minimum") or (op.name == "tosa.concat" and target.dtype == INT16):
            return tosa.cast(tosa.rebuild(op, [tosa.cast(x, INT32) for x in operands]), target.dtype)  # as TOSA has it
        return tosa.rebuild(op, operands)


def _is_on_every_grid(fill: Tensor, y: Tensor) -> bool:
    value = uniform_value(fill)
    return value == 0 or (value is not None and abs(value) > 1e30 and all(user.name in _CHOICES for user in y.users))


def find_selection(op: Op) -> Layer | None:
    if op.name == "tosa.gather" and compact.is_constant(op.operands[0]):
        return Lookup(op)
    for position in (1, 2) if op.name == "tosa.select" else ():
        if not compact.is_constant(op.operands[position]) and _is_on_every_grid(op.operands[3 - position], op.result):
            return Mask(op, position)
    if op.name in _JOINS:
        return Join(op)
    if op.name == "tosa.resize":
        return Bilinear(op) if op.attrs["mode"] == "BILINEAR" else Move(op)
    if op.name == "tosa.pad":
        value = op.operands[2].constant
        return None if value is None or np.isnan(value).any() else Pad(op)
    if op.name in (*_MOVES, *_CHOICES):
        return Move(op)
    kind = {"tosa.clamp": Clamp, "tosa.avg_pool2d": AveragePool}.get(op.name)
    return kind(op) if kind else None
