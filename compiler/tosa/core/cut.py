"""Copying some of a function's ops into a module of their own."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
from iree.compiler import ir

from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import notes
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.compiler.tosa.core.traits import ACCESSES, CONSTANTS
from tosakit.compiler.tosa.ops.control import captured_by
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import UsageError


def reads_of(op: Op) -> list[Tensor]:
    """Its operands, and whatever its regions use from outside."""
    return [*op.operands, *(Tensor(value, op._module) for value in (captured_by(op) if op.mlir.regions else ()))]


def from_constants(ops: Iterable[Op]) -> set[Op]:
    """Those of `ops`, which are in order, that depend on no input and no state: weights, in whatever form."""
    fixed: set[Op] = set()
    for op in ops:
        is_pure = op.name != "tosa.custom" and op.name not in ACCESSES and op.mlir.results and not op.mlir.regions
        if op.name in CONSTANTS or (is_pure and all(x.producer in fixed for x in op.operands)):
            fixed.add(op)
    return fixed


def behind(tensors: Iterable[Tensor], stops: Container[Tensor] = ()) -> set[Op]:
    """The ops that these tensors are computed by, back to the `stops`."""
    found: set[Op] = set()
    pending = list(tensors)
    while pending:
        if (x := pending.pop()) not in stops and (op := x.producer) and op not in found:
            found.add(op)
            pending += reads_of(op)
    return found


def cut(
    module: Module,
    ops: Sequence[Op],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    name: str = "main",
) -> Module:
    """A module of `ops`, which are of one function's body, with the weights and variables that they use.

    Its signature has the scales and zero points that are known. By default, the model's own inputs and outputs keep
    their names, and inner tensors take those of their layers.
    """
    anchor = ops[0].mlir if ops else outputs[0].mlir.owner
    block = anchor if isinstance(anchor, ir.Block) else anchor.operation.block
    source = next(function for function in module.functions if function.mlir == block)
    body, signature = source.ops, source.signature.plain
    fixed, known = from_constants(body), {*inputs, *(y for op in ops for y in op.results)}
    wanted = [x for x in (*outputs, *(x for op in ops for x in reads_of(op))) if x not in known]
    if missing := [x for x in wanted if x.producer not in fixed]:
        raise UsageError(f"the cut needs {missing[0]} from {missing[0].producer or 'the inputs'}; make it an input")
    copied = {*ops, *behind(wanted, known)}

    own = dict(zip(source.results, signature.outputs, strict=True))
    own |= zip(source.arguments, signature.inputs, strict=True)
    taken: set[str] = set()
    specs = _specs(inputs, input_names, own, taken), _specs(outputs, output_names, own, taken)
    part = Module(ir.Module.create(ir.Location.unknown(module.mlir.context)))  # one context, so weights are shared
    with part.function(name, specs[0]) as function:
        values = {x.mlir: argument.mlir for x, argument in zip(inputs, function.arguments, strict=True)}
        _copy_ops((op for op in body if op in copied), values)
        function.returns([Tensor(values[y.mlir]) for y in outputs], specs[1])
    _copy_variables(module, part)
    part.verify()
    return part


def paste(part: Module, module: Module, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The reverse of `cut`: the part's outputs, computed from `inputs` in the function that `module` is building."""
    [function] = part.functions
    values = {argument.mlir: x.mlir for argument, x in zip(function.arguments, inputs, strict=True)}
    _copy_ops(function.ops[:-1], values)
    _copy_variables(part, module)
    return [Tensor(values[y.mlir]) for y in function.results]


def _copy_ops(ops: Iterable[Op], values: dict[ir.Value, ir.Value]) -> None:
    for op in ops:
        copy = op.mlir.clone()
        _redirect(copy.operation, values)
        for old, new in zip(op.mlir.results, copy.results, strict=True):
            values.setdefault(old, new)


def _specs(
    tensors: Sequence[Tensor], names: Sequence[str] | None, own: Mapping[Tensor, TensorSpec], taken: set[str]
) -> list[TensorSpec]:
    specs = []
    for position, x in enumerate(tensors):
        name = stem = names[position] if names is not None else own[x].name if x in own else _layer_of(x)
        count = 0
        while names is None and name in taken:
            name = f"{stem}_{(count := count + 1)}"
        taken.add(name)
        dtype, scale, zero_point = (own[x].dtype, own[x].scale, own[x].zero_point) if x in own else (x.dtype, None, 0)
        if x not in own and x.dtype.kind == "i" and (known := notes.quantization_of(x.mlir)):
            dtype, (scale, zero_point) = np.dtype(f"u{dtype.itemsize}") if known.unsigned else dtype, known[:2]
        specs.append(TensorSpec(name, x.shape, dtype, scale, zero_point))
    return specs


def _layer_of(x: Tensor) -> str:
    assert x.producer
    return short_name(x.producer.origin.layer) or x.producer.name.removeprefix("tosa.")


def _redirect(operation: ir.Operation, values: Mapping[ir.Value, ir.Value]) -> None:
    def visit(inner: ir.Operation) -> ir.WalkResult:
        for position, operand in enumerate(inner.operands):
            if operand in values:
                inner.operands[position] = values[operand]
        return ir.WalkResult.ADVANCE

    operation.walk(visit)


def _copy_variables(module: Module, part: Module) -> None:
    used = {op.attrs["name"] for op in part.walk() if op.name in ACCESSES}
    for declared in reversed(list(module.mlir.body.operations)) if used else ():
        if declared.operation.name == "tosa.variable" and declared.attributes["sym_name"].value in used:
            declared.operation.clone(ip=ir.InsertionPoint.at_block_begin(part.mlir.body))
