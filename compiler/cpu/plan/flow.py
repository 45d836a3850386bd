"""The ops of IREE's flow dialect that launch a dispatch."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from tosakit.compiler.cpu.codegen.library import Library
from tosakit.compiler.cpu.codegen.pool import Pool
from tosakit.compiler.cpu.codegen.value import F32, I8
from tosakit.compiler.cpu.plan.dispatch import Dispatch
from tosakit.compiler.tosa import types
from tosakit.compiler.tosa.types import Array

_WEIGHTS, _FIRST_INPUT = 1, 2  # operands


def launch(dispatch: Dispatch, inputs: Sequence[ir.Value]) -> tuple[ir.Operation, list[ir.Value]]:
    """The op, which still needs `attach_weights`, and the values of the dispatch's outputs."""
    constants = _constant(_resource(dispatch.symbol, dispatch.constants))
    operands = [constants, constants, *inputs]
    arena = [types.tensor_type([dispatch.arena_bytes], I8)] if dispatch.arena_bytes else []
    results = [*arena, *(x.mlir.type for x in dispatch.outputs)]
    tied = [-1] * len(arena)
    tied += [_FIRST_INPUT + dispatch.inputs.index(x) if x in dispatch.inputs else -1 for x in dispatch.outputs]
    if dispatch.sync_bytes:
        results.append(types.tensor_type([dispatch.sync_bytes], I8))
        tied.append(len(operands))
        zero = _constant(ir.IntegerAttr.get(types.element_type(I8), 0))
        operands.append(ir.Operation.create("flow.tensor.splat", results[-1:], [zero]).result)
    attributes = {
        "entry_points": ir.ArrayAttr.get([ir.SymbolRefAttr.get([Library.symbol, dispatch.symbol])]),
        "tied_operands": ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), index) for index in tied]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, len(operands), 0, 0]),
    }
    op = ir.Operation.create("flow.dispatch", results, operands, attributes)
    return op, list(op.results)[len(arena) :][: len(dispatch.outputs)]


def attach_weights(module: ir.Module, pool: Pool, launches: Sequence[ir.Operation]) -> None:
    """As a parameter, which iree-compile imports and embeds."""
    kind = types.tensor_type([pool.size // 4], F32)  # of integers, IREE would take seconds to find the range
    declaration = f'util.global private @{pool.name} = #flow.parameter.named<""::"{pool.name}"> : {kind}'
    ir.Operation.parse(declaration).operation.clone(ip=ir.InsertionPoint.at_block_begin(module.body))
    attributes = {"global": ir.FlatSymbolRefAttr.get(pool.name), "is_immutable": ir.UnitAttr.get()}
    for op in launches:
        load = ir.Operation.create("util.global.load", [kind], attributes=attributes, ip=ir.InsertionPoint(op))
        op.operands[_WEIGHTS] = load.result


def _resource(name: str, data: Array) -> ir.Attribute:
    """It refers to the array, where dense elements would copy it."""
    return ir.DenseResourceElementsAttr.get_from_buffer(data, name, types.tensor_type(data.shape, I8), alignment=8)


def _constant(value: ir.Attribute) -> ir.Value:
    return ir.Operation.create("arith.constant", [value.type], attributes={"value": value}).result
