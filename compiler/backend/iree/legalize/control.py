"""The loops and conditionals that IREE fails on."""

from __future__ import annotations

from iree.compiler import ir

from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Block, Op, Tensor, Variable
from tosakit.compiler.tosa.core.emit import create
from tosakit.runtime.base.errors import UnsupportedError

_ACCESSES = ("tosa.variable_read", "tosa.variable_write")
_BARRIER = "util.optimization_barrier"


@legalizes("tosa.while_loop")
def keep_what_the_condition_reads(op: Op) -> None:
    """IREE drops a result that only the condition reads, such as a flag, and then crashes on the uneven loop."""
    for argument, result in zip(op.mlir.regions[0].blocks[0].arguments, op.mlir.results, strict=True):
        if any(True for _ in argument.uses) and not any(use.owner.name == _BARRIER for use in result.uses):
            ir.Operation.create(_BARRIER, [result.type], [result]).move_after(op.mlir)


@legalizes("tosa.while_loop", "tosa.cond_if")
def carry_variables(op: Op) -> list[Tensor] | None:
    """IREE overlooks what a region does to a variable, and moves other accesses past it. So values are passed along."""
    is_loop = op.name == "tosa.while_loop"
    accesses = [inner for block in op.regions for inner in block.ops if inner.name in _ACCESSES]
    if not accesses:
        return None
    if is_loop and any(inner.name == "tosa.variable_write" for inner in op.regions[0].ops):
        raise UnsupportedError(f"{op.origin}: a loop's condition cannot write a variable; write it in the loop's body")
    used = {access.attrs["name"]: [*access.results, *access.operands][0] for access in accesses}
    written = {access.attrs["name"] for access in accesses if access.operands}
    variables = [Variable(name, x.shape, x.dtype) for name, x in used.items()]
    kinds = [(x.shape, x.dtype) for x in op.results] + [(x.shape, x.dtype) for x in variables]
    operands = [*op.operands, *(variable.read() for variable in variables)]
    replacement = create(op.name.removeprefix("tosa."), operands, kinds, regions=2)
    for position, block in enumerate(_move_regions(op.mlir, replacement.mlir)):
        extras = zip(used, operands[-len(used) :], strict=True)
        current = {name: Tensor(block.add_argument(x.mlir.type, op.mlir.location)) for name, x in extras}
        *body, terminator = Block(block).ops
        for access in (inner for inner in body if inner.name in _ACCESSES):
            if access.results:
                access.result.mlir.replace_all_uses_with(current[access.attrs["name"]].mlir)
            else:
                current[access.attrs["name"]] = access.operands[0]
            access.mlir.erase()
        if position or not is_loop:
            with ir.InsertionPoint(terminator.mlir):
                create("yield", [*terminator.operands, *current.values()], [])
            terminator.mlir.erase()
    for variable, value in zip(variables, replacement.results[len(op.results) :], strict=True):
        if variable.name in written:
            variable.write(value)
    return replacement.results[: len(op.results)]


def _move_regions(source: ir.Operation, target: ir.Operation) -> list[ir.Block]:
    for old, new in zip(source.regions, target.regions, strict=True):
        old.blocks[0].append_to(new)
    return [region.blocks[0] for region in target.regions]


def _is_nested(op: Op) -> bool:
    parent = op.mlir.parent
    while parent is not None and parent.name != op.name:
        parent = parent.parent
    return parent is not None


def _truth(condition: Tensor) -> ir.Value:
    return ir.Operation.create("tensor.extract", [ir.IntegerType.get_signless(1)], [condition.reshape(()).mlir]).result


@legalizes("tosa.while_loop", "tosa.cond_if")
def to_scf(op: Op) -> list[Tensor] | None:
    """IREE cannot convert a loop in a loop, or a conditional in a conditional."""
    if not _is_nested(op):
        return None
    is_loop, operands = op.name == "tosa.while_loop", list(op.mlir.operands)
    name, inputs = ("scf.while", operands) if is_loop else ("scf.if", [_truth(op.operands[0])])
    replacement = ir.Operation.create(name, [result.type for result in op.mlir.results], inputs, regions=2)
    for position, block in enumerate(_move_regions(op.mlir, replacement)):
        terminator = block.operations[len(block.operations) - 1]
        with ir.InsertionPoint(terminator):
            if is_loop and position == 0:
                ir.Operation.create("scf.condition", [], [_truth(Tensor(terminator.operands[0])), *block.arguments])
            else:
                ir.Operation.create("scf.yield", [], list(terminator.operands))
        terminator.erase()
        for operand in [] if is_loop else operands[1:]:  # scf.if's branches read outer values directly
            block.arguments[0].replace_all_uses_with(operand)
            block.erase_argument(0)
    return [Tensor(result) for result in replacement.results]
