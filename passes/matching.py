"""Questions about the graph that several built-in passes ask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.compiler.tosa.core.graph import before_reshapes as before_reshapes
from tosakit.compiler.tosa.core.graph import made_by as made_by
from tosakit.compiler.tosa.core.traits import CONTROL, PARAMETERS, VIEWS
from tosakit.passes import Module, Op, Tensor, tosa

# A context never frees a constant, so passes think twice before they copy one with more elements than this.
LARGE_CONSTANT = 1 << 20


def blocks_of(module: Module) -> list[tosa.Block]:
    """Every function, loop body and branch."""
    nested = (op for op in module.walk() if op.name in CONTROL)
    return [*module.functions, *(block for op in nested for block in op.regions)]


def split_operands(op: Op) -> tuple[list[Tensor], list[Tensor]]:
    """An elementwise op's data, which broadcasts, and its parameters: shifts, zero points, scales or a table."""
    operands = op.operands
    count = len(operands) - len(PARAMETERS.get(op.name, ()))
    return operands[:count], operands[count:]


def is_per_channel(op: Op) -> bool:
    """Whether an elementwise op cares which axis is last."""
    return op.name == "tosa.rescale" and op.attrs["per_channel"]


def only_user(x: Tensor) -> Op | None:
    users = x.users
    return users[0] if len(users) == 1 else None


def is_constant(x: Tensor) -> bool:
    """Also true of a constant behind reshapes and transposes."""
    while view := made_by(x, *VIEWS):
        x = view.operands[0]
    return x.constant is not None


def weights_of(x: Tensor) -> NDArray[Any]:
    """The elements of a tensor that `is_constant`."""
    if not (view := made_by(x, *VIEWS)):
        return x.numpy()
    array = weights_of(view.operands[0])
    return array.reshape(x.shape) if view.name == "tosa.reshape" else array.transpose(view.attrs["perms"])


def is_large_and_shared(x: Tensor) -> bool:
    """Whether a rewritten copy of these weights would be stored beside the original, as with a tied embedding."""
    while x.size > LARGE_CONSTANT:
        if len(x.users) > 1:
            return True
        if not (view := made_by(x, *VIEWS)):
            break
        x = view.operands[0]
    return False


def uniform_value(x: Tensor) -> Any:
    """The one value of all the elements of a constant, to the bit, or None."""
    array = x.constant
    if array is None:
        return None
    bits = array.view(f"u{array.itemsize}")
    return array.flat[0] if bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all() else None


def channel_values(x: Tensor, result: Tensor, channels: int) -> NDArray[Any] | None:
    """One value for each channel, if `x` is a constant that varies only along `result`'s last axis."""
    array = x.constant
    if array is None or (array.size > 1 and not array.size == array.shape[-1] == result.shape[-1] == channels):
        return None
    return np.broadcast_to(array.reshape(-1), channels)


def other_operand(op: Op, x: Tensor) -> Tensor:
    left, right = op.operands[:2]
    return right if left == x else left


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.reshape(shape)` as at most one op."""
    return tosa.reshape(before_reshapes(x), shape)


def long_axes(shape: Sequence[int]) -> list[int]:
    """The axes that are longer than 1. Only their order decides how the elements lie in memory."""
    return [axis for axis, size in enumerate(shape) if size > 1]


def only_adds_or_drops_axes(reshape: Op) -> bool:
    before, after = ([size for size in x.shape if size > 1] for x in (reshape.operands[0], reshape.result))
    return before == after
