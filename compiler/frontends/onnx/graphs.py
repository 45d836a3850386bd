"""A graph as plain records, with the ops that its outputs need, in an order that can run."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx

from tosakit.compiler.frameworks.onnx.reading import Model, text
from tosakit.runtime.base.errors import FileError


@dataclass(frozen=True)
class Attribute:
    """`value` is a number, a string, a list, an array or a `Graph`. It is None where a function's caller gives it."""

    proto: onnx.AttributeProto
    value: Any

    @classmethod
    def of(cls, proto: onnx.AttributeProto, model: Model) -> Attribute:
        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(plain, value))
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return model.array(value)
            if isinstance(value, onnx.GraphProto):
                return Graph.of(value, model)
            return text(value) if isinstance(value, bytes) else value

        return cls(proto, None if proto.ref_attr_name else plain(onnx.helper.get_attribute_value(proto)))


@dataclass(frozen=True, eq=False)
class Operator:
    """An input or an output that is left out has the name ""."""

    domain: str
    kind: str
    overload: str
    layer: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Attribute]

    @classmethod
    def of(cls, proto: onnx.NodeProto, model: Model) -> Operator:
        inputs, outputs = ([text(name) for name in names] for names in (proto.input, proto.output))
        attributes = {text(each.name): Attribute.of(each, model) for each in proto.attribute}
        layer = text(proto.name) or next(filter(None, outputs), "")
        return cls(domain_of(proto), text(proto.op_type), text(proto.overload), layer, inputs, outputs, attributes)

    @property
    def name(self) -> str:
        return f"{self.domain}::{self.kind}" if self.domain else self.kind

    @property
    def graphs(self) -> list[Graph]:
        return [each.value for each in self.attributes.values() if isinstance(each.value, Graph)]

    @cached_property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for graph in self.graphs for name in graph.captured)]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    operators: Sequence[Operator]
    constants: Mapping[str, Any]

    @classmethod
    def of(cls, proto: onnx.GraphProto | onnx.FunctionProto, model: Model) -> Graph:
        inputs, outputs = ([text(getattr(x, "name", x)) for x in side] for side in (proto.input, proto.output))
        operators = _needed([Operator.of(node, model) for node in proto.node], outputs)
        stored: dict[str, Any] = {}
        if isinstance(proto, onnx.GraphProto):
            stored = {text(each.name): each for each in proto.initializer}
            stored |= {text(each.values.name): each for each in proto.sparse_initializer}
        used = {*outputs, *(name for operator in operators for name in operator.reads)}
        return cls(inputs, outputs, operators, {name: model.array(x) for name, x in stored.items() if name in used})

    @cached_property
    def producers(self) -> dict[str, Operator]:
        return {name: operator for operator in self.operators for name in operator.outputs}

    @cached_property
    def used(self) -> dict[str, None]:
        """The tensors that are read or returned, as an ordered set."""
        return dict.fromkeys([*(name for op in self.operators for name in op.reads), *filter(None, self.outputs)])

    @cached_property
    def captured(self) -> list[str]:
        """What it reads from the graphs around it."""
        own = {*self.inputs, *self.constants, *self.producers}
        return [name for name in self.used if name not in own]

    @cached_property
    def rounded(self) -> set[str]:
        """The tensors in which an error in the last bit could become a whole step."""
        return {name for op in self.operators if op.kind in ("Floor", "Ceil", "Round", "Cast") for name in op.inputs}

    def source(self, name: str) -> str:
        """What a tensor is a copy of."""
        while (operator := self.producers.get(name)) and operator.name == "Identity" and operator.reads:
            name = operator.reads[0]
        return name

    def walk(self) -> Iterator[Operator]:
        for operator in self.operators:
            yield operator
            for graph in operator.graphs:
                yield from graph.walk()


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else text(proto.domain)


def _needed(operators: Sequence[Operator], outputs: Sequence[str]) -> list[Operator]:
    """In the file's order, unless that is wrong, as it is after some graph editors."""
    producers: dict[str, Operator] = {}
    for operator in operators:
        for name in filter(None, operator.outputs):
            if producers.setdefault(name, operator) is not operator:
                raise FileError(f"two of its ops compute the tensor {name!r}")
    needs: dict[Operator, list[Operator]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (operator := pending.pop()) not in needs:
            needs[operator] = [producers[name] for name in operator.reads if name in producers]
            pending += needs[operator]
    places = {operator: place for place, operator in enumerate(operators) if operator in needs}
    if all(places[earlier] < place for operator, place in places.items() for earlier in needs[operator]):
        return list(places)
    try:
        return list(graphlib.TopologicalSorter({operator: needs[operator] for operator in places}).static_order())
    except graphlib.CycleError as error:
        raise FileError(f"the layer {error.args[1][0].layer!r} depends on its own result") from None
