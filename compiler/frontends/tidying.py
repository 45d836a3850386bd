"""What a frontend does to a function once it is built."""

from __future__ import annotations

from typing import Any

from tosakit.compiler.tosa.core.graph import Block, ops_within
from tosakit.compiler.tosa.ops.checks import is_check


def tidy(block: Block) -> None:
    """Give each weight one op however many layers use it, and drop the results that nothing reads."""
    first: dict[Any, Any] = {}
    for op in block.ops:
        if op.name == "tosa.const" and not (values := op.mlir.attributes["values"]).is_splat:
            value = op.mlir.results[0]
            if (shared := first.setdefault(values, value)) != value:
                value.replace_all_uses_with(shared)
    for op in reversed(block.ops):
        is_unused = len(op.mlir.results) and not any(True for result in op.mlir.results for _ in result.uses)
        if is_unused and not any(is_check(x) or x.name == "tosa.variable_write" for x in ops_within(op)):
            op.mlir.erase()
