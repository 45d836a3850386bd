"""Two int8 products of one row each by the same weights, as one product of two rows, which reads them once.

Every int16 dense layer is such a pair: a product for the high bytes of its input, and one for the low bytes.
"""

from __future__ import annotations

import numpy as np
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.cpu.codegen.value import I8, I32
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.traits import ALIASES, CONSTANTS, ELEMENTWISE

_MOST_OPS_MOVED = 12


def pair_products(module: Module) -> None:
    waiting: list[tuple[Op, Weights]] = []
    for op in [op for op in module.walk() if _has_one_row(op)]:
        if (weights := Weights.of(op)) is None:
            continue
        first = next((pair for pair in reversed(waiting) if _are_alike(*pair, op, weights)), None)
        if first and _move_inputs_before(op, first[0]):
            waiting.remove(first)
            _merge([first, (op, weights)])
        else:
            waiting.append((op, weights))


def _has_one_row(op: Op) -> bool:
    if op.name not in ("tosa.conv2d", "tosa.matmul") or op.operands[0].dtype != I8:
        return False
    return op.result.size == op.result.shape[-1] and not any(op.attrs.get("pad", ()))


def _are_alike(a: Op, a_weights: Weights, b: Op, b_weights: Weights) -> bool:
    def form(op: Op, weights: Weights) -> tuple[object, ...]:
        return op.name, op.mlir.block, op.operands[0].shape, op.attrs.get("dilation"), weights.weight_zp

    return form(a, a_weights) == form(b, b_weights) and np.array_equal(a_weights.stored, b_weights.stored)


def _move_inputs_before(second: Op, first: Op) -> bool:
    """Unless that takes more than a few elementwise ops, or the first one's own result."""
    late: list[Op] = []
    pending = second.operands[:1]
    while pending:
        op = pending.pop().producer
        if op is None or op in late or op.mlir.block != first.mlir.block or op.mlir.is_before_in_block(first.mlir):
            continue
        if op.name not in (*ALIASES, *CONSTANTS, *ELEMENTWISE) or len(late) == _MOST_OPS_MOVED:
            return False
        late.insert(sum(each.mlir.is_before_in_block(op.mlir) for each in late), op)
        pending += op.operands
    for op in late:
        op.mlir.move_before(first.mlir)
    return True


def _merge(pair: list[tuple[Op, Weights]]) -> None:
    """Their biases and their inputs' zero points may differ, so those are added afterwards."""
    first = pair[0][0]
    axis = int(first.name == "tosa.matmul")
    with ir.InsertionPoint(first.mlir), first.mlir.location:
        rows = tosa.concat([op.operands[0] for op, _ in pair], axis)
        no_bias = [] if axis else [np.zeros(1, I32)]
        both = tosa.rebuild(first, [rows, first.operands[1], *no_bias, np.zeros(1, I8), first.operands[-1]])
        for row, (op, weights) in enumerate(pair):
            op.result.mlir.replace_all_uses_with((tosa.narrow(both, axis, row, 1) + weights.folded_bias()).mlir)
