"""Sums, products and comparisons of elements, done in int32."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler.tosa.ops.elementwise import widened
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import only_user
from tosakit.passes.quantization.grids import INT8, INT32, Array, Grid, Quantized, in_units, onto
from tosakit.passes.quantization.layer import Layer, is_marked, value_of, with_factor

LINEAR = ("tosa.add", "tosa.sub", "tosa.mul")
_MOST_TAPS = 256  # of a sum that becomes a convolution of ones, which an NPU does far faster than a reduction


class Add(Layer):
    """Also a difference or a comparison: all that needs two operands on one scale."""

    can_widen = reads_either_width = True

    def __init__(self, op: Op) -> None:
        super().__init__([op], op.operands)
        self.passes_gains = op.name in LINEAR and len({x.shape[-1:] for x in op.operands}) == 1

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        unit = max(x.grid.scale / 2 ** (19 if x.grid.dtype == INT8 else 13) for x in inputs)
        y = tosa.rebuild(self.ops[0], [in_units(x, unit) for x in inputs])
        return onto(y, unit, target) if y.dtype == INT32 else y


class Mul(Layer):
    can_widen = reads_either_width = True

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        a, b = (in_units(x, x.grid.scale) for x in inputs)
        return onto(a * b, math.prod(x.grid.scale for x in inputs), target)


class Affine(Layer):
    """`x * factor + offset` for constants, from a run of ops. They keep far more than 8 bits."""

    can_widen = reads_either_width = takes_gains = True

    def __init__(self, op: Op, x: Tensor) -> None:
        ops: list[Op] = []
        factor, offset = np.ones(()), np.zeros(())
        y, step = x, op
        while True:
            left, right = step.operands[:2]
            value = _narrowed(value_of(right if left == y else left))
            if step.name == "tosa.mul":
                factor, offset = factor * value, offset * value
            elif step.name == "tosa.add" or left == y:
                offset = offset + value if step.name == "tosa.add" else offset - value
            else:
                factor, offset = -factor, value - offset
            ops.append(step)
            y = step.result
            if not (user := only_user(y)) or is_marked(user) or _varying_operand(user) is None:
                break
            step = user
        super().__init__(ops, [x])
        self._factor, self._offset = factor, offset

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        [x] = inputs
        gains = 1 if target.gains is None else target.gains
        slope, offset = self._factor * x.grid.steps * gains, self._offset * gains
        unit = max(np.abs(slope).max() * x.grid.reach + np.abs(offset).max(), target.scale) / 2**28
        if slope.size == 1 and slope.item() > 0:
            y = in_units(x, unit * x.grid.scale / slope.item())
        else:
            y = in_units(x, x.grid.scale) * np.rint(slope / unit).astype(INT32)
        y = y + np.rint(offset / unit).astype(INT32) if offset.any() else y
        return tosa.broadcast_to(onto(y, unit, target), self.output.shape)


class FromIntegers(Layer):
    """Whole numbers or bools that the model goes on with as floats, such as a mask that it multiplies by."""

    can_widen = True

    def __init__(self, op: Op) -> None:
        super().__init__([op], [])

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        reach = math.ceil(target.reach * target.scale)
        whole = tosa.clamp(widened(self.ops[0].operands[0]), -reach, reach)
        return onto(tosa.cast(whole, INT32), 1, target)


def _narrowed(value: Array) -> Array:
    return np.asarray(value.flat[0] if (value == value.flat[0]).all() else value, np.float64)


def _varying_operand(op: Op) -> Tensor | None:
    """Of arithmetic with a constant."""
    varying = [x for x in op.operands[:2] if not compact.is_constant(x)] if op.name in LINEAR else []
    return varying[0] if len(varying) == 1 else None


class Sum(Layer):
    """A sum or a mean over some axes."""

    can_widen = reads_either_width = True

    def __init__(self, ops: Sequence[Op], axes: Sequence[int], factor: float = 1.0) -> None:
        x = ops[0].operands[0]
        ops, later = with_factor(ops)
        super().__init__(ops, [x])
        self._axes, self._factor = sorted(axes), factor * later
        self.count = math.prod(x.shape[axis] for axis in self._axes)
        self.passes_gains = x.rank - 1 not in axes and self.output.shape[-1:] == x.shape[-1:]

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        [(x, source)] = inputs
        first, last = self._axes[0], self._axes[-1]
        if self.count <= _MOST_TAPS and last - first == len(self._axes) - 1 and last < x.rank - 1:
            image = x.reshape(math.prod(x.shape[:first]), self.count // x.shape[last], x.shape[last], -1)
            ones = np.ones((*image.shape[1:], 1), INT8)
            total = tosa.depthwise_conv2d(image, ones, input_zp=source.zero_point)
            return onto(total, source.scale * self._factor, target)
        unit = source.scale * max(1, source.reach * self.count / 2**30)  # coarser only where int32 would overflow
        return onto(tosa.reduce_sum(in_units(inputs[0], unit), self._axes, keepdims=True), unit * self._factor, target)


def find_sum(op: Op) -> Layer | None:
    if op.name == "tosa.avg_pool2d":
        kernel = op.attrs["kernel"]
        is_global = kernel == op.operands[0].shape[1:3] and not any(op.attrs["pad"])
        return Sum([op], (1, 2), 1 / math.prod(kernel)) if is_global else None
    if op.name != "tosa.reduce_sum":
        return None
    ops = [op]
    while (user := only_user(ops[-1].result)) and user.name == op.name:
        ops.append(user)
    return Sum(ops, list({each.attrs["axis"] for each in ops}))


def find_arithmetic(op: Op) -> Layer | None:
    if (x := _varying_operand(op)) is not None:
        return Affine(op, x)
    if op.name == "tosa.cast" and op.operands[0].dtype.kind != "f":
        return FromIntegers(op)
    if op.name == "tosa.mul":
        return Mul([op], op.operands[:2])
    return Add(op) if op.name in (*LINEAR, "tosa.greater", "tosa.greater_equal") else None
