"""The constant side of a convolution or a dense layer, with the zero points folded in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.rescale import Range
from tosakit.compiler.cpu.codegen.value import F32, I8
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.types import Array


@dataclass(frozen=True)
class Weights:
    """`ohwi` has its zero point subtracted. A depthwise convolution has one input channel."""

    ohwi: Array
    bias: Array
    input_zp: int

    @classmethod
    def of(cls, op: Op) -> Weights | None:
        """None unless the op is float32 or int8, and all but its input is constant."""
        x, *others = op.operands
        arrays = [array for operand in others if (array := View.of(operand).constant) is not None]
        if len(arrays) < len(others) or x.dtype not in (F32, I8) or arrays[0].dtype != x.dtype:
            return None
        weights, input_zp, weight_zp = arrays[0], arrays[-2].item(), arrays[-1].item()
        if op.name == "tosa.matmul":
            if len(weights) > 1:
                return None
            weights = weights[0].T[:, None, None]
        elif op.name == "tosa.depthwise_conv2d":
            weights = weights.reshape(*weights.shape[:2], -1, 1).transpose(2, 0, 1, 3)
        bias = np.zeros(1, op.result.dtype) if op.name == "tosa.matmul" else arrays[1]
        weights = weights.astype(np.int16) - weight_zp if weight_zp else weights
        return cls(weights, np.broadcast_to(bias, len(weights)), int(input_zp))

    @property
    def is_float(self) -> bool:
        return bool(self.ohwi.dtype == F32)

    def folded_bias(self, input_bias: int = 0) -> Array:
        """What to start from when the inputs keep their zero point, and gain `input_bias`."""
        if self.is_float:
            return self.bias
        sums = self.ohwi.sum((1, 2, 3), dtype=np.int64)
        return np.asarray((self.bias - sums * (self.input_zp + input_bias)).astype(np.int32))

    @property
    def range(self) -> Range:
        """Of the accumulator of each channel, over all inputs."""
        if self.is_float:
            return None, None
        positive, negative = (side(self.ohwi, 0).sum((1, 2, 3), dtype=np.int64) for side in (np.maximum, np.minimum))
        below, above = -128 - self.input_zp, 127 - self.input_zp
        low, high = self.bias + positive * below + negative * above, self.bias + positive * above + negative * below
        wraps = (low < -(1 << 31)) | (high >= 1 << 31)
        return np.where(wraps, -(1 << 31), low), np.where(wraps, (1 << 31) - 1, high)
