"""From the bytes of a .tflite to a checked `Model`, through LiteRT's schema."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler.frontends.tflite import constants, metadata
from tosakit.compiler.frontends.tflite.blocks import blockwise
from tosakit.compiler.frontends.tflite.model import (
    UINT8_OFFSET,
    Model,
    Operator,
    Quantization,
    SignatureDef,
    Subgraph,
    TensorInfo,
)
from tosakit.compiler.frontends.tflite.op_options import absent_options, default_options
from tosakit.compiler.frontends.tflite.structure import check_structure
from tosakit.compiler.tosa.core.types import Array, Shape
from tosakit.runtime.base import limits, sniff
from tosakit.runtime.base.errors import FileError, UnsupportedError

Item = TypeVar("Item")


def enum_names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


BUILTIN_NAMES = enum_names(schema.BuiltinOperator)
_TYPE_NAMES = {code: name.lower() for code, name in enum_names(schema.TensorType).items()}
_UNSIZED_TYPES = ("string", "resource", "variant")
# What the schema's accessors raise when an offset leads outside the file, or to another kind of table.
_BAD_OFFSET = (struct.error, IndexError, ValueError, TypeError, AttributeError, OverflowError)


def read_model(data: bytes) -> Model:
    if data[4:8] != b"TFL3" or sniff.line_endings_converted(data):
        raise FileError(f"it is {sniff.describe(data) or 'not a TFLite model: the identifier TFL3 is missing'}")
    try:
        model = _Reader(data).model()
    except _BAD_OFFSET:
        raise FileError("it is truncated or damaged: an offset leads outside the file; fetch it again") from None
    check_structure(model)
    return model


def _ints(values: Any) -> tuple[int, ...]:
    return () if values is None else tuple(np.asarray(values).tolist())


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _at(items: Sequence[Item], index: int, what: str) -> Item:
    if not 0 <= index < len(items):
        raise FileError(f"it is damaged: {what} {index} is out of range, as there are {len(items)}")
    return items[index]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._bytes = data, np.frombuffer(data, np.uint8)
        self._root = schema.Model.GetRootAs(data, 0)
        # Tables can be shared, so a small damaged file could list them without end. A sound one spends bytes on each.
        self._tables_left = len(data) // 4
        self._buffers = self._tables(self._root, "Buffers")
        self._codes = [schema.OperatorCodeT.InitFromObj(code) for code in self._tables(self._root, "OperatorCodes")]

    def model(self) -> Model:
        if (version := self._root.Version()) != 3:
            raise FileError(f"it has TFLite schema version {version}, and only version 3 is known")
        subgraphs = [self._subgraph(table) for table in self._tables(self._root, "Subgraphs")]
        if not subgraphs:
            raise FileError("it is damaged: it has no subgraph")
        signatures = [self._signature(table, subgraphs) for table in self._tables(self._root, "SignatureDefs")]
        return Model(subgraphs, signatures, metadata.read_metadata(self._metadata(), self._data, subgraphs[0]))

    def _metadata(self) -> bytes:
        indices = [table.Buffer() for table in self._tables(self._root, "Metadata") if table.Name() == metadata.NAME]
        return self._buffer(indices[0]).tobytes() if indices and indices[0] < len(self._buffers) else b""

    def _tables(self, parent: Any, field: str) -> list[Any]:
        count = getattr(parent, f"{field}Length")()
        self._tables_left -= count
        if self._tables_left < 0:
            raise IndexError(field)
        return [getattr(parent, field)(i) for i in range(count)]

    def _signature(self, table: Any, subgraphs: Sequence[Subgraph]) -> SignatureDef:
        _at(subgraphs, table.SubgraphIndex(), "a signature's subgraph")
        inputs, outputs = (
            {_text(entry.Name()): entry.TensorIndex() for entry in self._tables(table, side)}
            for side in ("Inputs", "Outputs")
        )
        return SignatureDef(_text(table.SignatureKey()), table.SubgraphIndex(), inputs, outputs)

    def _subgraph(self, table: Any) -> Subgraph:
        if table.OperatorsLength() > limits.MAX_OPS and 4 * table.OperatorsLength() < self._bytes.size:
            raise UnsupportedError(f"it has {table.OperatorsLength():,} ops, and the limit is {limits.MAX_OPS:,}")
        entries = [schema.TensorT.InitFromObj(entry) for entry in self._tables(table, "Tensors")]
        tensors = [self._tensor(entry, index, entries) for index, entry in enumerate(entries)]
        operators = [self._operator(schema.OperatorT.InitFromObj(entry)) for entry in self._tables(table, "Operators")]
        inputs = _ints(table.InputsAsNumpy() if table.InputsLength() else None)
        outputs = _ints(table.OutputsAsNumpy() if table.OutputsLength() else None)
        for index in inputs + outputs:
            _at(tensors, index, "tensor")
        for operator in operators:
            for index in (*(i for i in operator.inputs if i != -1), *operator.outputs, *operator.intermediates):
                _at(tensors, index, f"{operator.name}'s tensor")
        return Subgraph(_text(table.Name()), tensors, inputs, outputs, operators)

    def _operator(self, entry: Any) -> Operator:
        code = _at(self._codes, entry.opcodeIndex, "operator code")
        builtin = max(code.builtinCode, code.deprecatedBuiltinCode)  # old files fill in only the second
        is_custom = builtin == schema.BuiltinOperator.CUSTOM
        name = _text(code.customCode) if is_custom else BUILTIN_NAMES.get(builtin, f"builtin op {builtin}")
        options, defaults = entry.builtinOptions or entry.builtinOptions2, None if is_custom else default_options(name)
        if type(options) is not type(defaults):  # as in LiteRT, a table of the wrong kind counts as absent
            options = None if is_custom else absent_options(name)
        custom_options = entry.customOptions
        if entry.largeCustomOptionsOffset > 1:
            custom_options = self._span(entry.largeCustomOptionsOffset, entry.largeCustomOptionsSize)
        fields = {} if options is None else vars(options)
        callees = [
            _ints(np.ravel(value)) for key, value in fields.items() if "SubgraphInd" in key and value is not None
        ]
        return Operator(
            name=name,
            is_custom=is_custom,
            version=code.version,
            inputs=_ints(entry.inputs),
            outputs=_ints(entry.outputs),
            intermediates=_ints(entry.intermediates),
            options=options,
            custom_options=b"" if custom_options is None else bytes(custom_options),
            callees=tuple(index for indices in callees for index in indices),
        )

    def _span(self, offset: int, size: int) -> Array:
        if offset + size > self._bytes.size:
            raise FileError(f"it is truncated: a buffer ends at byte {offset + size:,} of {self._bytes.size:,}")
        return self._bytes[offset : offset + size]

    def _buffer(self, index: int) -> Array:
        if index == 0:  # by convention empty, and absent from some files
            return self._bytes[:0]
        table = _at(self._buffers, index, "buffer")
        if table.Offset() > 1:  # large models keep their weights after the flatbuffer
            return self._span(table.Offset(), table.Size())
        return table.DataAsNumpy() if table.DataLength() else self._bytes[:0]

    def _tensor(self, entry: Any, index: int, neighbours: Sequence[Any]) -> TensorInfo:
        name, shape = _text(entry.name) or f"tensor_{index}", _ints(entry.shape)
        if entry.type not in _TYPE_NAMES:
            raise FileError(f"tensor {name!r} has the unknown type {entry.type}: the file is damaged or too new")
        if entry.externalBuffer:
            raise UnsupportedError(f"tensor {name!r} keeps its data in another file; convert to a single file")
        type_name, data = _TYPE_NAMES[entry.type], self._buffer(entry.buffer)
        if min(shape, default=0) < 0 and (data.size or entry.isVariable):
            raise FileError(f"it is damaged: tensor {name!r} has the shape {list(shape)}")
        limits.check_shape(shape)
        if data.size and entry.sparsity is None and type_name not in _UNSIZED_TYPES:
            needed = constants.byte_size(type_name, math.prod(shape))
            if data.size < needed:
                raise FileError(
                    f"it is damaged: tensor {name!r}, {type_name}{list(shape)}, needs {needed:,} bytes,"
                    f" but its buffer has {data.size:,}"
                )
        is_constant = data.size > 0 or entry.sparsity is not None
        return TensorInfo(
            name=name,
            type=type_name,
            shape=shape,
            shape_signature=_ints(entry.shapeSignature),
            quantization=self._quantization(entry, name, shape, neighbours) if "int" in type_name else None,
            is_variable=bool(entry.isVariable),
            decode=partial(constants.decode, data, type_name, shape, entry.sparsity) if is_constant else None,
        )

    def _quantization(self, entry: Any, name: str, shape: Shape, neighbours: Sequence[Any]) -> Quantization | None:
        table, offset = entry.quantization, UINT8_OFFSET if entry.type == schema.TensorType.UINT8 else 0
        if table is None:
            return None
        if table.detailsType == schema.QuantizationDetails.BlockwiseQuantization:
            if in_blocks := blockwise(table.details, shape, partial(self._parameter, neighbours), offset):
                return in_blocks
            raise FileError(f"it is damaged: the block scales of tensor {name!r} do not fit its shape")
        if table.detailsType == schema.QuantizationDetails.MultiAxisQuantization:
            raise UnsupportedError(f"tensor {name!r} is quantized along several axes; quantize it per channel")
        scales, axis = table.scale, table.quantizedDimension
        if scales is None or not len(scales):  # float models may record a range and no scale
            return None
        if len(scales) > 1:
            axis = 0 if len(shape) == 1 else axis  # old converters give a bias its filter's axis
            if not 0 <= axis < len(shape) or shape[axis] != len(scales):
                raise FileError(f"it is damaged: tensor {name!r} has {len(scales)} scales for axis {axis} of {shape}")
        zero_points = np.array(_ints(table.zeroPoint) or [0], np.int64)
        fits = len(zero_points) in (1, len(scales)) and (zero_points == zero_points.astype(np.int32)).all()
        # Converters divide by a dead channel's range of zero. LiteRT's multiplier for such a scale is zero, as ours is.
        if not fits or not (len(scales) > 1 or np.isfinite(scales).all()):
            raise FileError(f"it is damaged: the scales and zero points of tensor {name!r} are not valid")
        return Quantization(scales.astype(np.float32), np.broadcast_to(zero_points - offset, len(scales)), axis)

    def _parameter(self, tensors: Sequence[Any], index: int) -> Array:
        entry = _at(tensors, index, "a blockwise quantization's tensor")
        type_name = _TYPE_NAMES.get(entry.type, "variant")
        return constants.decode(self._buffer(entry.buffer), type_name, _ints(entry.shape))
