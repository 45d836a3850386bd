"""Softmax and its logarithm in int32 arithmetic, good to about 14 bits from int8 or int16 alike."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler.tosa.ops.formulas import softmax_ending_in
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import made_by, uniform_value
from tosakit.passes.quantization.grids import INT32, Array, Grid, Quantized, onto, rescale
from tosakit.passes.quantization.layer import Layer
from tosakit.passes.quantization.polynomials import FRACTION, fitted, polynomial

_HIDDEN = 1 << 28  # steps below zero, where a mask puts a score
MASKS_FROM = -1e4


class Softmax(Layer):
    """`mask` is an op before it that adds a constant, or that selects one far below every score."""

    can_widen = reads_either_width = True

    def __init__(self, ops: Sequence[Op], x: Tensor, axis: int, *, logarithm: bool) -> None:
        self._mask, scores = _mask_of(x, ops)
        super().__init__([self._mask, *ops] if self._mask else ops, [scores])
        self._axis, self.logarithm = axis, logarithm

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        [(x, source)] = inputs
        x = self._masked(x, source.scale)
        gaps = tosa.cast(tosa.reduce_max(x, self._axis, keepdims=True), INT32) - tosa.cast(x, INT32)
        # Each term is 2 ** -exponent, with as many bits as let the row's sum fit.
        spare = (x.shape[self._axis] - 1).bit_length()
        per_step = min(source.scale * math.log2(math.e), 30)
        near = tosa.minimum(gaps, min(math.ceil(30 / per_step), _HIDDEN // 2))
        exponents = rescale(near, per_step * 2**FRACTION, INT32)
        whole = exponents >> FRACTION
        mantissas = polynomial(exponents - (whole << FRACTION), fitted(lambda f: 2**-f, 4), 30)
        terms = mantissas >> tosa.minimum(whole + spare, 31)
        total = tosa.reduce_sum(terms, self._axis, keepdims=True)
        zeros = tosa.clz(total) - 1
        fraction = ((total << zeros) - (1 << 30)) >> 30 - FRACTION  # total is (1 + fraction) * 2 ** (30 - zeros)
        if not self.logarithm:
            inverse = polynomial(fraction, fitted(lambda f: 1 / (1 + f), 6), 29)
            return onto(tosa.mul(terms << zeros, inverse, shift=31), 2.0**-28, target)
        log_total = polynomial(fraction, fitted(lambda f: np.log2(1 + f), 5), 24) + ((spare - zeros) << 24)
        unit = target.scale / 256
        lowest = tosa.minimum(gaps, min(math.ceil(target.reach * target.scale / source.scale), _HIDDEN // 2))
        y = 0 - rescale(lowest, source.scale / unit, INT32) - rescale(log_total, math.log(2) / 2**24 / unit, INT32)
        return onto(y, unit, target)

    def _masked(self, x: Tensor, scale: float) -> Tensor:
        if self._mask is None:
            return x

        def in_steps(operand: Tensor) -> Tensor | Array:
            if operand == self.inputs[0]:
                return tosa.cast(x, INT32)
            if operand.dtype.kind == "b":
                return operand
            return np.asarray(np.rint(np.clip(operand.numpy().astype(np.float64) / scale, -_HIDDEN, _HIDDEN)), INT32)

        build = tosa.add if self._mask.name == "tosa.add" else tosa.select
        y: Tensor = build(*map(in_steps, self._mask.operands))
        return y


def _mask_of(x: Tensor, readers: Sequence[Op]) -> tuple[Op | None, Tensor]:
    op = made_by(x, "tosa.add", "tosa.select")
    if op and set(x.users) <= set(readers):
        for scores, mask in (op.operands[-2:], op.operands[:-3:-1]):
            is_mask = mask.constant is not None and mask.constant.min() <= MASKS_FROM
            if is_mask and scores.constant is None and (op.name == "tosa.add" or uniform_value(mask) is not None):
                return op, scores
    return None, x


def find_softmax(op: Op) -> Layer | None:
    """From its last op."""
    if not (ops := softmax_ending_in(op)):
        return None
    return Softmax(ops, ops[0].operands[0], ops[0].attrs["axis"], logarithm=op.name == "tosa.sub")
