"""What ONNX says about an op: its schema, and for many a definition in other ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx.defs import OpSchema

from tosakit.compiler.frameworks.onnx.reading import Model, text
from tosakit.compiler.frontends.onnx.graphs import Attribute, Graph, Operator, domain_of
from tosakit.compiler.frontends.onnx.values import Item, Value
from tosakit.runtime.base.errors import FileError

OLDEST_OPSET, NEWEST_OPSET = 7, 29  # a later one could change what a lowering should do


@dataclass(frozen=True)
class Definition:
    """A function of the model's, or of ONNX's."""

    graph: Graph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Attribute]

    @classmethod
    def of(cls, proto: onnx.FunctionProto, model: Model, defaults: Sequence[onnx.AttributeProto] = ()) -> Definition:
        attributes = {text(each.name): Attribute.of(each, model) for each in (*defaults, *proto.attribute_proto)}
        return cls(Graph.of(proto, model), opsets_of(proto), attributes)


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(each): each.version for each in proto.opset_import}


def schema_of(operator: Operator, opsets: Mapping[str, int]) -> OpSchema | None:
    return _schema(operator.kind, operator.domain, min(max(opsets.get(operator.domain, 0), 0), 1 << 16))


@cache
def _schema(kind: str, domain: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(kind, opset, domain) if onnx.defs.has(kind, opset, domain) else None


def is_known_version(operator: Operator, opsets: Mapping[str, int]) -> bool:
    """An opset outside the range will do for the ops that are the same in it."""
    opset = opsets.get("", NEWEST_OPSET)
    if operator.domain or OLDEST_OPSET <= opset <= NEWEST_OPSET:
        return True
    given, nearest = (schema_of(operator, {"": n}) for n in (opset, min(max(opset, OLDEST_OPSET), NEWEST_OPSET)))
    is_same = given and nearest and given.since_version == nearest.since_version
    return bool(is_same) and opset <= onnx.defs.onnx_opset_version()


def is_defined(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def defined_ops() -> list[str]:
    return ["::".join(filter(None, [x.domain, x.name])) for x in onnx.defs.get_all_schemas() if is_defined(x)]


def check(schema: OpSchema, inputs: Sequence[Item], attributes: Mapping[str, Attribute]) -> None:
    """Lowerings rely on the types of attributes, and on operands of one type where ONNX asks for that."""
    formal_attributes, formal_inputs = schema.attributes, schema.inputs
    for name, attribute in attributes.items():
        if name in formal_attributes and formal_attributes[name].type.value != attribute.proto.type:
            raise FileError(f"its attribute {name} must be of the type {formal_attributes[name].type.name}")
    if missing := [name for name, formal in formal_attributes.items() if formal.required and name not in attributes]:
        raise FileError(f"its attribute {missing[0]} is missing")
    if len(inputs) < schema.min_input:
        raise FileError(f"it needs {schema.min_input} inputs, and has {len(inputs)}")
    dtypes: dict[str, Any] = {}
    for position, value in enumerate(inputs if formal_inputs else ()):
        formal = formal_inputs[min(position, len(formal_inputs) - 1)]
        if value is None and formal.option == OpSchema.FormalParameterOption.Single:
            raise FileError(f"its input {formal.name} is missing")
        is_bound = isinstance(value, Value) and formal.is_homogeneous
        if isinstance(value, Value) and is_bound and dtypes.setdefault(formal.type_str, value.dtype) != value.dtype:
            raise FileError(f"its inputs must be of one type, not {dtypes[formal.type_str]} and {value.dtype}")


def defined(
    schema: Any, operator: Operator, inputs: Sequence[Item], attributes: Mapping[str, Attribute], model: Model
) -> Definition:
    """Most definitions depend on the op's attributes, and on the types of its inputs."""
    if schema.has_context_dependent_function:
        node = onnx.helper.make_node(operator.kind, operator.inputs, operator.outputs, domain=operator.domain)
        for name, attribute in attributes.items():
            node.attribute.append(attribute.proto)
            node.attribute[-1].name = name
        version, kinds = min(schema.context_dependent_function_opset_versions), list(map(_type_of, inputs))
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), kinds)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise FileError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    else:
        data = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    if not data:
        raise FileError("ONNX does not define it for these inputs and attributes")
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
    return Definition.of(onnx.FunctionProto.FromString(data), model, defaults)


def _type_of(item: Item) -> bytes:
    if not isinstance(item, Value):
        kind = onnx.helper.make_sequence_type_proto(onnx.TypeProto.FromString(_type_of(item[0]))) if item else None
        return kind.SerializeToString() if kind else b""
    code = onnx.helper.np_dtype_to_tensor_dtype(item.dtype)
    shape = [size if isinstance(size, int) else None for size in item.shape]
    return onnx.helper.make_tensor_type_proto(code, shape).SerializeToString()
