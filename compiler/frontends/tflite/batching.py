"""Turning a function of one item into a function of a batch, in which no item can touch another.

The items of a tensor lie one after another along its first axis. An op that leaves that axis alone takes them all at
once, and any other is repeated for each item.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.frameworks.litert.batches import Batch
from tosakit.compiler.frontends.tflite.entry_points import EntryPoint
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import sizes, traits, types
from tosakit.compiler.tosa.core.module import Function
from tosakit.compiler.tosa.core.types import Shape
from tosakit.runtime.abi.signature import Length
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError

_ON_IMAGES = (*traits.CONVOLUTIONS, "tosa.avg_pool2d", "tosa.max_pool2d", "tosa.resize")
_ON_AN_AXIS = (*traits.REDUCTIONS, "tosa.argmax", "tosa.concat", "tosa.reverse")
# How many operands have a batch of their own on the first axis, and which one may take the items as more rows.
_OWN_BATCH = {"tosa.matmul": (2, 0), "tosa.gather": (2, 1), "tosa.scatter": (3, None)}


def for_one_item(entry: EntryPoint, positions: Collection[int]) -> tuple[EntryPoint, str | None]:
    """The entry point with a batch of 1, and the name of the batch if a call may make that smaller."""
    shapes, lengths, batches = list(entry.input_shapes), dict(entry.lengths), []
    for position in positions:
        name, shapes[position] = entry.input_names[position], (1, *shapes[position][1:])
        batches.append(lengths.get(name, entry.input_shapes[position])[0])
        if name in lengths:
            lengths[name] = (1, *lengths[name][1:])
    symbols, others = sizes.symbols_in(*batches), sizes.symbols_in(*(n for shape in lengths.values() for n in shape))
    if any(batch != batches[0] for batch in batches) or set(symbols) & set(others):
        raise sizes.VaryingSize(*batches)
    return replace(entry, input_shapes=shapes, lengths=lengths), symbols[0].name if symbols else None


def take_batch(function: Function, batch: Batch, positions: Collection[int], length: str | None = None) -> None:
    """Rewrite `function`, whose arguments at `positions` get an item in each row. `length` names how many there are."""
    if any(op.name in traits.ACCESSES for op in function.walk()):
        raise UnsupportedError("it has state and a batch of 1 built in; convert it again for the batch that you need")
    signature, (*ops, end) = function.signature, function.ops
    items, count = _Items(batch.size), len(signature.outputs)
    with function.operation.context, function.operation.location:
        given = [_add_length(function)] if length else []
        for position in positions:
            with ir.InsertionPoint((ops[0] if ops else end).mlir):
                items.grow_argument(function.arguments[position], *given)
        for op in ops:
            with ir.InsertionPoint(op.mlir), op.mlir.location:
                items.rewrite(op)
        with ir.InsertionPoint(function.mlir), end.mlir.location:
            results, cut_sizes = end.operands[:count], end.operands[count:]
            if any(map(items.holds, cut_sizes)):
                raise UnsupportedError("each item of the batch would give another size; call it with one at a time")
            end.mlir.erase()
            outputs = [items.every(y).reshape(batch.shape_of(items.shape(y))) for y in results]
            function.returns([*outputs, *cut_sizes, *given * count])
    cuts = [(at, axis + outputs[at].rank - len(signature.outputs[at].shape)) for at, axis in signature.cuts]
    lengths = [each._replace(split=()) for each in signature.lengths]
    if length:
        lengths.append(Length(length, tuple((position, 0) for position in positions), split=(0,) * count))
        cuts += [(position, 0) for position in range(count)]
    taken, returned = (
        tuple(replace(spec, shape=x.shape) for spec, x in zip(side, tensors, strict=False))
        for side, tensors in ((signature.inputs, function.arguments), (signature.outputs, outputs))
    )
    function.describe(replace(signature, inputs=taken, outputs=returned, lengths=tuple(lengths), cuts=tuple(cuts)))


def _add_length(function: Function) -> Tensor:
    function.mlir.add_argument(types.tensor_type((1,), np.dtype(np.int32)), function.operation.location)
    return function.arguments[-1]


class _Items:
    def __init__(self, count: int) -> None:
        self._count = count
        self._shapes: dict[Tensor, Shape] = {}  # of one item, for each tensor that holds them all
        self._repeated = 0

    def shape(self, x: Tensor) -> Shape:
        return self._shapes.get(x, x.shape)

    def grow(self, x: Tensor) -> None:
        shape = self._shapes[x] = x.shape
        x.mlir.set_type(types.tensor_type(self._grown(shape), x.dtype))

    def grow_argument(self, x: Tensor, count: Tensor | None = None) -> None:
        """Rows past `count` may hold anything, which could fail a check, so the last true one takes their place."""
        users, shape = x.users, x.shape
        self.grow(x)
        if count is not None:
            rows = tosa.take(Tensor(x.mlir), tosa.minimum(tosa.arange(self._count), count - 1))
            self._shapes[rows] = shape
            for user in users:
                for position, operand in enumerate(user.operands):
                    if operand == x:
                        user.mlir.operands[position] = rows.mlir

    def holds(self, x: Tensor) -> bool:
        return x in self._shapes

    def every(self, x: Tensor) -> Tensor:
        """`x` for each item, whether or not it depends on them."""
        if x in self._shapes:
            return x
        return tosa.broadcast_to(x[None], (self._count, *x.shape)).reshape(self._grown(x.shape))

    def rewrite(self, op: Op) -> None:
        operands = op.operands
        batched = [position for position, x in enumerate(operands) if x in self._shapes]
        if not batched:
            return
        if op.name == "tosa.reshape":
            self._replace(op, [operands[0].reshape(self._grown(op.result.shape))])
        elif op.name == "tosa.slice" and op.result.shape[0] == self.shape(operands[0])[0]:
            self._replace(op, [tosa.slice(operands[0], operands[1].numpy().tolist(), self._grown(op.result.shape))])
        elif (rows := self._as_rows(op, batched)) is not None:
            self._replace(op, [rows])
        elif (spread := self._leaves_first_axis(op, batched)) is not None:
            for position in spread:
                op.mlir.operands[position] = self.every(operands[position]).mlir
            self.grow(op.result)
        else:
            self._replace(op, self._one_by_one(op, batched))

    def _grown(self, shape: Shape) -> Shape:
        grown = (self._count * shape[0], *shape[1:]) if shape else (self._count,)
        limits.check_shape(grown)
        return grown

    def _as_rows(self, op: Op, batched: Sequence[int]) -> Tensor | None:
        """A matrix or a table that all items share is not copied for each."""
        if op.name not in _OWN_BATCH or batched != [rows := _OWN_BATCH[op.name][1]] or rows is None:
            return None
        if op.result.shape[0] != 1 or types.is_int48(op.result.dtype):  # TOSA cannot reshape an int48
            return None
        operands = op.operands
        operands[rows] = operands[rows].reshape(1, -1, *operands[rows].shape[2:])
        return tosa.rebuild(op, operands).reshape(self._grown(op.result.shape))

    def _leaves_first_axis(self, op: Op, batched: Sequence[int]) -> Sequence[int] | None:
        """If the op does, the positions of the operands that it needs for each item."""
        shapes = [self.shape(x) for x in op.operands]
        if len(op.results) != 1 or not op.result.rank:
            return None
        if op.name in traits.ELEMENTWISE and not (op.attrs.get("per_channel") and op.result.rank == 1):
            data = range(len(shapes) - len(traits.PARAMETERS.get(op.name, ())))
            whole = [position for position in data if shapes[position][0] == op.result.shape[0]]
            return None if not set(batched) <= set(whole) else whole if op.result.shape[0] > 1 else []
        if op.name in _ON_AN_AXIS:
            return range(len(shapes)) if op.attrs["axis"] else None
        if op.name in _OWN_BATCH:
            return range(_OWN_BATCH[op.name][0])
        match op:
            case Op("tosa.transpose"):
                leaves = op.attrs["perms"][0] == 0
            case Op("tosa.pad" | "tosa.tile"):
                leaves = op.result.shape[0] == shapes[0][0]
            case _:
                leaves = op.name in _ON_IMAGES
        return [] if leaves and batched == [0] else None

    def _one_by_one(self, op: Op, batched: Sequence[int]) -> list[Tensor]:
        self._repeated += self._count
        if self._repeated > limits.MAX_OPS or any(types.is_int48(y.dtype) for y in op.results):
            raise UnsupportedError(f"{op.origin} cannot be repeated for {self._count} items; convert it for that batch")
        operands, copies = op.operands, []
        parts = {position: tosa.split(operands[position], self._count, 0) for position in batched}
        for item in range(self._count):
            values = {i: parts[i][item].reshape(self.shape(operands[i])).mlir for i in batched}
            copy = op.mlir.clone()
            for position, value in values.items():
                copy.operands[position] = value
            copies.append([y if y.rank else y.reshape(1) for y in Op(copy).results])
        return [tosa.concat(results, 0) for results in zip(*copies, strict=True)]

    def _replace(self, op: Op, results: Sequence[Tensor]) -> None:
        for old, new in zip(op.results, results, strict=True):
            new = tosa.identity(new) if self._shapes.get(new, old.shape) != old.shape else new
            self._shapes[new] = old.shape
            old.mlir.replace_all_uses_with(new.mlir)
        op.mlir.erase()
