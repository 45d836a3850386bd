"""Ops that IREE's TOSA validator rejects or its conversion gets wrong. We take most to linalg ourselves."""

from __future__ import annotations

import numpy as np
from iree.compiler import ir, passmanager

from tosakit.compiler import tosa
from tosakit.compiler.backend.iree.legalize.inline import inline, inline_elementwise
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.emit import emit
from tosakit.compiler.tosa.core.types import element_name

_CHECKED = """
    abs add argmax cast ceil clamp clz cos equal erf exp floor gather greater greater_equal identity log maximum minimum
    mul negate pow reciprocal reduce_max reduce_min reduce_product reduce_sum reverse rsqrt sigmoid sin sub tanh tile
    select
"""
_REJECTED_INTEGERS = {
    "tosa.argmax": {"int32", "int64"},
    "tosa.cast": {"int64"},
    "tosa.clz": {"int8", "int16"},
    "tosa.gather": {"int64"},
    "tosa.reduce_product": {"int32", "int64"},
}


@legalizes("tosa.rescale")
def round_once(op: Op) -> Tensor | None:
    """INEXACT_ROUND allows any result within an error bound, and so the exact one."""
    return tosa.rebuild(op, rounding_mode="SINGLE_ROUND") if op.attrs["rounding_mode"] == "INEXACT_ROUND" else None


@legalizes("tosa.mul")
def multiply_by_zero(op: Op) -> Tensor | None:
    """MLIR would fold this to zero, and lose a NaN or an infinity."""
    factors = op.operands[:2]
    if op.result.dtype.kind != "f" or all(x.constant is None or x.constant.any() for x in factors):
        return None
    return inline_elementwise(f"arith.mulf %x0, %x1 : {element_name(op.result.dtype)}", factors, op.result)


@legalizes("tosa.argmax", "tosa.reduce_max", "tosa.reduce_min")
def start_from_infinity(op: Op) -> list[Tensor] | None:
    """MLIR starts from the lowest finite number, which is then the maximum of -inf."""
    dtype = op.operands[0].dtype
    if dtype.kind != "f":
        return None
    if op.name == "tosa.argmax" and op.attrs.get("nan_mode") == "IGNORE":  # -inf must still win against a NaN
        (x,), axis = op.operands, op.attrs["axis"]
        peak = emit("reduce_max", [x], (*x.shape[:axis], 1, *x.shape[axis + 1 :]), dtype, **dict(op.attrs))
        return [tosa.argmax(tosa.cast(tosa.equal(x, peak), np.int8), axis)]
    scratch, inputs = _converted(op)

    def mend(inner: ir.Operation) -> ir.WalkResult:
        value = inner.attributes["value"] if inner.name == "arith.constant" else None
        if isinstance(value, ir.FloatAttr) and abs(value.value) == np.finfo(dtype).max:
            inner.attributes["value"] = ir.FloatAttr.get(value.type, value.value * np.inf)
        return ir.WalkResult.ADVANCE

    scratch.operation.walk(mend)
    return inline(scratch, inputs)


@legalizes(*(f"tosa.{name}" for name in _CHECKED.split()))
def to_linalg(op: Op) -> list[Tensor] | None:
    ends = (op.operands[0], op.result) if op.name in ("tosa.cast", "tosa.select") else op.operands[:1]
    if not any(x.dtype == np.float64 or x.dtype.name in _REJECTED_INTEGERS.get(op.name, ()) for x in ends):
        return None
    return inline(*_converted(op))


def _converted(op: Op) -> tuple[ir.Module, list[Tensor]]:
    """A function that does the op in linalg, and its inputs."""
    scratch, operands = ir.Module.create(), op.operands
    inputs = [x for x in operands if x.constant is None]  # the conversion reads shapes and shifts from their constants
    kind = ir.FunctionType.get([x.mlir.type for x in inputs], [op.result.mlir.type])
    attributes = {"sym_name": ir.StringAttr.get("op"), "function_type": ir.TypeAttr.get(kind)}
    function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(scratch.body))
    block = ir.Block.create_at_start(function.regions[0], kind.inputs)
    with ir.InsertionPoint(block):
        arguments = iter(block.arguments)
        values = [next(arguments) if x.constant is None else x.mlir.owner.clone().result for x in operands]
        copy = op.mlir.clone()
        for position, value in enumerate(values):
            copy.operands[position] = value
        ir.Operation.create("func.return", operands=[copy.result])
    passmanager.PassManager.parse("builtin.module(func.func(tosa-to-linalg))").run(scratch.operation)
    return scratch, inputs
