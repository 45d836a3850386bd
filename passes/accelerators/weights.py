"""Compact weights as plain constants, for devices that cannot unpack them."""

from __future__ import annotations

from tosakit.compiler.tosa.core.traits import PRODUCTS
from tosakit.compiler.tosa.patterns import compact
from tosakit.passes import Op, Tensor, decline, rule, tosa


@rule(*PRODUCTS)
def unpack_weights(op: Op) -> Tensor:
    """Store the weights of a convolution or a matmul in the type that it reads: int4 as int8, or either as floats."""
    x, weight, *rest = op.operands
    stored = compact.match(weight) if weight.constant is None else None
    if stored is None:
        return decline("its weights are plain already, or computed")
    return tosa.rebuild(op, [x, tosa.const(stored.expanded(weight.dtype)), *rest])
