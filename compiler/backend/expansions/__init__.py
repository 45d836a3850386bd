"""Rewrites for what no back end can do as it stands."""

from __future__ import annotations

from collections import Counter

from tosakit.compiler.backend.expansions.int48 import widen_interface
from tosakit.compiler.backend.rules import expands
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import rewrite_all


def expand(module: Module) -> Counter[str]:
    """Rewrite `module` in place, and count each rule's hits."""
    for function in module.functions:
        widen_interface(function)
    return rewrite_all(module, expands.patterns)
