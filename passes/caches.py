"""Keeping a language model's keys and values in float16, which halves their memory and the time to read them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Tensor, Variable
from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.filled import filled_variables
from tosakit.compiler.tosa.core.graph import made_by
from tosakit.compiler.tosa.core.module import Module

_HALF = np.dtype(np.float16)
_LARGEST = float(np.finfo(_HALF).max)


def narrow_caches(module: Module, is_kept: Callable[[Op], bool]) -> None:
    """Only the new rows are narrowed, and what reads a cache widens it.

    write(scatter(read(), slots, rows))  ->  write(scatter(read(), slots, float16(rows)))
    """
    accesses: dict[str, list[Op]] = {name: [] for name in filled_variables(module)}
    for op in module.walk():
        if op.name.startswith("tosa.variable") and op.attrs["name"] in accesses:
            accesses[op.attrs["name"]].append(op)
    initial = module.variables
    for name, ops in accesses.items():
        writers = [op.operands[0].producer for op in ops if op.operands]
        if initial[name].dtype == np.float32 and not any(op and is_kept(op) for op in writers):
            variable = _redeclared(module, name, initial[name])
            for op in ops:
                with module.mlir.context, op.mlir.location, ir.InsertionPoint(op.mlir):
                    if op.operands:
                        variable.write(_narrowed(op.operands[0]))
                        op.mlir.erase()
                    else:
                        _replace(op, variable.read())


def _redeclared(module: Module, name: str, initial: types.Array) -> Variable:
    is_uniform = not any(initial.strides)
    values = np.broadcast_to(_HALF.type(initial.flat[0]), initial.shape) if is_uniform else initial.astype(_HALF)
    with module.mlir.context, ir.Location.unknown():
        attributes = ir.SymbolTable(module.mlir.operation)[name].attributes
        attributes["type"] = ir.TypeAttr.get(types.element_type(_HALF))
        attributes["initial_value"] = types.to_elements(values)
    return Variable(name, initial.shape, _HALF)


def _narrowed(x: Tensor) -> Tensor:
    """A value beyond float16's range saturates, where an infinity would make every later result NaN."""
    if _was_narrow(x) and (op := x.producer):
        if op.name == "tosa.cast":
            return op.operands[0]
        with op.mlir.location, ir.InsertionPoint(op.mlir):
            return _replace(op, tosa.rebuild(op, [_narrowed(op.operands[0]), *op.operands[1:]]))
    if scatter := made_by(x, "tosa.scatter"):
        cache, slots, rows = scatter.operands
        with scatter.mlir.location, ir.InsertionPoint(scatter.mlir):
            return _replace(scatter, tosa.scatter(_narrowed(cache), slots, _narrowed(rows)))
    return tosa.clamp(x, -_LARGEST, _LARGEST).astype(_HALF)


def _was_narrow(x: Tensor) -> bool:
    """Whether it only holds widened values, as rows that move within a cache do."""
    while move := made_by(x, "tosa.gather", "tosa.reshape"):
        x = move.operands[0]
    return bool((cast := made_by(x, "tosa.cast")) and cast.operands[0].dtype == _HALF)


def _replace(op: Op, narrow: Tensor) -> Tensor:
    op.result.mlir.replace_all_uses_with(narrow.astype(np.float32).mlir)
    op.mlir.erase()
    return narrow
