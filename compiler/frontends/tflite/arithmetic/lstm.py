"""An LSTM's step, in floats and in LiteRT's integer scheme: int8 inputs and weights, int16 gates and cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import fixed_point, tables
from tosakit.compiler.frontends.tflite.arithmetic.fixed_point import Q16, rounding_shift
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Affine, Multiplier, centred, multiply, saturate
from tosakit.compiler.frontends.tflite.quantized import affine
from tosakit.compiler.frontends.tflite.values import Operand
from tosakit.compiler.frontends.tflite.weights import dense, float_weights
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core.types import Array
from tosakit.runtime.base.errors import UnsupportedError

_NORM_EPSILON = 1e-8
_GATE_INTEGER_BITS = 3


@dataclass(frozen=True)
class Gate:
    """Weights are [cells, features]. `scale` is that of the integer sum before a layer norm."""

    input_weights: Operand
    recurrent_weights: Operand
    bias: Operand
    peephole: Operand | None = None
    norm_weights: Operand | None = None
    aux_weights: Operand | None = None
    scale: float = 2.0 ** (_GATE_INTEGER_BITS - 15)


@dataclass(frozen=True)
class Weights:
    """The gates are named input, forget, cell and output. With no input gate, it is one less the forget gate."""

    gates: dict[str, Gate]
    projection: Operand | None
    projection_bias: Operand | None
    cell_clip: float
    projection_clip: float

    def split(self, sums: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.gates, tosa.split(sums, len(self.gates), -1), strict=True))


def _side_by_side(matrices: Sequence[Tensor]) -> Tensor:
    """One [features, gates * cells] matrix, so that all gates share a product."""
    return tosa.concat(matrices, 0).transpose(1, 0)


def _clipped(x: Tensor, limit: float) -> Tensor:
    return tosa.clamp(x, -limit, limit) if limit > 0 else x


@dataclass(frozen=True)
class FloatLstm:
    """With integer weights, what they multiply is quantized first, at every step, and `asymmetric` says how."""

    weights: Weights
    activation: Callable[[Tensor], Tensor]
    asymmetric: bool

    def _times(self, x: Tensor, matrices: Sequence[Operand]) -> Tensor:
        return dense(x, matrices, asymmetric=self.asymmetric)

    def from_inputs(self, x: Tensor, aux: Tensor | None = None) -> Tensor:
        """The part of the gates that does not depend on the state, for all steps at once."""
        gates = self.weights.gates.values()
        sums = self._times(x, [gate.input_weights for gate in gates])
        if not any(gate.norm_weights is not None for gate in gates):
            sums = sums + tosa.concat([float_weights(gate.bias, x) for gate in gates], 0)
        aux_weights = [gate.aux_weights for gate in gates if gate.aux_weights is not None]
        return sums if aux is None or not aux_weights else sums + self._times(aux, aux_weights)

    def step(self, sums: Tensor, output: Tensor, cell: Tensor) -> list[Tensor]:
        weights = self.weights
        recurrent = [gate.recurrent_weights for gate in weights.gates.values()]
        if all(matrix.rank == 2 for matrix in recurrent):
            parts = weights.split(sums + self._times(output, recurrent))
        else:  # a vector is the diagonal of a matrix
            products = [
                output * float_weights(w, output) if w.rank == 1 else self._times(output, [w]) for w in recurrent
            ]
            parts = weights.split(sums + tosa.concat(products, -1))

        def total(name: str, cell: Tensor) -> Tensor:
            gate, y = weights.gates[name], parts[name]
            if gate.peephole is not None:
                y = y + cell * float_weights(gate.peephole, y)
            if gate.norm_weights is None:
                return y
            return tosa.layer_norm(y, -1, float_weights(gate.norm_weights, y), gate.bias, _NORM_EPSILON)

        forget = tosa.sigmoid(total("forget", cell))
        admit = tosa.sigmoid(total("input", cell)) if "input" in parts else 1 - forget
        cell = _clipped(forget * cell + admit * self.activation(total("cell", cell)), weights.cell_clip)
        output = tosa.sigmoid(total("output", cell)) * self.activation(cell)
        if weights.projection is not None:
            output = self._times(output, [weights.projection])
            output = output if weights.projection_bias is None else output + weights.projection_bias
            output = _clipped(output, weights.projection_clip)
        return [output, cell]


@cache
def _squashing_table(name: str, integer_bits: int) -> Array:
    """One lookup stands for about a hundred integer ops. It lists 0, -1, -2 and on, until the function levels off."""
    values = np.asarray(getattr(Q16, name)(tosa.const(np.arange(0, -32769, -1), np.int32), integer_bits).numpy())
    return values[: np.flatnonzero(np.diff(values))[-1] + 2].astype(np.int16)


def _squash(name: str, x: Tensor, integer_bits: int = _GATE_INTEGER_BITS) -> Tensor:
    """The logistic or tanh of an int16, in Q0 as int32. Both are symmetric, which halves their tables."""
    steps = centred(x, 0)
    below = centred(tosa.take(_squashing_table(name, integer_bits), abs(steps)), 0)
    return tosa.select(steps > 0, (Q16.one if name == "logistic" else 0) - below, below)


def _scale(x: Operand) -> np.float32:
    """In float32: unlike LiteRT's other kernels, its LSTM works out multipliers in that precision."""
    return affine(x.info).scale


@dataclass(frozen=True)
class IntegerLstm:
    weights: Weights
    source: Affine
    hidden: Affine  # the output before any projection
    output: Affine
    cell: Affine

    @property
    def _cell_exponent(self) -> int:
        exponent = tables.power_of_two(self.cell.scale)
        if exponent is None or not -15 <= exponent <= -9:
            raise UnsupportedError(f"the cell's scale must be a power of two from 2^-15 to 2^-9, not {self.cell.scale}")
        return exponent

    def _product(self, x: Tensor, source: Affine, matrices: list[Operand], bias: Tensor | None) -> Tensor:
        """On each gate's scale, as int32."""
        total = tosa.matmul(x, _side_by_side(matrices), a_zp=source.zero_point)
        gates = self.weights.gates.values()
        scales = [_scale(w) * source.scale / np.float32(gate.scale) for w, gate in zip(matrices, gates, strict=True)]
        return multiply(total if bias is None else total + bias, Multiplier.of(np.repeat(scales, matrices[0].shape[0])))

    def from_inputs(self, x: Tensor) -> Tensor:
        gates = self.weights.gates.values()
        normalized = any(gate.norm_weights is not None for gate in gates)
        bias = None if normalized else tosa.concat([gate.bias for gate in gates], 0)
        return saturate(self._product(x, self.source, [gate.input_weights for gate in gates], bias), np.int16)

    def step(self, sums: Tensor, output: Tensor, cell: Tensor) -> list[Tensor]:
        weights, exponent = self.weights, self._cell_exponent
        recurrent = self._product(output, self.output, [g.recurrent_weights for g in weights.gates.values()], None)
        parts = weights.split(saturate(centred(sums, 0) + recurrent, np.int16))

        def total(name: str, cell: Tensor) -> Tensor:
            gate, y = weights.gates[name], parts[name]
            if gate.peephole is not None:
                ratio = Multiplier.of(np.float32(2.0**exponent * float(_scale(gate.peephole)) / gate.scale))
                y = saturate(centred(y, 0) + multiply(centred(cell, 0) * centred(gate.peephole, 0), ratio), np.int16)
            return y if gate.norm_weights is None else _layer_norm(centred(y, 0), gate.norm_weights, gate.bias)

        forget = _squash("logistic", total("forget", cell))
        admit = _squash("logistic", total("input", cell)) if "input" in parts else Q16.one - forget
        kept = rounding_shift(forget * centred(cell, 0), 15)
        cell = saturate(kept + rounding_shift(admit * _squash("tanh", total("cell", cell)), 30 + exponent), np.int16)
        cell = _clipped(cell, _steps(weights.cell_clip, self.cell))
        product = _squash("logistic", total("output", cell)) * _squash("tanh", cell, 15 + exponent)
        return [self._project(product), cell]

    def _project(self, product: Tensor) -> Tensor:
        """`product` has 30 fraction bits."""
        weights, zero_point = self.weights, self.hidden.zero_point
        to_hidden = Multiplier.of(np.float32(2.0**-30 / np.float64(self.hidden.scale)))
        if weights.projection is None:
            return multiply(product, to_hidden, np.int8, output_zp=zero_point)
        # Before a projection, LiteRT stores the hidden values around the negated zero point.
        hidden = multiply(product, to_hidden, np.int8, output_zp=-zero_point)
        total = tosa.matmul(hidden, weights.projection.transpose(1, 0))
        total = total + tosa.reduce_sum(centred(weights.projection, 0), 1) * zero_point
        total = total if weights.projection_bias is None else total + weights.projection_bias
        to_output = Multiplier.of(_scale(weights.projection) * self.hidden.scale / self.output.scale)
        output = multiply(total, to_output, np.int8, output_zp=self.output.zero_point)
        return _clipped(output, _steps(weights.projection_clip, self.output))


def _steps(limit: float, quantization: Affine) -> int:
    return int(np.clip(np.nan_to_num(np.float32(limit) / quantization.scale), 0, np.iinfo(quantization.dtype).max))


def _layer_norm(x: Tensor, weights: Operand, bias: Tensor) -> Tensor:
    """The mean has 10 fraction bits, and the variance, which needs int64, 20."""
    count = x.shape[-1]
    total = tosa.reduce_sum(x, -1, keepdims=True)
    whole = tosa.intdiv(total, count)
    mean = (whole << 10) + tosa.intdiv((total - whole * count) << 10, count)
    squares = tosa.reduce_sum(tosa.cast(x * x, np.int64), -1, keepdims=True)
    variance = tosa.cast((squares * (2**20 // count) - tosa.cast(mean, np.int64) ** 2) >> 20, np.int32)
    floor = max(1, int(10000 * _scale(weights)))
    mantissa, exponent = fixed_point.inverse_sqrt(tosa.select(variance < 1, floor, variance))
    normal = fixed_point.multiply_dynamic((x << 10) - mean, mantissa, exponent)
    steps = rounding_shift(normal * centred(weights, 0) + bias, 10)
    return multiply(steps, Multiplier.of(_scale(weights)).shifted(12), np.int16)
