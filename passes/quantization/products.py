"""Convolutions, dense layers and products of two matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler.tosa.core.traits import CONVOLUTIONS
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import channel_values, other_operand
from tosakit.passes.quantization.grids import INT8, INT32, Array, Grid, Quantized, onto
from tosakit.passes.quantization.layer import Layer, is_marked, next_op, value_of, with_factor
from tosakit.passes.quantization.rounding import balanced


class Weighted(Layer):
    """int8 weights with a scale for each output channel.

    `samples` are rows of the input. With them, the bias takes back the mean error of all the rounding before it.
    """

    is_product = can_widen = takes_gains = True

    def __init__(self, ops: Sequence[Op], bias: Array) -> None:
        super().__init__(ops, ops[0].operands[:1])
        self.op, self.bias = ops[0], bias
        self.is_depthwise = self.op.name == "tosa.depthwise_conv2d"
        self.samples: Array | None = None

    def weights_oti(self) -> Array:
        """By output channel, tap and input channel. A depthwise convolution has one input channel."""
        weights = value_of(self.op.operands[1])
        return np.moveaxis(weights, -1, 0) if self.op.name == "tosa.matmul" else self._as_oti(weights)

    def _as_oti(self, weights: Array) -> Array:
        if self.is_depthwise:
            return weights.reshape(-1, len(self.bias), 1).transpose(1, 0, 2)
        return weights.reshape(len(self.bias), -1, weights.shape[-1])

    def along_inputs(self, values: Array) -> Array:
        """A value for each input channel, shaped to broadcast against `weights_oti`."""
        return values.repeat(len(self.bias) // len(values))[:, None, None] if self.is_depthwise else values

    def stored(self) -> tuple[Array, Array, int] | None:
        """The integers, scales and zero point of weights that came quantized in a way that an integer op can use."""
        weights = compact.match(self.op.operands[1])
        if weights is None or weights.bits > 8 or weights.scale is None or (weights.scale < 0).any():
            return None
        zero_point, *others = [0] if weights.zero_point is None else np.unique(weights.zero_point)
        if others or zero_point not in range(-128, 128):
            return None
        if self.op.name == "tosa.matmul" or self.is_depthwise:
            weights = weights.reshape((-1, len(self.bias))).transpose((1, 0))
        weights = weights.reshape((len(self.bias), -1))
        if weights.scale is None or weights.scale.shape[1] > 1:
            return None
        return weights.values, weights.scale.ravel().repeat(weights.block[0]).astype(np.float64), int(zero_point)

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        [(x, source)] = inputs
        most = 2.0**29 if source.dtype == INT8 else 2.0**44  # of a bias, leaving room for the products
        stored = self.stored() if source.gains is None and target.gains is None else None
        if stored and (np.abs(self.bias) < most * source.scale * stored[1]).all():
            (values, scales, weight_zp), bias = stored, self.bias.astype(np.float64)
        else:
            (values, scales, bias), weight_zp = self._rounded(source, target, most), 0
        units = source.scale * scales
        total = self._product(x, values, np.rint(bias / units).astype(np.int64), source.zero_point, weight_zp)
        return onto(total, units, target)

    def lower_to_sums(self, x: Quantized) -> tuple[Tensor, Array, Array]:
        """For a result that is not rounded again: int32 sums, and the unit and the bias of each channel."""
        if stored := self.stored() if x.grid.gains is None else None:
            (values, scales, weight_zp), bias = stored, self.bias
        else:
            (values, scales, bias), weight_zp = self._rounded(x.grid, None, np.inf), 0
        total = self._product(x.values, values, np.zeros(len(bias), INT32), x.grid.zero_point, weight_zp)
        return total, x.grid.scale * scales, bias

    def _rounded(self, source: Grid, target: Grid | None, most: float) -> tuple[Array, Array, Array]:
        weights, bias = self.weights_oti(), self.bias.astype(np.float64)
        gains = np.ones(self.inputs[0].shape[-1], np.float32) if source.gains is None else source.gains
        weights = weights / self.along_inputs(gains)
        if target and target.gains is not None:
            weights, bias = weights * target.gains[:, None, None], bias * target.gains
        # A channel whose weights are next to nothing still needs a bias and a multiplier that fit.
        finest = target.scale * 2.0**-22 / source.reach * 128 if target else 1e-30 * source.scale
        least = np.maximum(np.abs(bias) / most, finest) / source.scale
        scales = np.maximum(np.abs(weights).max((1, 2)) / 127, least)
        steps = weights * (1 / scales).astype(np.float32)[:, None, None]
        values = balanced(steps.reshape(len(steps), -1)).reshape(steps.shape)
        if self.samples is not None and self.op.name != "tosa.transpose_conv2d":  # whose outputs meet only some taps
            means = (rows.mean(0) * gains for rows in (self.samples, source.real(source.integers(self.samples))))
            exact, rounded = (self.along_inputs(mean) for mean in means)
            bias = bias + (weights.sum(1, keepdims=True) * exact).sum((1, 2))
            bias = bias - (values.sum(1, keepdims=True) * rounded).sum((1, 2)) * scales
        return values, scales, bias

    def _product(self, x: Tensor, values: Array, bias: Array, input_zp: int, weight_zp: int) -> Tensor:
        op, shape = self.op, self.op.operands[1].shape
        zps: dict[str, Any] = {"input_zp": input_zp, "weight_zp": weight_zp}
        if op.name == "tosa.matmul":
            rows = x.reshape(1, 1, -1, x.shape[-1])
            return tosa.conv2d(rows, values.reshape(len(bias), 1, 1, -1), bias, **zps)
        weights = (values.reshape(len(bias), -1).T if self.is_depthwise else values).reshape(shape)
        window = {key: value for key, value in op.attrs.items() if key in ("stride", "dilation", "pad", "out_pad")}
        y: Tensor = getattr(tosa, op.name.removeprefix("tosa."))(x, weights, bias, **zps, **window)
        return y


class Matmul(Layer):
    is_product = can_widen = True

    def __init__(self, op: Op) -> None:
        ops, self._factor = with_factor([op])
        super().__init__(ops, op.operands[:2])

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        (a, left), (b, right) = inputs
        total = tosa.matmul(a, b, a_zp=left.zero_point, b_zp=right.zero_point)
        return onto(total, left.scale * right.scale * self._factor, target)


def find_product(op: Op) -> Layer | None:
    if op.name in CONVOLUTIONS and all(map(compact.is_constant, op.operands[1:3])):
        return Weighted([op], np.broadcast_to(value_of(op.operands[2]), op.result.shape[-1]))
    if op.name != "tosa.matmul":
        return None
    weights, channels = op.operands[1], op.result.shape[-1]
    if weights.shape[0] > 1 or not compact.is_constant(weights):
        return Matmul(op)
    reshapes, user = next_op(op.result)
    y = [op, *reshapes][-1].result
    sign = {"tosa.add": 1, "tosa.sub": -1}.get(user.name) if user else None
    if user and sign and user.result.shape == y.shape and (sign > 0 or user.operands[0] == y) and not is_marked(user):
        bias = channel_values(other_operand(user, y), y, channels)
        if bias is not None and y.shape[-1] == channels:
            return Weighted([op, *reshapes, user], sign * bias)
    return Weighted([op], np.zeros(channels, np.float32))
