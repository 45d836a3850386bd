"""Quotients and remainders that IREE lacks, or traps on."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.backend.iree.legalize.inline import inline_elementwise
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import element_name
from tosakit.compiler.tosa.ops import real
from tosakit.compiler.tosa.ops.extensions import bitcast


@legalizes("tosakit.divide")
def as_divf(op: Op) -> Tensor:
    return inline_elementwise(f"arith.divf %x0, %x1 : {element_name(op.result.dtype)}", op.operands, op.result)


@legalizes("tosa.intdiv")
def without_traps(op: Op) -> Tensor | None:
    """The CPU ends the process on a division by zero, or of the lowest integer by -1."""
    a, b = op.operands
    if b.constant is not None and not np.isin(b.constant, (0, -1)).any():
        return None
    traps, division = tosa.equal(b, 0) | tosa.equal(b, -1), f"arith.divsi %x0, %x1 : {element_name(a.dtype)}"
    return tosa.select(traps, a * b, inline_elementwise(division, [a, tosa.select(traps, 1, b)], op.result))


@legalizes("tosakit.remainder")
def long_division(op: Op) -> Tensor:
    """IREE has an `fmod` for float32 alone. Each turn takes the largest `b * 2 ** n` away, which is exact."""
    if op.result.dtype == np.float32:
        return inline_elementwise("arith.remf %x0, %x1 : f32", op.operands, op.result)
    a, b = (tosa.broadcast_to(x, op.result.shape) for x in op.operands)
    limits = np.finfo(a.dtype)
    fraction, is_defined = (1 << limits.nmant) - 1, (abs(a) < math.inf) & (abs(b) >= limits.smallest_normal)

    def reduced(rest: Tensor, step: Tensor) -> list[Tensor]:
        aligned = bitcast(bitcast(rest, np.int64) & ~fraction | bitcast(step, np.int64) & fraction, a.dtype)
        return [tosa.select(rest >= step, rest - tosa.select(aligned > rest, aligned * 0.5, aligned), rest), step]

    start = [tosa.select(is_defined, abs(a), math.nan), abs(b)]
    rest, _ = tosa.while_loop(lambda rest, step: tosa.reduce_any(rest >= step), reduced, start)
    return real.negated_where(real.has_sign_bit(a), rest)
