"""State of which only a leading part is in use, such as a cache, and the counter that says how much.

What lies beyond the counter is written before it can affect a result, so a snapshot leaves it out. A module that
loses the declaration, as a .tosa or .mlir file does, computes the same.
"""

from __future__ import annotations

from typing import NamedTuple

from iree.compiler import ir

from tosakit.compiler.tosa.core.module import Module

_AXIS, _COUNTER = "tosakit.filled_axis", "tosakit.filled_by"


class Filled(NamedTuple):
    """`counter` is the symbol of an int32 variable of one element. Past the axis's size, it means all of it."""

    axis: int
    counter: str


def declare_filled(module: Module, variable: str, filled: Filled) -> None:
    with module.mlir.context:
        attributes = ir.SymbolTable(module.mlir.operation)[variable].attributes
        attributes[_AXIS] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), filled.axis)
        attributes[_COUNTER] = ir.StringAttr.get(filled.counter)


def filled_variables(module: Module) -> dict[str, Filled]:
    """By symbol."""
    declared = (op.attributes for op in module.mlir.body.operations if _AXIS in op.attributes)
    return {x["sym_name"].value: Filled(x[_AXIS].value, x[_COUNTER].value) for x in declared}
