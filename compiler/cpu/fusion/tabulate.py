"""Replacing a costly formula of one int8 value, such as a quantized swish, with a table of its 256 results."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.cpu.codegen.elementwise import COSTS
from tosakit.compiler.cpu.codegen.expression import data_operands, is_elementwise
from tosakit.compiler.cpu.codegen.value import I8
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.evaluate import EVALUATORS
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import Pattern, Rewriter
from tosakit.compiler.tosa.core.types import Array

_EVERY_VALUE = np.arange(-128, 128).astype(I8)


@dataclass(frozen=True)
class _Formula:
    source: Tensor
    results: Array
    cost: int = 0


def tabulate(module: Module) -> Counter[str]:
    formulas: dict[Tensor, _Formula] = {}
    for op in module.walk():
        if is_elementwise(op) and (formula := _formula_of(op, formulas)):
            formulas[op.result] = formula

    def as_table(op: Op) -> Tensor:
        return tosa.table(formulas[op.result].source, formulas[op.result].results)

    unused: set[Op] = set()
    with Rewriter(module) as rewriter:
        for y, formula in reversed(formulas.items()):  # users first, so that what only they needed is known by its turn
            assert y.producer
            pays = y.dtype == I8 and formula.cost > COSTS["tosa.table"] + 2
            if unused.issuperset(y.users) or (pays and rewriter.rewrite(y.producer, Pattern(as_table))):
                unused.add(y.producer)
    return rewriter.hits


def _formula_of(op: Op, formulas: dict[Tensor, _Formula]) -> _Formula | None:
    """Only integer ops qualify, for which NumPy gives just what the kernels would."""
    data, y = data_operands(op), op.result
    varying = {x: formulas.get(x) or _Formula(x, _EVERY_VALUE) for x in data if x.constant is None}
    sources = {formula.source for formula in varying.values()}
    if len(sources) != 1 or any(x.dtype.kind == "f" for x in (*data, y)):
        return None
    [source] = sources
    fixed = [x for x in op.operands[: 1 if op.name == "tosa.table" else None] if x not in varying]
    if (source.dtype, source.shape) != (I8, y.shape) or any(x.size > 1 for x in fixed):
        return None
    operands = [varying[x].results if x in varying else x.numpy().reshape(-1) for x in op.operands]
    with np.errstate(all="ignore"):
        results = EVALUATORS[op.name.removeprefix("tosa.")](*operands, dtype=y.dtype, **op.attrs)
    cost = COSTS.get(op.name, 1) + sum(formula.cost for formula in varying.values())
    return _Formula(source, np.asarray(results).astype(y.dtype), cost)
