"""Rewrites for the ops that IREE lacks or gets wrong."""

from __future__ import annotations

from collections import Counter

from tosakit.compiler.backend.expansions import expand
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import Pattern, operator_of, rewrite_all
from tosakit.runtime.base.errors import UnsupportedError


def legalize(module: Module) -> Counter[str]:
    """Rewrite `module` in place, and count each rule's hits. It may then hold ops of other dialects that IREE takes."""
    return expand(module) + rewrite_all(module, [*legalizes.patterns, Pattern(_refuse, ["tosa.custom"])])


def _refuse(op: Op) -> None:
    raise UnsupportedError(f"{op.origin}: the back end has no lowering for the custom op {operator_of(op.mlir)}")
