"""Rewrites of TOSA, written in Python.

    from tosakit.passes import rule, tosa

    @rule("tosa.sigmoid")
    def sigmoid_by_tanh(op):
        return tosa.tanh(op.operands[0] * 0.5) * 0.5 + 0.5

The modules beside this one are the built-in passes, and use nothing but these names.
"""

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.module import Module, build
from tosakit.passes.engine.approximations import approximate
from tosakit.passes.engine.base import Pass, decline
from tosakit.passes.engine.module_pass import module_pass, rewrite
from tosakit.passes.engine.retype import retype
from tosakit.passes.engine.rules import group, rule

__all__ = [
    "Module",
    "Op",
    "Pass",
    "Tensor",
    "approximate",
    "build",
    "decline",
    "group",
    "module_pass",
    "retype",
    "rewrite",
    "rule",
    "tosa",
]
