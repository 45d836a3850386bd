"""Computing at compile time what depends on no input."""

from __future__ import annotations

from tosakit.compiler.tosa.core.traits import AXIS_OPS, ELEMENTWISE, REDUCTIONS, VIEWS
from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.matching import (
    is_constant,
    is_large_and_shared,
    weights_of,
)

_SLOW_TO_COPY = 1 << 16


@rule(*ELEMENTWISE, *REDUCTIONS, *VIEWS, *AXIS_OPS, "tosa.argmax", "tosa.gather", "tosa.matmul")
def fold_constants(op: Op, *, large_views: bool = True) -> Tensor:
    """Replace an op whose operands are all constants with its value.

        mul(2, 3)  ->  6

    With `large_views` off, reshapes and transposes of over 2^16 elements stay, which saves a copy
    of weights that a later pass will rewrite anyway.
    """
    operands = op.operands
    if not all(map(is_constant, operands)):
        return decline("an operand is not a constant")
    if op.name in VIEWS and op.result.size > _SLOW_TO_COPY:
        if not large_views or all(user.name in VIEWS for user in op.result.users):
            return decline("the constant is large, and whatever reads it can rearrange it")
        if is_large_and_shared(operands[0]):
            return decline("the constant is large and has other users, so it would be stored twice")
    value = tosa.rebuild(op, [tosa.const(weights_of(x)) if x.constant is None else x for x in operands])
    if value.constant is None:
        return decline("the value is far larger than the operands, or is compact weights as floats")
    return value
