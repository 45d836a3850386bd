"""The sizes of buffers in IREE's `stream` IR.

Every shape is static, so each size is a constant, but state and loops hand some on through globals and branches.
"""

from __future__ import annotations

from collections import defaultdict

from iree.compiler import ir

from tosakit.compiler.tosa import Block


class Sizes:
    def __init__(self, module: ir.Module) -> None:
        self._sources: dict[ir.Value | str, list[ir.Value]] = defaultdict(list)  # of block arguments and of globals
        for op in Block(module.body).walk():
            if op.name == "util.global.store":
                self._sources[str(op.mlir.attributes["global"])].append(op.mlir.operands[0])
            elif op.name in ("cf.br", "cf.cond_br"):
                passed = list(op.mlir.operands)[op.name == "cf.cond_br" :]
                arguments = [argument for block in op.mlir.successors for argument in block.arguments]
                for argument, value in zip(arguments, passed, strict=True):
                    self._sources[argument].append(value)

    def of(self, value: ir.Value) -> int:
        """The largest that `value` can be."""
        return self._resolve(value, {})

    def _resolve(self, value: ir.Value, known: dict[ir.Value, int]) -> int:
        if value not in known:
            known[value] = 0  # going round a loop again adds nothing
            known[value] = self._evaluate(value, known)
        return known[value]

    def _evaluate(self, value: ir.Value, known: dict[ir.Value, int]) -> int:
        if isinstance(value.owner, ir.Block):
            return self._largest(self._sources[value], known)
        op = value.owner.operation
        match op.name:
            case "arith.constant":
                return int(op.attributes["value"].value)
            case "util.global.load":
                return self._largest(self._sources[str(op.attributes["global"])], known)
            case "arith.addi":
                return sum(self._resolve(operand, known) for operand in op.operands)
            case "util.align":
                size, alignment = (self._resolve(operand, known) for operand in op.operands)
                return size + -size % max(alignment, 1)
        return self._largest([x for x in op.operands if isinstance(x.type, ir.IndexType)], known)

    def _largest(self, values: list[ir.Value], known: dict[ir.Value, int]) -> int:
        return max((self._resolve(value, known) for value in values), default=0)
