"""Sequences and optionals, whose lengths and presence are known at compile time."""

from __future__ import annotations

from typing import Any

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.registry import lowers, require
from tosakit.compiler.frontends.onnx.scopes import Body, Node
from tosakit.compiler.frontends.onnx.shapes import number, numbers
from tosakit.compiler.frontends.onnx.values import Item, Value, index
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError

Values = tuple[Value, ...]

lowers("SequenceEmpty", takes="values")(lambda node, dtype=1: ())
lowers("SequenceConstruct", takes="values")(lambda node, *values: values)
lowers("SequenceLength", takes="values")(lambda node, values: index(tosa.const(len(values))))
lowers("Optional", takes="values")(lambda node, item=None, type=None: item)
lowers("OptionalHasElement", takes="values")(lambda node, item=None: tosa.const(item is not None))


@lowers("OptionalGetElement", takes="values")
def optional_element(node: Node, item: Item) -> Item:
    require(item is not None, "the optional is empty")
    return item


@lowers("SequenceAt", takes="values")
def sequence_at(node: Node, values: Values, position: Value) -> Value:
    at = position.numbers.reshape(())
    if at.constant is not None:
        return values[int(at.constant)]
    if len({value.shape for value in values}) > 1:
        raise UnsupportedError("its position depends on the data, and the sequence's tensors differ in shape")
    return values[0].holding(
        tosa.take(concat(node, values, axis=0, new_axis=1).elements, checks.positions(at, len(values), from_end=True))
    )


@lowers("SequenceInsert", takes="values")
def sequence_insert(node: Node, values: Values, value: Value, position: Value | None = None) -> Values:
    at = len(values) if position is None else number(position.numbers, "position")
    require(abs(at) <= len(values), f"{at} is outside a sequence of {len(values)}")
    return (*values[:at], value, *values[at:])


@lowers("SequenceErase", takes="values")
def sequence_erase(node: Node, values: Values, position: Value | None = None) -> Values:
    kept = list(values)
    del kept[-1 if position is None else number(position.numbers, "position")]
    return tuple(kept)


@lowers("SequenceMap", takes="values")
def sequence_map(node: Node, first: Values, *others: Any, body: Body) -> list[Values]:
    columns = [each if isinstance(each, tuple) else [each] * len(first) for each in (first, *others)]
    rows: list[Any] = [body(arguments, body.captured) for arguments in zip(*columns, strict=True)]
    return [tuple(row[place] for row in rows) for place in range(len(body.graph.outputs))]


@lowers("SplitToSequence", takes="values")
def split(node: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Values:
    counts, size = [1] if split is None else numbers(split.numbers, "sizes"), x.shape[axis]
    if split is None or not split.shape:
        if size // counts[0] > limits.MAX_OPS:
            raise UnsupportedError(f"it makes more tensors than the limit of {limits.MAX_OPS:,} ops")
        counts = [min(counts[0], size - start) for start in range(0, size, counts[0])]
    parts = tosa.split(x.elements, counts, axis)
    return tuple(x.holding(part if keepdims or split else tosa.move_axis(part, axis, 0)[0]) for part in parts)


@lowers("ConcatFromSequence", takes="values")
def concat(node: Node, values: Values, *, axis: int, new_axis: int = 0) -> Value:
    return values[0].holding((tosa.stack if new_axis else tosa.concat)([value.elements for value in values], axis))
