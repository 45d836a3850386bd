"""Bringing in ops of other dialects, which the TOSA builder does not know, from a scratch function."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import types


def type_of(x: Tensor) -> str:
    return str(types.tensor_type(x.shape, x.dtype))


def inline_text(text: str, results: Sequence[str], **operands: Tensor) -> list[Tensor]:
    """Insert the ops in `text`, in which `%name` is that operand. `results` are as `%value : type`."""
    arguments = ", ".join(f"%{name}: {type_of(x)}" for name, x in operands.items())
    values, kinds = (", ".join(column) for column in zip(*(result.split(" : ") for result in results), strict=True))
    scratch = ir.Module.parse(f"func.func @ops({arguments}) -> ({kinds}) {{ {text}\n return {values} : {kinds} }}")
    return inline(scratch, list(operands.values()))


def inline_elementwise(scalar_op: str, operands: Sequence[Tensor], like: Tensor) -> Tensor:
    """`scalar_op` reads `%x0`, `%x1` and so on. The operands have the rank of `like`, and are broadcast to it."""
    axes = ", ".join(f"d{axis}" for axis in range(like.rank))

    def indices(x: Tensor) -> str:
        return ", ".join(f"d{axis}" if size == like.shape[axis] else "0" for axis, size in enumerate(x.shape))

    named = {f"tensor{i}": x for i, x in enumerate(operands)}
    maps = ", ".join(f"affine_map<({axes}) -> ({indices(x)})>" for x in (*operands, like))
    iterators, kind = ", ".join(['"parallel"'] * like.rank), type_of(like)
    scalars = ", ".join(f"%x{i}: {types.element_name(x.dtype)}" for i, x in enumerate((*operands, like)))
    inputs = ", ".join(f"%{name}" for name in named) + " : " + ", ".join(map(type_of, operands))
    text = f"""%empty = tensor.empty() : {kind}
        %result = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}
            ins({inputs}) outs(%empty : {kind}) {{
        ^bb0({scalars}):
          %y = {scalar_op}
          linalg.yield %y : {types.element_name(like.dtype)}
        }} -> {kind}"""
    return inline_text(text, [f"%result : {kind}"], **named)[0]


def inline(scratch: ir.Module, operands: Sequence[Tensor]) -> list[Tensor]:
    """Move the body of the module's only function to the insertion point, and return its results."""
    function = scratch.body.operations[0].operation
    block = function.regions[0].blocks[0]
    for argument, operand in zip(block.arguments, operands, strict=True):
        argument.replace_all_uses_with(operand.mlir)
    *operations, terminator = list(block.operations)
    results = [Tensor(value) for value in terminator.operands]
    for operation in operations:
        operation.operation.location = ir.Location.current
        ir.InsertionPoint.current.insert(operation.detach_from_parent())
    function.erase()
    return results
