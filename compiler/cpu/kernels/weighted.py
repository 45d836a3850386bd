"""What every way to run a convolution or a dense layer knows of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

from tosakit.compiler.cpu.codegen.expression import Expression, reshaped
from tosakit.compiler.cpu.codegen.target import Dot
from tosakit.compiler.cpu.codegen.views import View
from tosakit.compiler.cpu.kernels.geometry import Axis, window_axes
from tosakit.compiler.cpu.kernels.stage import Options, Rows, Stage
from tosakit.compiler.cpu.kernels.strips import Strips
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa import Op, Tensor

FEW_PIXELS = 4  # with so few, fetching the weights takes longer than multiplying by them


class Expansion(Enum):
    """When weights are brought to the type that the instructions take."""

    IN_REGISTERS = "in registers"  # by each tile: for few pixels, where fetching the weights is most of the work
    BY_PANELS = "by panels"  # into scratch, for all of an item's tiles: large weights then leave memory compact
    ON_LOADING = "on loading"


class WeightedStage(Stage):
    """The product of an `[N, H, W, C]` source with constant weights. A dense layer is one row of pixels."""

    def __init__(self, ops: Sequence[Op], result: Tensor, expression: Expression, options: Options, weights: Weights):
        super().__init__(ops, result, expression, options)
        op = ops[0]
        self.weights = weights = weights.halved(self.target)
        self.source = View.channels_last(op.operands[0])
        if op.name == "tosa.matmul":
            self.source, self.domain = reshaped(self.source, (1, *self.source.shape)), (1, *self.domain)
            self.y, self.x = Axis(1, 1), Axis(self.domain[2], self.domain[2])
        else:
            self.y, self.x = window_axes(op, weights.shape[1:3])
        self.dot = self._dot()
        self.strips = strips = Strips(weights, self.target.lanes, self.dot)
        self.expansion = self._expansion(strips)
        if self.expansion == Expansion.IN_REGISTERS and not strips.is_plain:
            held = (weights.bits == 4) + (weights.zero_points is not None)
            self.dot = replace(self.dot, registers_per_vector=held, spare_registers=1 + bool(weights.weight_zp))
        self.weight_bytes = (strips.expanded if self.expansion == Expansion.ON_LOADING else strips).nbytes
        self.name = f"conv{self.y.taps}x{self.x.taps}"

    def _dot(self) -> Dot:
        """ONNX Runtime's quantizer often leaves weights of 7 bits. A 3×3 window gains more from Winograd's int16."""
        weights, faster = self.weights, self.target.seven_bit_dot
        suits = weights.fit_int8 and weights.bits == 8 and weights.shape[1:3] != (3, 3)
        if faster and suits and max(map(abs, weights.extremes)) <= 64:
            return faster
        return self.target.dot(self.source.dtype, weights.fit_int8)

    def _expansion(self, strips: Strips) -> Expansion:
        if strips.is_plain or self.options.small or math.prod(self.domain[:3]) <= FEW_PIXELS:
            return Expansion.IN_REGISTERS
        is_large = strips.expanded.nbytes > self.target.l2_bytes // 2
        return Expansion.BY_PANELS if is_large else Expansion.ON_LOADING

    def sources(self) -> list[tuple[View, Rows | None]]:
        return [(self.source, self.y.reach)]
