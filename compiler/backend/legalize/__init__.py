"""The last step before IREE: lower our `tosa.custom` ops, and rewrite the TOSA that IREE gets wrong."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache

from iree.compiler import ir

from tosakit.compiler.backend.legalize.registry import LEGALIZATIONS
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.module import Module
from tosakit.runtime.base.errors import UnsupportedError

__all__ = ["legalize", "narrow_accumulators"]

# A replacement may need legalizing in its turn, but never through this many steps.
_MAX_SWEEPS = 8


def legalize(module: Module) -> None:
    """Rewrite `module` in place. The result may hold ops of other dialects that IREE takes."""
    _load_legalizations()
    with module.mlir.context:
        for _ in range(_MAX_SWEEPS):
            if not sum(map(_rewrite, list(_candidates(module)))):
                break
    for op in _candidates(module):
        if op.name == "tosa.custom":
            raise UnsupportedError(f"{op.origin}: the back end has no lowering for the custom op {_key(op)}")


def narrow_accumulators(module: Module) -> None:
    """The one legalization that gives our own kernels more to do: int16 products become int8 ones."""
    _load_legalizations()
    with module.mlir.context:
        for op in _candidates(module):
            if op.name == "tosa.rescale":
                _rewrite(op)


def _candidates(module: Module) -> Iterator[Op]:
    """Inner ops come first, so that replacing an op never frees one that is still to come."""
    found: list[Op] = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name in LEGALIZATIONS or operation.name == "tosa.custom":
            found.append(Op(operation))
        return ir.WalkResult.ADVANCE

    for function in module.functions:
        function.operation.walk(visit, ir.WalkOrder.POST_ORDER)
    return iter(found)


def _key(op: Op) -> str:
    return "{domain_name}.{operator_name}".format(**op.attrs) if op.name == "tosa.custom" else op.name


def _rewrite(op: Op) -> bool:
    for legalization in LEGALIZATIONS.get(_key(op), ()):
        with ir.InsertionPoint(op.mlir), op.mlir.location:
            replacement = legalization(op)
            if replacement is None:
                continue
            tensors = [replacement] if isinstance(replacement, Tensor) else replacement
            for result, tensor in zip(op.mlir.results, tensors, strict=True):
                result.replace_all_uses_with(tensor.mlir)
        op.mlir.erase()
        return True
    return False


@cache
def _load_legalizations() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
