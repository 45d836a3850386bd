"""Conditions that a call must meet."""

from __future__ import annotations

from tosakit.compiler.tosa.core.graph import Op, Tensor
from tosakit.compiler.tosa.ops.control import custom, custom_options
from tosakit.runtime.base.errors import BuildError


def require(condition: Tensor, value: Tensor, message: str) -> Tensor:
    """`value`, in a call where `condition` holds. Any other fails with `message`, before the result is used."""
    if condition.size != 1 or condition.dtype.kind != "b":
        raise BuildError(f"a condition is one bool, not {condition}")
    if condition.constant is not None and condition.constant.item():
        return value
    return custom("require", [condition.reshape(()), value], [(value.shape, value.dtype)], message=message)[0]


def message_of(op: Op) -> str:
    return str(custom_options(op)["message"])
