"""What a lowering is given: one op of the file, with its inputs as tensors of the builder."""

from __future__ import annotations

import math
import struct
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Protocol

from flatbuffers import flexbuffers

from tosakit.compiler.frontends.tflite.model import Operator, Subgraph, TensorInfo
from tosakit.compiler.frontends.tflite.op_options import Options
from tosakit.compiler.frontends.tflite.state import State
from tosakit.compiler.frontends.tflite.values import Operand, Value, settled
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import SizeTensor
from tosakit.compiler.tosa.core.emit import normalize_axis
from tosakit.compiler.tosa.patterns.ranges import value_range
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import BuildError, FileError, UnsupportedError


class Scope(Protocol):
    """What the ops of structure and state need from the importer."""

    state: State

    def subgraph(self, index: int) -> Subgraph: ...

    def call(self, subgraph: int, arguments: Sequence[Value]) -> list[Value]:
        """Build a subgraph's ops at the current insertion point."""


def require(holds: object, complaint: str) -> None:
    """For what a sound file never gets wrong."""
    if not holds:
        raise FileError(complaint)


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    try:
        return sizes.broadcast_shapes(tuple(first), tuple(second))
    except ValueError:
        raise BuildError(f"cannot broadcast {list(first)} with {list(second)}") from None


def check_shape(shape: Sequence[int]) -> None:
    limits.check_shape(sizes.bounds(shape))


def size_in(count: Tensor, bound: int | None = None, *, what: str = "size") -> int:
    """One integer that sets a shape. If the data decide it, it needs a `bound`, or one that the graph proves."""
    if is_known(count):
        return sizes.integer(lengths.contents(count).item())
    least, most = value_range(count)
    if bound is None and most > limits.MAX_TABLE_ENTRIES:
        raise UnsupportedError(
            f"its {what} depends on the model's data, and nothing bounds it; export the model with fixed shapes, or "
            "limit that with tf.minimum"
        )
    most = most if bound is None else min(most, sizes.high(bound))
    return lengths.size_from(count, most, min(max(least, 0), most))


def is_known(x: Tensor) -> bool:
    """Whether its elements are constants, or follow from the lengths."""
    return x.constant is not None or isinstance(x, SizeTensor)


class Node:
    """One op to lower. Inputs are tensors of the builder; outputs are descriptions of what to return.

    A lowering says here what it takes for granted. The node notes how many inputs are read, so that none is ignored.
    """

    def __init__(self, operator: Operator, subgraph: Subgraph, values: Sequence[Value | None], scope: Scope) -> None:
        self.name = operator.name
        self.version = operator.version
        self.options = Options(operator)
        self.custom_options = operator.custom_options
        self.input_infos = [subgraph.tensors[index] if index >= 0 else None for index in operator.inputs]
        self.outputs = [subgraph.tensors[index] for index in operator.outputs]
        self.intermediates = [subgraph.tensors[index] for index in operator.intermediates]
        self.scope = scope
        self._values = list(values)
        self._read = 0

    @property
    def values(self) -> list[Value | None]:
        self._read = len(self._values)
        return self._values

    def value(self, position: int) -> Value | None:
        self._read = max(self._read, position + 1)
        return self._values[position] if position < len(self._values) else None

    def refuse_unread(self, harmless_options: Collection[str]) -> None:
        self.options.refuse_unread(harmless_options)
        surplus = any(value is not None for value in self._values[self._read :])
        require(not surplus, f"it takes {self._read} inputs, but is given {len(self._values)}")

    def optional(self, position: int, *ranks: int, kinds: str = "bif") -> Operand | None:
        """With `ranks`, it must have one of them, and elements. `kinds` are NumPy's."""
        value = self.value(position)
        if value is None or (info := self.input_infos[position]) is None:
            return None
        value = settled(value)
        if not isinstance(value, Tensor) or value.dtype.kind not in kinds:
            raise UnsupportedError(f"input {position} has the type {info.type}, which is not supported here")
        if ranks and not (value.rank in ranks and value.size):
            wanted = f"at least {ranks[0]}" if ranks[-1] == limits.MAX_RANK else " or ".join(map(str, ranks))
            raise FileError(f"input {position} must have {wanted} axes, and elements, but is {value}")
        return Operand.of(value, info)

    def input(self, position: int, *ranks: int, kinds: str = "bif") -> Operand:
        operand = self.optional(position, *ranks, kinds=kinds)
        if operand is None:
            raise FileError(f"input {position} is missing")
        return operand

    def rows(self, position: int, least_rank: int = 1, *, kinds: str = "bif") -> Operand:
        """An input with any number of axes before those that the op works on."""
        return self.input(position, *range(least_rank, limits.MAX_RANK + 1), kinds=kinds)

    @property
    def inputs(self) -> list[Operand]:
        """Those that are present, which are at least one."""
        others = [position for position, value in enumerate(self.values) if position and value is not None]
        return [self.input(position) for position in (0, *others)]

    def ints(self, position: int, what: str, count: int | None = None) -> list[int]:
        """An input that sets a shape, and so has to be known at compile time, flattened."""
        x = self.input(position)
        if not is_known(x):
            raise UnsupportedError(
                f"its {what} must be known at compile time, but depends on the model's data;"
                " export the model with fixed shapes"
            )
        require(x.dtype.kind == "i", f"its {what} must be integers, not {x.dtype.name}")
        require(count in (None, x.size), f"its {what} must have {count} elements, not {x.size}")
        return list(lengths.contents(x).reshape(-1).tolist())

    def axis(self, position: int, rank: int) -> int:
        return normalize_axis(self.ints(position, "axis", 1)[0], rank)

    def listed(self, option: str, count: int, default: int | None = None) -> list[int]:
        """An option that has `count` numbers, or is left out if each is the `default`."""
        values = getattr(self.options, option) or ([] if default is None else [default] * count)
        require(len(values) == count, f"its {option} must have {count} elements, not {len(values)}")
        return list(values)

    def shape(self, position: int, rank: int | None = None) -> list[int]:
        """An input that lists the sizes of the output."""
        listed = self.input(position)
        if is_known(listed) or rank != 1 or (listed.size, listed.dtype.kind) != (1, "i"):
            shape = self.ints(position, "shape", rank)
        else:
            shape = [size_in(listed)]
        if min(sizes.bounds(shape), default=0) < 0:
            raise FileError(f"its shape {shape} is negative")
        check_shape(shape)
        return shape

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

    def number(self, name: str, default: float | None = None) -> float:
        """One of the `attributes`."""
        value = self.attributes.get(name, default)
        if not isinstance(value, int | float) or not math.isfinite(value) or abs(value) > limits.MAX_ELEMENTS:
            raise FileError(f"its option {name} must be a number, not {value!r}")
        return value

    def packed_options(self, count: int) -> tuple[int, ...]:
        """A custom op's options, where they are a C struct of integers, as MediaPipe writes them."""
        require(len(self.custom_options) >= 4 * count, f"its options do not hold {count} integers")
        return struct.unpack_from(f"<{count}i", self.custom_options)

    def update(self, position: int, value: Tensor) -> None:
        """Keep `value` as the next call's value of a variable input."""
        operand = self.input(position)
        if not operand.info.is_variable:
            raise FileError(f"input {position} holds its state, but is not a variable tensor")
        self.scope.state.tensor(operand.info).write(value.reshape(operand.shape))
