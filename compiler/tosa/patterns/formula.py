"""A run of elementwise ops as a function that can be evaluated now, to make a table of it or to learn what it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.tosa.core.emit import evaluate
from tosakit.compiler.tosa.core.graph import Op, Tensor
from tosakit.compiler.tosa.core.traits import ELEMENTWISE, PARAMETERS
from tosakit.compiler.tosa.core.types import Array, Shape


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
    def channel_shapes(self) -> set[Shape]:
        """The shapes of its constants that differ from one element to another."""
        return {shape for op in self.ops for shape in _channel_shapes(op)}

    def __call__(self, values: Mapping[Tensor, Array], until: Tensor | None = None) -> Array:
        """The result, or the inner tensor `until`. Where constants differ by channel, the last axis is theirs."""
        known = {x: np.asarray(array, x.dtype) for x, array in values.items()}
        for op in self.ops:
            y, operands = op.result, op.operands
            if op.name == "tosa.reshape":
                known[y] = known[operands[0]]
            elif op.name == "tosa.gather":
                known[y] = operands[0].numpy().take(known[operands[1]], mode="clip")
            else:
                data = [known[x] if x in known else _as_row(x.numpy()) for x in _data(op)]
                arrays = [*data, *(x.numpy() for x in operands[len(data) :])]
                shape = np.broadcast_shapes(*(array.shape for array in data))
                known[y] = evaluate(op.name.removeprefix("tosa."), arrays, shape, y.dtype, **op.attrs)
        return known[self.result if until is None else until]

    def at(self, values: Array) -> Array:
        """For a formula of one tensor."""
        (x,) = self.inputs
        return self({x: values})

    def table(self) -> Array:
        """For a formula of one int8 or int16 tensor: its result for each value, from the least on."""
        limits = np.iinfo(self.inputs[0].dtype)
        return self.at(np.arange(limits.min, limits.max + 1))


def of_one_tensor(ops: Iterable[Op], admits: Callable[[Op, Tensor], bool]) -> dict[Tensor, Formula]:
    """For each result of `ops`, which are in order, its longest formula of one tensor and of single numbers.

    `admits` is asked about each op, with the tensor that its formula would start from.
    """
    formulas: dict[Tensor, Formula] = {}
    for op in ops:
        if op.name not in ELEMENTWISE:
            continue
        parts = [formulas.get(x) or Formula(x, [], [x]) for x in variables_of(op)]
        if len({part.inputs[0] for part in parts}) != 1:
            continue
        (source,) = parts[0].inputs
        if source.shape == op.result.shape and admits(op, source) and _is_pointwise(op) and not _channel_shapes(op):
            earlier = dict.fromkeys(each for part in parts for each in part.ops)
            formulas[op.result] = Formula(op.result, [*earlier, op], [source])
    return formulas


def variables_of(op: Op) -> list[Tensor]:
    return [x for x in op.operands if x.constant is None]


def is_lookup(op: Op) -> bool:
    """Whether it is a gather of single numbers from one constant list."""
    return op.name == "tosa.gather" and op.operands[0].constant is not None and op.operands[0].shape[::2] == (1, 1)


def _data(op: Op) -> list[Tensor]:
    operands = op.operands
    return operands[: len(operands) - len(PARAMETERS.get(op.name, ()))]


def _is_pointwise(op: Op) -> bool:
    if op.name == "tosa.reshape" or is_lookup(op):
        return True
    if op.name not in ELEMENTWISE:
        return False
    same_size = all(x.size == op.result.size for x in variables_of(op))
    return same_size and all(x.constant is not None for x in op.operands[len(_data(op)) :])


def _channel_shapes(op: Op) -> list[Shape]:
    if op.name == "tosa.rescale":
        return [op.operands[1].shape] if op.operands[1].size > 1 else []
    constants = (x.constant for x in _data(op)) if op.name in ELEMENTWISE else ()
    return [array.shape for array in constants if array is not None and _as_row(array).size > 1]


def _as_row(constant: Array) -> Array:
    flat = constant.ravel()
    return flat[:1] if (flat == flat[0]).all() else flat
