"""Giving a model's assertions, which pass through the converter as lookups, a message of their own."""

from __future__ import annotations

import json

from iree.compiler import ir

from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.compiler.tosa.ops import checks

LOOKUP = "tosakit_assertion"  # the name of each, in the scope of the op that it stands for


def name_assertions(module: Module) -> None:
    for op in filter(checks.is_check, module.walk()):
        scope, found, _ = short_name(op.origin.layer).partition(f"/{LOOKUP}")
        if found:
            options = json.dumps({"message": f"the assertion {scope.removesuffix('/AssertGuard')!r} does not hold"})
            op.mlir.attributes["implementation_attrs"] = ir.StringAttr.get(options, module.mlir.context)
