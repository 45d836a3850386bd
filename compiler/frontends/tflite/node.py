"""What a lowering is given: one op of the file, with its inputs as tensors of the builder."""

from __future__ import annotations

import re
import struct
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tosakit.compiler import limits
from tosakit.compiler.errors import FileError, UnsupportedError
from tosakit.compiler.frontends.tflite.model import Operator, Subgraph, TensorInfo
from tosakit.compiler.frontends.tflite.state import State
from tosakit.compiler.frontends.tflite.values import Operand, Ragged, Value
from tosakit.compiler.tosa import Tensor

# The options tables whose names do not follow from their op's.
_OPTIONS_TABLES = {
    "Pool2D": ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"),
    "Reducer": ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"),
    "L2Norm": ("L2_NORMALIZATION",),
    "SequenceRNN": ("UNIDIRECTIONAL_SEQUENCE_RNN",),
    "Conv3D": ("CONV_3D_TRANSPOSE",),
    "Random": ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
}


@cache
def default_options(op_name: str) -> Any:
    """The schema's options table for a builtin op, with its defaults; None if it has none."""
    stem = next((table for table, names in _OPTIONS_TABLES.items() if op_name in names), op_name.replace("_", ""))
    wanted = f"{stem}OptionsT".lower()
    return next((table() for name, table in vars(schema).items() if name.lower() == wanted), None)


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?=[A-Z])", "_", name).lower()


class Options:
    """An op's options by their snake_case names. It notes which are read, so that none is ignored by accident."""

    def __init__(self, operator: Operator) -> None:
        defaults = None if operator.is_custom else default_options(operator.name)
        # As in LiteRT, a table of the wrong kind counts as absent.
        table = operator.options if type(operator.options) is type(defaults) else defaults
        fields = {} if table is None else vars(table)
        self._values = {_snake_case(key): _plain(value) for key, value in fields.items()}
        self._unread = {_snake_case(key) for key, value in fields.items() if _plain(value) != vars(defaults)[key]}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        self._unread.discard(name)
        return self._values[name]

    def refuse_unread(self, harmless: Collection[str]) -> None:
        for name in sorted(self._unread.difference(harmless)):
            if self._values[name] != []:
                raise UnsupportedError(f"the option {name}={self._values[name]!r} is not supported")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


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
