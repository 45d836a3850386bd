"""Rewrites for what a back end lacks: `expand` serves them all, and `legalize` serves IREE."""

from __future__ import annotations

import importlib
import pkgutil
from collections import Counter
from functools import cache

from tosakit.compiler.backend.legalize.int48 import widen_interface
from tosakit.compiler.backend.legalize.registry import EXPANSIONS, LEGALIZATIONS
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.module import Module
from tosakit.compiler.tosa.rewriting import Pattern, operator_of, rewrite_all
from tosakit.runtime.base.errors import UnsupportedError

__all__ = ["expand", "legalize"]


def expand(module: Module) -> Counter[str]:
    """Rewrite in place what neither our kernels nor IREE's can take, and count each rule's hits."""
    _load_legalizations()
    for function in module.functions:
        widen_interface(function)
    return rewrite_all(module, EXPANSIONS)


def legalize(module: Module) -> Counter[str]:
    """Rewrite `module` in place, and count each rule's hits. It may then hold ops of other dialects that IREE takes."""
    return expand(module) + rewrite_all(module, [*LEGALIZATIONS, Pattern(_refuse, ["tosa.custom"])])


def _refuse(op: Op) -> None:
    raise UnsupportedError(f"{op.origin}: the back end has no lowering for the custom op {operator_of(op.mlir)}")


@cache
def _load_legalizations() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
