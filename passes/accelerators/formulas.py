"""A run of elementwise ops as a function that can be evaluated now, to learn what it computes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.tosa.core.traits import ELEMENTWISE
from tosakit.compiler.tosa.core.types import Array
from tosakit.passes import Op, Tensor, tosa
from tosakit.passes.matching import is_per_channel, split_operands


@dataclass(frozen=True)
class Formula:
    """`ops`, in order, compute `result` from `inputs` element by element."""

    result: Tensor
    ops: list[Op]
    inputs: list[Tensor]

    @classmethod
    def ending_at(cls, last: Op) -> Formula:
        """As far back as the source op goes."""
        origin, ops, inputs = last.origin, dict[Op, None](), dict[Tensor, None]()
        pending = [(last.result, False)]
        while pending:
            x, expanded = pending.pop()
            op = x.producer
            if op is None or op.origin != origin or not _is_pointwise(op):
                inputs[x] = None
            elif expanded:
                ops[op] = None
            elif op not in ops:
                pending += [(x, True), *((operand, False) for operand in variables_of(op))]
        return cls(last.result, list(ops), list(inputs))

    @property
    def work(self) -> list[Op]:
        return [op for op in self.ops if op.name != "tosa.reshape"]

    @property
    def channel_shapes(self) -> set[tuple[int, ...]]:
        """The shapes of its constants that differ from one element to another."""
        constants = [x for op in self.work if op.name != "tosa.gather" for x in split_operands(op)[0]]
        shapes = {x.shape for x in constants if x.constant is not None and np.ptp(x.constant.astype(np.float64))}
        return shapes | {op.operands[1].shape for op in self.work if is_per_channel(op)}

    def __call__(self, values: Mapping[Tensor, Array], until: Tensor | None = None) -> Array:
        """The result, or the inner tensor `until`, for inputs of the shape `[cases, channels]`."""
        known = {x: tosa.const(array, x.dtype) for x, array in values.items()}
        for op in self.ops:
            if op.name == "tosa.reshape":
                known[op.result] = known[op.operands[0]]
            elif op.name == "tosa.gather":
                known[op.result] = tosa.take(op.operands[0].numpy().ravel(), known[op.operands[1]])
            else:
                data, parameters = split_operands(op)
                flat = [known[x] if x.constant is None else _as_row(x.constant) for x in data]
                known[op.result] = tosa.rebuild(op, [*flat, *parameters])
        return known[self.result if until is None else until].numpy()


def variables_of(op: Op) -> list[Tensor]:
    return [x for x in op.operands if x.constant is None]


def is_lookup(op: Op) -> bool:
    """Whether it is a gather of single numbers from one constant list."""
    return op.name == "tosa.gather" and op.operands[0].constant is not None and op.operands[0].shape[::2] == (1, 1)


def _is_pointwise(op: Op) -> bool:
    if op.name == "tosa.reshape" or is_lookup(op):
        return True
    if op.name not in ELEMENTWISE:
        return False
    same_size = all(x.size == op.result.size for x in variables_of(op))
    return same_size and all(x.constant is not None for x in split_operands(op)[1])


def _as_row(constant: Array) -> Tensor:
    flat = constant.reshape(1, -1)
    return tosa.const(flat[:, :1] if (flat == flat[0, 0]).all() else flat)
