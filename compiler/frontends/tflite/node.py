"""What a lowering is given: one op of the file, with its inputs as tensors of the builder."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

from flatbuffers import flexbuffers

from tosakit.compiler.frontends.tflite.model import Operator, Subgraph, TensorInfo
from tosakit.compiler.frontends.tflite.op_options import Options
from tosakit.compiler.frontends.tflite.state import State
from tosakit.compiler.frontends.tflite.values import Operand, Ragged, Value
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError, UnsupportedError


class Scope(Protocol):
    """What the ops of structure and state need from the importer."""

    state: State

    def subgraph(self, index: int) -> Subgraph: ...

    def call(self, subgraph: int, arguments: Sequence[Value]) -> list[Value]:
        """Build a subgraph's ops at the current insertion point."""


class Node:
    """One op to lower. Inputs are tensors of the builder; outputs are descriptions of what to return."""

    def __init__(self, operator: Operator, subgraph: Subgraph, values: Sequence[Value | None], scope: Scope) -> None:
        self.name = operator.name
        self.version = operator.version
        self.options = Options(operator)
        self.custom_options = operator.custom_options
        self.values = list(values)
        self.input_infos = [subgraph.tensors[index] if index >= 0 else None for index in operator.inputs]
        self.outputs = [subgraph.tensors[index] for index in operator.outputs]
        self.intermediates = [subgraph.tensors[index] for index in operator.intermediates]
        self.scope = scope

    def optional(self, position: int) -> Operand | None:
        if position >= len(self.values):
            return None
        value, info = self.values[position], self.input_infos[position]
        if value is None or info is None:
            return None
        if isinstance(value, Ragged):
            raise UnsupportedError(Ragged.REFUSAL)
        if not isinstance(value, Tensor):
            raise UnsupportedError(f"inputs of type {info.type} are not supported")
        return Operand(value, info)

    def input(self, position: int) -> Operand:
        operand = self.optional(position)
        if operand is None:
            raise FileError(f"input {position} is missing")
        return operand

    @property
    def inputs(self) -> list[Operand]:
        """Those that are present."""
        return [self.input(position) for position, value in enumerate(self.values) if value is not None]

    def ints(self, position: int, what: str) -> list[int]:
        """An input that sets a shape, and so has to be known at compile time, flattened."""
        values = self.input(position).constant
        if values is None:
            raise UnsupportedError(
                f"its {what} must be known at compile time, but depends on the model's data;"
                " export the model with fixed shapes"
            )
        if values.dtype.kind != "i":
            raise FileError(f"its {what} must be integers, not {values.dtype.name}")
        return list(values.reshape(-1).tolist())

    def shape(self, position: int) -> list[int]:
        """An input that lists the sizes of the output."""
        sizes = self.ints(position, "shape")
        if min(sizes, default=0) < 0:
            raise FileError(f"its shape {sizes} is negative")
        limits.check_shape(sizes)
        return sizes

    @property
    def output(self) -> TensorInfo:
        if not self.outputs:
            raise FileError("it has no output")
        return self.outputs[0]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """A custom op's options, where they are a flexbuffer map."""
        try:
            return dict(flexbuffers.Loads(self.custom_options)) if self.custom_options else {}
        except (ValueError, TypeError, IndexError, KeyError, struct.error, RecursionError):
            raise FileError("its custom options are not a flexbuffer map") from None

    def update(self, position: int, value: Tensor) -> None:
        """Keep `value` as the next call's value of a variable input."""
        operand = self.input(position)
        if not operand.info.is_variable:
            raise FileError(f"input {position} holds its state, but is not a variable tensor")
        self.scope.state.tensor(operand.info).write(value.reshape(operand.shape))
