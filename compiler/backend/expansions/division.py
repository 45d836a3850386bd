"""A product with a reciprocal as the quotient that it stands for."""

from __future__ import annotations

from tosakit.compiler import tosa
from tosakit.compiler.backend.rules import expands
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.ops import real
from tosakit.compiler.tosa.patterns import compact


@expands("tosa.mul")
def true_division(op: Op) -> Tensor | None:
    """`a * reciprocal(b)` rounds twice, and underflows for the largest divisors. It becomes `a / b`."""
    left, right, _ = op.operands
    for a, factor in ((left, right), (right, left)):
        b = _inverted(factor)
        if b is not None and b.dtype.itemsize > 2 and not compact.is_constant(b) and not _is_softmax_total(b):
            return tosa.custom("divide", [a, b.reshape(factor.shape)], [(op.result.shape, b.dtype)])[0]
    return None


def _inverted(x: Tensor) -> Tensor | None:
    """What `x` is the reciprocal of, but for its shape."""
    while (op := x.producer) and op.name == "tosa.reshape":
        x = op.operands[0]
    return op.operands[0] if op and op.name == "tosa.reciprocal" else None


def _is_softmax_total(x: Tensor) -> bool:
    """That is never large, and one reciprocal for the row is quicker than a division for each element."""
    total = x.producer
    return total is not None and total.name == "tosa.reduce_sum" and real.is_softmax_term(total.operands[0])
