"""Batches for a .tflite that has a batch of 1 built in. Each item gives what the model gives for it alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

_OP = schema.BuiltinOperator
_SIZES_INPUT = {_OP.RESHAPE: 1, _OP.SLICE: 2, _OP.STRIDED_SLICE: 2}


@dataclass(frozen=True)
class Batch:
    """`tensors` are the inputs that have an item in each row. All items share the others."""

    size: int
    tensors: frozenset[int]

    def shape_of(self, item: Sequence[int]) -> tuple[int, ...]:
        """A result's shape for the whole batch."""
        return (self.size, *(item[1:] if tuple(item[:1]) == (1,) else item))


def built_in_batch(model: bytes, subgraph: int, shapes: Mapping[int, Sequence[int]]) -> Batch | None:
    """The batch that these input shapes ask for, if resizing the inputs would not give it."""
    root = schema.Model.GetRootAs(model, 0)
    graph = root.Subgraphs(subgraph)
    sizes = {
        index: shape[0]
        for index, shape in shapes.items()
        if len(shape) > 1 and shape[0] > 1 and graph.Tensors(index).ShapeLength() and graph.Tensors(index).Shape(0) == 1
    }
    if len(set(sizes.values())) != 1:
        return None
    is_open = any(x.ShapeSignatureLength() and x.ShapeSignature(0) < 0 for x in map(graph.Tensors, sizes))
    reached = set(sizes)
    for op in (schema.OperatorT.InitFromObj(graph.Operators(i)) for i in range(graph.OperatorsLength())):
        entry = root.OperatorCodes(op.opcodeIndex)
        code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())
        if op.inputs is None or op.outputs is None or code == _OP.SHAPE or reached.isdisjoint(op.inputs):
            continue
        reached.update(op.outputs)
        if code in _SIZES_INPUT and op.inputs[0] in reached and (listed := _sizes(root, graph, op, code)):
            # Where the file calls the first axis open, a leading 1 is what its author meant.
            keeps_one = listed[0] == 1 and not is_open and _starts_with_one(graph.Tensors(op.inputs[0]))
            if keeps_one or (code == _OP.RESHAPE and -1 not in listed):
                return Batch(max(sizes.values()), frozenset(sizes))
    return None


def _starts_with_one(tensor: Any) -> bool:
    """Some files record no shapes for computed tensors."""
    return not tensor.ShapeLength() or bool(tensor.Shape(0) == 1)


def _sizes(root: Any, graph: Any, op: Any, code: int) -> list[int]:
    """The op's constant sizes or ends. None are listed if they are computed."""
    index = op.inputs[_SIZES_INPUT[code]] if len(op.inputs) > _SIZES_INPUT[code] else -1
    if index < 0:
        in_options = getattr(op.builtinOptions, "newShape", None)
        return [] if in_options is None else list(in_options)
    tensor = graph.Tensors(index)
    if not tensor.Buffer() or not (buffer := root.Buffers(tensor.Buffer())).DataLength():
        return []
    width = 8 if tensor.Type() == schema.TensorType.INT64 else 4
    return list(np.frombuffer(buffer.DataAsNumpy(), f"<i{width}", buffer.DataLength() // width))
