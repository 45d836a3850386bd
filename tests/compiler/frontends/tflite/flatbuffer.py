"""Build small .tflite files with LiteRT's schema."""

from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


@dataclass
class Const:
    """A constant. `scale` and `zero_point` are numbers, or lists along `axis`. `type` may be "int4" or "int2"."""

    value: Any
    scale: Any = None
    zero_point: Any = 0
    axis: int = 0
    type: str | None = None


class Input(Const):
    """An input of the model, with the value to feed it."""


class State(Const):
    """A variable tensor, with the shape and dtype of `value`."""


@dataclass
class Output:
    """A computed tensor. LiteRT works its shape out, for all but a few ops."""

    dtype: Any = "float32"
    scale: Any = None
    zero_point: Any = 0
    shape: tuple = ()


def as_array(value):
    """Python's floats and ints become float32 and int32."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return array
    return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))


def _packed(array, type_name):
    bits = {"int4": 4, "uint4": 4, "int2": 2}.get(type_name)
    if bits is None:
        return np.frombuffer(array.tobytes(), np.uint8)
    fields = np.pad(array.ravel().astype(np.uint8) & (2**bits - 1), (0, -array.size % (8 // bits)))
    return (fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits)).sum(1).astype(np.uint8)


class Graph:
    """A subgraph, in which a tensor is its index. `Graph()` starts a model, and `Graph(other)` adds to one."""

    def __init__(self, parent=None):
        if parent is None:
            self.model = schema.ModelT()
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.subgraphs, self.model.operatorCodes, self.model.signatureDefs = [], [], []
        else:
            self.model = parent.model
        self.index, self.feeds = len(self.model.subgraphs), []
        self.table = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.table)

    def tensor(self, spec, name=None):
        """Add a `Const`, `Input`, `State` or `Output`. An array or a list is a constant, and None is absent."""
        if spec is None or type(spec) is int:
            return -1 if spec is None else spec
        spec = spec if isinstance(spec, Const | Output) else Const(spec)
        index = len(self.table.tensors)
        tensor = schema.TensorT(name=name or f"t{index}", isVariable=isinstance(spec, State))
        if isinstance(spec, Output):
            type_name = spec.dtype if isinstance(spec.dtype, str) else np.dtype(spec.dtype).name
            tensor.shape = list(spec.shape)
        else:
            array = as_array(spec.value)
            type_name, tensor.shape = spec.type or array.dtype.name, list(array.shape)
            if isinstance(spec, Input):
                self.table.inputs.append(index)
                self.feeds.append(array)
            elif not isinstance(spec, State):
                tensor.buffer = len(self.model.buffers)
                self.model.buffers.append(schema.BufferT(data=_packed(array, type_name)))
        tensor.type = getattr(schema.TensorType, type_name.upper())
        if spec.scale is not None:
            scales = np.ravel(spec.scale)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales.tolist(),
                zeroPoint=np.broadcast_to(spec.zero_point, scales.shape).tolist(),
                quantizedDimension=getattr(spec, "axis", 0),
            )
        self.table.tensors.append(tensor)
        return index

    def op(
        self, name, inputs, outputs=None, options=None, *, custom_options=None, intermediates=(), version=1, layer=None
    ):
        """Add an op, custom if no builtin has that name. Returns its output's index, or a list if given a list."""
        builtin = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(builtin, 127), builtinCode=builtin, version=version)
        code.customCode = name if builtin == schema.BuiltinOperator.CUSTOM else None
        operator = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes))
        self.model.operatorCodes.append(code)
        operator.inputs = [self.tensor(spec) for spec in inputs]
        operator.outputs = [
            self.tensor(spec, layer) for spec in (outputs if isinstance(outputs, list) else [outputs or Output()])
        ]
        operator.intermediates = [self.tensor(spec) for spec in intermediates] or None
        operator.customOptions = None if custom_options is None else list(custom_options)
        if options is not None:
            kind = type(options).__name__.removesuffix("T")
            if hasattr(schema.BuiltinOptions, kind):
                operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, kind), options
            else:
                operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), options
        self.table.operators.append(operator)
        return list(operator.outputs) if isinstance(outputs, list) else operator.outputs[0]

    def returns(self, *outputs):
        self.table.outputs += outputs
        return self

    def signature(self, key, inputs, outputs):
        """`inputs` and `outputs` map names to tensors."""
        sides = [[schema.TensorMapT(name, index) for name, index in side.items()] for side in (inputs, outputs)]
        self.model.signatureDefs.append(schema.SignatureDefT(*sides, key, self.index))

    def to_bytes(self):
        """The whole model."""
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
