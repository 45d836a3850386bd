"""The loop that lowers a graph's ops in order. It sets locations, types results and names the op that fails."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tosakit.compiler.frameworks.onnx.reading import Model
from tosakit.compiler.frontends.onnx import definitions
from tosakit.compiler.frontends.onnx.definitions import Definition
from tosakit.compiler.frontends.onnx.graphs import Attribute, Graph, Operator
from tosakit.compiler.frontends.onnx.registry import MOST_COMPUTED, Lowering, MisfitError, MissingOpError, built_in
from tosakit.compiler.frontends.onnx.values import Item, Value, container, working
from tosakit.compiler.tosa import Origin, Tensor, Variable
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.types import DType, signless
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import BuildError, Error, FileError, UnsupportedError

# A lowering takes its inputs' ranks and its attributes' lengths on trust, and so fails in Python's own ways.
_MISFITS = (BuildError, ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Context:
    """What all the graphs of one import share. `bounds` are the user's, for tensors whose size is computed."""

    model: Model
    functions: Mapping[tuple[str, str], Definition]
    custom: Mapping[str, Lowering]
    bounds: Mapping[str, Sequence[int]]
    module: Module = field(default_factory=Module)
    indices: Iterator[int] = field(default_factory=itertools.count)
    counters: dict[str, Variable] = field(default_factory=dict)

    def counter(self, name: str) -> Variable:
        """One for each op, however often it is lowered."""
        if name not in self.counters:
            self.counters[name] = self.module.variable(f"draws_{name}", np.zeros(1, np.int32))
        return self.counters[name]

    def meaning(self, operator: Operator) -> Lowering | Definition | None:
        """A bare name is also TFLite's way to name a custom op, so it does not replace one of ONNX's own."""
        custom = self.custom.get(f"{operator.domain or 'ai.onnx'}::{operator.kind}")
        own = self.functions.get((operator.name, operator.overload)) or built_in().get(operator.name)
        bare = self.custom.get(operator.kind)
        return custom or (bare or own if operator.domain else own or bare)


@dataclass(frozen=True)
class Scope:
    context: Context
    graph: Graph
    opsets: Mapping[str, int]
    known: dict[str, Item]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)  # of the function that is being called
    prefix: str = ""  # of its layers
    inside: Origin | None = None  # the op whose definition this is part of
    depth: int = 0
    origins: dict[str, Origin] = field(default_factory=dict)

    def enter(self, graph: Graph, given: Mapping[str, Item], **changes: Any) -> Scope:
        if self.depth >= limits.MAX_NESTING:
            raise UnsupportedError(f"its graphs and functions nest deeper than the limit of {limits.MAX_NESTING}")
        return replace(self, graph=graph, known=dict(given), depth=self.depth + 1, origins={}, **changes)

    def read(self, name: str) -> Item:
        if name and name not in self.known:
            if name not in self.graph.constants:
                raise FileError(f"the tensor {name!r} has no data, and no op computes it")
            self.known[name] = Value.constant(self.graph.constants[name])
        return self.known[name] if name else None

    def run(self) -> list[Item]:
        for operator in self.graph.operators:
            origin = self._origin(self.prefix + operator.layer, operator.kind)
            try:
                with origin.location(), np.errstate(all="ignore"):
                    results = self._lower(operator, origin)
            except Error as error:
                if isinstance(error, BuildError):
                    raise MisfitError(f"{origin}: its inputs or attributes do not fit it ({error})") from error
                raise error if self.inside else type(error)(f"{origin}: {error}") from error.__cause__
            except MemoryError:
                raise UnsupportedError(f"{origin}: there is not enough memory to work out its constants") from None
            except _MISFITS as error:
                shapes = [list(x.shape) for name in operator.inputs if isinstance(x := self.known.get(name), Value)]
                raise MisfitError(f"{origin}: inputs of the shapes {shapes} do not fit it or its attributes") from error
            self.known.update(zip(operator.outputs, results, strict=False))
            self.origins.update(dict.fromkeys(operator.outputs, origin))
        return list(map(self.read, self.graph.outputs))

    def apply(self, layer: str, name: str, inputs: Sequence[Item], attributes: Mapping[str, Any]) -> Item:
        domain, _, kind = name.rpartition("::")
        with self._origin(self.prefix + layer, kind).location():
            node = Node(Operator(domain, kind, "", layer, [], [layer], {}), inputs, self)
            return _call(built_in()[name], node, attributes)[0]

    def _origin(self, layer: str, kind: str) -> Origin:
        origin = Origin(layer, kind, next(self.context.indices))
        if origin.index > limits.MAX_OPS:
            raise UnsupportedError(f"its loops and functions expand to more than the limit of {limits.MAX_OPS:,} ops")
        return self.inside or origin

    def _lower(self, operator: Operator, origin: Origin) -> list[Item]:
        inputs, attributes = list(map(self.read, operator.inputs)), self.attributes_of(operator)
        meaning, schema = self.context.meaning(operator), definitions.schema_of(operator, self.opsets)
        if schema and not self.inside:
            definitions.check(schema, inputs, attributes)
        results: list[Item] = NotImplemented
        if isinstance(meaning, Lowering):
            results = _call(meaning, Node(operator, inputs, self), {key: x.value for key, x in attributes.items()})
        elif meaning:
            results = self._expand(meaning, operator, inputs, attributes, prefix=f"{origin.layer}/")
        if results is NotImplemented:
            if not definitions.is_defined(schema):
                raise MissingOpError(f"it needs {operator.name}, which is not supported")
            definition = definitions.defined(schema, operator, inputs, attributes, self.context.model)
            results = self._expand(definition, operator, inputs, attributes, inside=origin)
        if any(name in self.graph.used for name in operator.outputs[len(results) :]):
            raise UnsupportedError(f"only the first {len(results)} of its outputs can be computed")
        for result in results:
            if isinstance(result, Value):
                limits.check_shape(sizes.bounds(result.shape))
        return results

    def attributes_of(self, operator: Operator) -> dict[str, Attribute]:
        attributes = {}
        for name, attribute in operator.attributes.items():
            if isinstance(graph := attribute.value, Graph):
                attributes[name] = replace(attribute, value=Body(graph, self, list(map(self.read, graph.captured))))
            elif not attribute.proto.ref_attr_name:
                attributes[name] = attribute
            elif attribute.proto.ref_attr_name in self.attributes:
                attributes[name] = self.attributes[attribute.proto.ref_attr_name]
        return attributes

    def _expand(
        self, callee: Definition, caller: Operator, inputs: Sequence[Item], given: Mapping[str, Any], **naming: Any
    ) -> list[Item]:
        known = {name: self.read(name) for graph in caller.graphs for name in graph.captured}
        known |= dict.fromkeys(callee.graph.inputs) | dict(zip(callee.graph.inputs, inputs, strict=False))
        opsets, attributes = {**self.opsets, **callee.opsets}, {**callee.defaults, **given}
        graph = callee.graph
        wanted = [name if used else "" for name, used in zip(graph.outputs, caller.outputs, strict=False)]
        return self.enter(replace(graph, outputs=wanted), known, opsets=opsets, attributes=attributes, **naming).run()


@dataclass(frozen=True)
class Body:
    """A graph that is an attribute, with what it `captured`, which a region has to take as arguments."""

    graph: Graph
    scope: Scope
    captured: Sequence[Item]

    def __call__(self, arguments: Sequence[Item], captured: Sequence[Item]) -> list[Item]:
        if len(arguments) != len(self.graph.inputs):
            raise FileError(f"its graph takes {len(self.graph.inputs)} inputs, but is given {len(arguments)}")
        names = [*self.graph.captured, *self.graph.inputs]
        return self.scope.enter(self.graph, dict(zip(names, [*captured, *arguments], strict=True))).run()

    def given(self, fixed: Mapping[str, Item], *, hoist: bool) -> Body:
        """Without the inputs that are the same on every turn. To `hoist` is to compute what follows from them now."""
        graph, known = self.graph, dict(zip(self.graph.captured, self.captured, strict=True)) | dict(fixed)
        inputs = ["" if name in fixed else name for name in graph.inputs]
        steady, before, after = {*known, *graph.constants} - set(inputs), [], []
        for operator in graph.operators:
            meaning = self.scope.context.meaning(operator)
            is_plain = isinstance(meaning, Lowering) and not meaning.draws and not operator.graphs
            if hoist and is_plain and steady.issuperset(operator.reads):
                steady.update(operator.outputs)
                before.append(operator)
            else:
                after.append(operator)
        outside = self.scope.enter(replace(graph, operators=before, outputs=[]), known)
        outside.run()
        graph = replace(graph, inputs=inputs, operators=after, constants={})
        return Body(graph, self.scope, list(map(outside.read, graph.captured)))


@dataclass(frozen=True)
class Node:
    """One use of an op."""

    operator: Operator
    inputs: Sequence[Item]
    scope: Scope

    @property
    def opset(self) -> int:
        return self.scope.opsets.get("", 0)

    def dtype(self, position: int = 0) -> DType:
        """ONNX's own, of an input."""
        value = self.inputs[position]
        assert isinstance(value, Value)
        return value.dtype

    def wants(self, position: int) -> bool:
        return any(self.operator.outputs[position : position + 1])

    def bound(self, proven: int, output: int = 0) -> int:
        """The most that a computed size may be: what the user states for the output, or else what is `proven`."""
        name = self.operator.outputs[output]
        if stated := self.scope.context.bounds.get(name):
            return stated[0]
        if proven > MOST_COMPUTED and self.scope.inside:
            raise UnsupportedError("its size must be known at compile time; export the model with a constant there")
        if proven > MOST_COMPUTED:
            raise UnsupportedError(
                f"the size of {name!r} depends on the data; state the most that it may be, as in "
                f"--input-shape {name}=1000, or input_shapes={{{name!r}: [1000]}}"
            )
        return proven

    def apply(self, name: str, *inputs: Any, **attributes: Any) -> Any:
        """The first result of another op, which becomes a source op of its own in this layer. All are `Value`s."""
        return self.scope.apply(self.operator.layer, name, inputs, attributes)


def _call(lowering: Lowering, node: Node, attributes: Mapping[str, Any]) -> list[Item]:
    inputs: list[Any] = list(node.inputs)
    while inputs and inputs[-1] is None and lowering.takes != "values":
        inputs.pop()
    if lowering.takes != "values":
        inputs = [None if value is None else getattr(value, lowering.takes) for value in inputs]
    parameters = lowering.signature.parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    named = {re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower(): value for name, value in attributes.items()}
    if not takes_any and (unknown := [name for name, key in zip(attributes, named) if key not in parameters]):  # noqa: B905
        raise UnsupportedError(f"its attribute {unknown[0]} is not supported")
    returned = lowering.function(node, *inputs, **named)
    if returned is NotImplemented:
        return NotImplemented
    like = node.inputs[lowering.like] if node.inputs else None
    return [_typed(result, like, lowering) for result in (returned if isinstance(returned, list) else [returned])]


def _typed(result: Tensor | Item, like: Item, lowering: Lowering) -> Item:
    if not isinstance(result, Tensor):
        return result
    if isinstance(like, Value):
        if lowering.takes == "elements" and container(like.dtype).kind == "u":
            if result.dtype == signless(container(like.dtype)):
                return like.holding(result)
        elif result.dtype == working(like.dtype):
            return Value.of(result, like.dtype)
    return Value(result, result.dtype)
