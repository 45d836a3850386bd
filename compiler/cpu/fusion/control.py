"""Loops, conditionals and checks as stages and jumps. Every value is handed on by a `Move`, and few of those stay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from iree.compiler import ir

from tosakit.compiler.cpu.fusion.statements import Check, Control, Flow, Jump, Label, Move, Statement, Storage, in_line
from tosakit.compiler.cpu.kernels.stage import Options
from tosakit.compiler.tosa import Block, Op, Tensor
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.ops import checks

# The statements of a region, which end by moving what it yields to these tensors. None discards a value.
Fuser: TypeAlias = Callable[[Block, Sequence[Tensor | None]], list[Statement]]


def loop(op: Op, fuse: Fuser, options: Options) -> Flow | None:
    """The loop's results hold the carried values throughout. None if an op inside has no kernel."""
    test, body = op.regions
    carried = [None if _is_idle(op, position) else result for position, result in enumerate(op.results)]
    # One trip's results may be the last one's in another order, so they are all complete before any is handed on.
    following = [None if x is None else Storage(x) for x in carried]
    flag, top, end = Storage(test.ops[-1].operands[0]), Label(), Label()
    return _flow(
        *_moves(op.operands, carried, options),
        top,
        *_arguments(carried, test, options),
        *fuse(test, [flag]),
        Jump(end, unless=flag),
        *_arguments(carried, body, options),
        *fuse(body, following),
        *_moves(following, carried, options),
        Jump(top),
        end,
    )


def conditional(op: Op, fuse: Fuser, options: Options) -> Flow | None:
    (condition, *inputs), (then, otherwise) = op.operands, op.regions
    flag, second, end = Storage(condition), Label(), Label()
    return _flow(
        Move(condition, flag, options),
        Jump(second, unless=flag),
        *_arguments(inputs, then, options),
        *fuse(then, op.results),
        Jump(end),
        second,
        *_arguments(inputs, otherwise, options),
        *fuse(otherwise, op.results),
        end,
    )


def check(op: Op, options: Options) -> Flow:
    condition, value = op.operands
    flag = Storage(condition)
    return Flow([Move(condition, flag, options), Check(flag, checks.message_of(op)), Move(value, op.result, options)])


def _flow(*statements: Statement | Control) -> Flow | None:
    return None if any(isinstance(statement, Op) for statement in statements) else Flow(in_line(statements))


def _moves(sources: Sequence[Tensor | None], targets: Sequence[Tensor | None], options: Options) -> list[Move]:
    return [Move(a, b, options) for a, b in zip(sources, targets, strict=True) if a is not None and b is not None]


def _arguments(values: Sequence[Tensor | None], region: Block, options: Options) -> list[Move]:
    arguments = region.arguments
    return _moves(values[: len(arguments)], [x if x.users else None for x in arguments], options)


def _is_invariant(op: Op, position: int) -> bool:
    body = op.regions[1]
    return body.ops[-1].operands[position] == body.arguments[position]


def _is_idle(op: Op, position: int) -> bool:
    """Whether a carried value only goes round."""
    tested, current = (region.arguments[position] for region in op.regions)
    uses = sum(1 for x in (tested, current, op.results[position]) for _ in x.mlir.uses)
    return uses == 1 and _is_invariant(op, position)


def forward_constants(module: Module) -> None:
    """Give a region its own copy of each constant that is passed to it, so that kernels can pack it as weights."""
    for op in [op for op in module.walk() if op.name in ("tosa.while_loop", "tosa.cond_if")]:
        is_loop = op.name == "tosa.while_loop"
        for position, operand in enumerate(op.operands[0 if is_loop else 1 :]):
            constant = operand.producer
            if constant is None or constant.name != "tosa.const" or (is_loop and not _is_invariant(op, position)):
                continue
            for region in (region for region in op.regions if region.arguments):
                copy = constant.mlir.clone(ip=ir.InsertionPoint.at_block_begin(region.mlir))
                region.arguments[position].mlir.replace_all_uses_with(copy.result)
            if is_loop:
                body = op.regions[1]
                body.ops[-1].mlir.operands[position] = body.arguments[position].mlir
                op.results[position].mlir.replace_all_uses_with(operand.mlir)
