"""Several modules as one, in which equal constants have one copy and variables of one name are one."""

from __future__ import annotations

import itertools
import re

from iree.compiler import ir

from tosakit.compiler.tosa import Block
from tosakit.compiler.tosa.core.module import Function, Module
from tosakit.runtime.base.errors import UnsupportedError


def absorb(module: Module, other: Module) -> list[Function]:
    """Add the functions of `other` to `module`, but for those that it has at the same shapes already."""
    copy = Module(ir.Module.parse(other.bytecode(), module.mlir.context))  # a context keeps equal constants once
    if _state(copy) != _state(module):
        raise UnsupportedError(
            "the model's state changes with its size, so the sizes cannot share it; compile each size apart"
        )
    present = {(signature.name, signature.inputs) for signature in module.signatures}
    added = []
    for function in copy.functions:
        if (function.signature.name, function.signature.inputs) not in present:
            rename(module, function, function.symbol)
            clone = function.operation.clone(ip=ir.InsertionPoint(module.mlir.body))
            added.append(Function(clone.operation, module.mlir))
    return added


def rename(module: Module, function: Function, stem: str) -> None:
    """Give `function` a symbol that nothing in `module` has, and that is safe in IREE."""
    stem = re.sub(r"\W", "_", stem, flags=re.ASCII).lstrip("_") or "unnamed"
    taken = {op.mlir.attributes["sym_name"].value for op in Block(module.mlir.body).ops}
    symbol = next(name for n in itertools.count() if (name := f"{stem}_{n}" if n else stem) not in taken)
    function.operation.attributes["sym_name"] = ir.StringAttr.get(symbol, module.mlir.context)


def _state(module: Module) -> list[dict[str, ir.Attribute]]:
    variables = (op.mlir.attributes for op in Block(module.mlir.body).ops if op.name == "tosa.variable")
    return [{key: attributes[key] for key in attributes} for attributes in variables]
