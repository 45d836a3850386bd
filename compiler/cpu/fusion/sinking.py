"""Moving into a loop what was computed for all its trips at once, where a trip reads only its own row.

    sums = x @ w                                      for t in range(steps):
    for t in range(steps):                    ->          state = step(x[t] @ w, state)
        state = step(sums[t], state)

An LSTM's gates for a whole sequence take more memory than all the rest of it. The work stays the same.
"""

from __future__ import annotations

from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import rewrite_all
from tosakit.compiler.tosa.core.traits import ALIASES, ELEMENTWISE, PARAMETERS


def sink_into_loops(module: Module) -> None:
    for loop in [op for op in module.walk() if op.name == "tosa.while_loop"]:
        for position, items in enumerate(loop.operands):
            if (gather := _only_reader(loop, position)) and (layers := _by_rows(items)):
                _sink(loop, position, gather, layers)
    rewrite_all(module, [])  # which erases what is left unused


def _only_reader(loop: Op, position: int) -> Op | None:
    """The gather of one row, if the loop does nothing else with this value but hand it on."""
    (test, body), items = loop.regions, loop.regions[1].arguments[position]
    uses = sum(1 for x in (test.arguments[position], items, loop.results[position]) for _ in x.mlir.uses)
    if uses != 2 or body.ops[-1].operands[position] != items:
        return None
    gathers = (op for op in items.users if op.name == "tosa.gather" and op in body.ops and op.operands[0] == items)
    return next((op for op in gathers if op.operands[1].size == 1), None)


def _by_rows(items: Tensor) -> list[Op]:
    """The ops that make each row from one row of another tensor, back to where that is smallest."""
    rows, x = items.shape[1], items
    layers: list[Op] = []
    best, least = 0, _bytes(items)
    while (op := x.producer) and len(x.users) == 1 and _keeps_rows_apart(op, rows):
        layers.append(op)
        x = _varying(op)[0]
        if _bytes(x) < least:
            best, least = len(layers), _bytes(x)
    return layers[:best][::-1]


def _bytes(x: Tensor) -> int:
    return x.size * x.dtype.itemsize


def _varying(op: Op) -> list[Tensor]:
    return [x for x in op.operands if x.constant is None]


def _keeps_rows_apart(op: Op, rows: int) -> bool:
    if op.name in ALIASES:
        return len(_varying(op)) == 1
    if len(varying := _varying(op)) != 1 or any(x.shape[-1:] != (x.size // rows,) for x in (*varying, op.result)):
        return False
    if op.name in ELEMENTWISE:
        data = op.operands[: len(op.operands) - len(PARAMETERS.get(op.name, ()))]
        return all(x in varying or x.size == x.shape[-1] for x in data)
    if op.name not in ("tosa.conv2d", "tosa.matmul") or varying != op.operands[:1]:
        return False
    weights = op.operands[1]
    return (
        weights.shape[0] == 1 if op.name == "tosa.matmul" else weights.shape[1:3] == (1, 1) and not any(op.attrs["pad"])
    )


def _sink(loop: Op, position: int, gather: Op, layers: list[Op]) -> None:
    with ir.InsertionPoint(loop.mlir), loop.mlir.location:
        source = _varying(layers[0])[0].reshape(1, loop.operands[position].shape[1], -1)
        loop.mlir.operands[position] = source.mlir
    for x in (loop.results[position], *(region.arguments[position] for region in loop.regions)):
        x.mlir.set_type(types.tensor_type(source.shape, source.dtype))
    with ir.InsertionPoint(gather.mlir), gather.mlir.location:
        row = tosa.gather(Tensor(loop.regions[1].mlir.arguments[position]), gather.operands[1])
        for op in (op for op in layers if op.name not in ALIASES):
            with op.mlir.location:
                operands = [
                    row.reshape(*[1] * (x.rank - 1), -1) if x.constant is None else x.numpy() for x in op.operands
                ]
                row = tosa.rebuild(op, operands)
        gather.result.mlir.replace_all_uses_with(row.reshape(gather.result.shape).mlir)
    gather.mlir.erase()
