"""Dividing by one number for each row, such as a sum of weights or a length, in int32 arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import made_by
from tosakit.passes.quantization.grids import INT8, INT32, Grid, Quantized, in_units, onto
from tosakit.passes.quantization.layer import Layer, is_float
from tosakit.passes.quantization.polynomials import FRACTION, fitted, polynomial


class Divide(Layer):
    """The divisor is inverted as the model runs, so no range has to hold its reciprocal. A count is read as it is."""

    can_widen = reads_either_width = True

    def __init__(self, ops: Sequence[Op], x: Tensor, divisor: Tensor, spread: Sequence[int]) -> None:
        super().__init__(ops, [each for each in (x, divisor) if is_float(each)])
        self._divisor, self._spread = divisor, spread

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        x, *others = inputs
        unit = others[0].grid.scale if others else 1
        divisor = (in_units(others[0], unit) if others else tosa.cast(self._divisor, INT32)).reshape(self._spread)
        size = tosa.maximum(abs(divisor), 1)
        zeros = tosa.clz(size) - 1
        fraction = ((size << zeros) - (1 << 30)) >> 30 - FRACTION  # size is (1 + fraction) * 2 ** (30 - zeros)
        inverse = polynomial(fraction, fitted(lambda f: 1 / (1 + f), 6), 29) * tosa.clamp(divisor, -1, 1)
        bits = 20 if x.grid.dtype == INT8 else 13
        quotient = tosa.mul(in_units(x, x.grid.scale / 2**bits), inverse, shift=28)
        y = tosa.arithmetic_right_shift(quotient, 30 - zeros, round=True)
        return onto(y, x.grid.scale / unit / 2 ** (bits + 1), target)


def find_division(op: Op) -> Layer | None:
    """From the product of a tensor and a smaller one's reciprocal."""
    for x, factor in (op.operands[:2], op.operands[1::-1]) if op.name == "tosa.mul" else ():
        ops, y = [op], factor
        while step := made_by(y, "tosa.reshape"):
            ops, y = [step, *ops], step.operands[0]
        inverting = made_by(y, "tosa.reciprocal")
        if inverting is None or compact.is_constant(x) or factor.size >= x.size or x.shape != op.result.shape:
            continue
        ops, divisor = [inverting, *ops], inverting.operands[0]
        if (cast := made_by(divisor, "tosa.cast")) and cast.operands[0].dtype.kind == "i":
            ops, divisor = [cast, *ops], cast.operands[0]
        return Divide(ops, x, divisor, factor.shape)
    return None
