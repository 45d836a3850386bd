"""Conditions that a call must meet. A frontend states one wherever the model's own framework would raise."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.graph import Op, Tensor
from tosakit.compiler.tosa.core.origin import Origin
from tosakit.compiler.tosa.ops.control import custom, custom_options
from tosakit.compiler.tosa.ops.elementwise import equal, select, widened
from tosakit.compiler.tosa.ops.reduction import reduce_all
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.runtime.base.errors import BuildError


def require(condition: Tensor, value: Tensor, message: str) -> Tensor:
    """`value`, in a call where `condition` holds. Any other fails with `message`, before the result is used."""
    if condition.size != 1 or condition.dtype.kind != "b":
        raise BuildError(f"a condition is one bool, not {condition}")
    if always_holds(condition):
        return value
    return custom("require", [condition.reshape(()), value], [(value.shape, value.dtype)], message=message)[0]


@follows_lengths
def expect(conditions: Tensor, complaint: str) -> None:
    """Fail the call, naming the source op that is being built, unless all of `conditions` hold."""
    if conditions.size and not always_holds(conditions):
        # A compiled model is shipped, so the message holds no path of its author's.
        origin = replace(Origin.of(ir.Location.current), file="")
        holds = reduce_all(conditions.reshape(-1), 0)
        require(holds, holds, f"{origin}: {complaint}")


def within(x: Tensor, low: int, high: int, what: str = "an index") -> Tensor:
    """`x`, in a call where `low <= x <= high`. An end that the graph proves is not checked."""
    (least, most), wide = value_range(x), widened(x)
    tests = [wide >= low] if least < sizes.high(low) else []
    tests += [wide <= high] if most > sizes.low(high) else []
    if tests:
        expect(tests[0] & tests[1] if len(tests) == 2 else tests[0], f"{what} is outside {low} to {high}")
    return x


def positions(x: Tensor, size: int, *, from_end: bool = False) -> Tensor:
    """Indices into an axis of `size`. With `from_end` a negative one counts back, and comes back as a plain one."""
    if not from_end or value_range(x)[0] >= 0:
        return within(x, 0, size - 1)
    x = widened(within(x, -size, size - 1))
    return select(x < 0, x + size, x)


def divisor(x: Tensor) -> Tensor:
    """Integers, in a call where none is zero."""
    least, most = value_range(x)
    if least <= 0 <= most and (x.constant is None or not np.all(x.constant)):
        expect(~equal(x, 0), "an integer is divided by zero")
    return x


def always_holds(condition: Tensor) -> bool:
    return value_range(condition)[0] == 1


def is_check(op: Op) -> bool:
    return op.name == "tosa.custom" and (op.attrs["domain_name"], op.attrs["operator_name"]) == ("tosakit", "require")


def message_of(op: Op) -> str:
    return str(custom_options(op)["message"])
