"""Replacing a costly formula of one int8 value, such as a quantized swish, with a table of its 256 results."""

from __future__ import annotations

from collections import Counter

from tosakit.compiler import tosa
from tosakit.compiler.cpu.codegen.elementwise import COSTS
from tosakit.compiler.cpu.codegen.expression import is_elementwise
from tosakit.compiler.cpu.codegen.value import I8
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import Pattern, Rewriter
from tosakit.compiler.tosa.patterns.formula import of_one_tensor


def tabulate(module: Module) -> Counter[str]:
    formulas = of_one_tensor(module.walk(), _is_exact)

    def as_table(op: Op) -> Tensor:
        return tosa.table(formulas[op.result].inputs[0], formulas[op.result].table())

    unused: set[Op] = set()
    with Rewriter(module) as rewriter:
        for y, formula in reversed(formulas.items()):  # users first, so that what only they needed is known by its turn
            last = formula.ops[-1]
            pays = y.dtype == I8 and sum(COSTS.get(op.name, 1) for op in formula.ops) > COSTS["tosa.table"] + 2
            if unused.issuperset(y.users) or (pays and rewriter.rewrite(last, Pattern(as_table))):
                unused.add(last)
    return rewriter.hits


def _is_exact(op: Op, source: Tensor) -> bool:
    """Only for integer ops does NumPy give just what the kernels would."""
    return source.dtype == I8 and is_elementwise(op) and all(x.dtype.kind != "f" for x in (*op.operands, op.result))
