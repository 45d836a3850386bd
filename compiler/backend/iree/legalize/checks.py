"""Conditions that a call must meet, as assertions of IREE's VM."""

from __future__ import annotations

from iree.compiler import ir

from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.ops import checks


def fail_unless(condition: Tensor, message: str) -> None:
    truth = ir.Operation.create("tensor.extract", [ir.IntegerType.get_signless(1)], [condition.mlir]).result
    ir.Operation.create("cf.assert", [], [truth], {"msg": ir.StringAttr.get(message)})


@legalizes("tosakit.require")
def require(op: Op) -> Tensor:
    condition, value = op.operands
    fail_unless(condition, checks.message_of(op))
    return value
