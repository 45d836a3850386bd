"""LiteRT's integer BATCH_MATMUL reads scales per channel as one scale of zero, and so gives a constant.

Its FULLY_CONNECTED reads them rightly. A model that LiteRT is to judge has that op in the other's place.
"""

from __future__ import annotations

import copy
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.runtime.base.errors import UnsupportedError

_INTEGERS = (schema.TensorType.INT8, schema.TensorType.INT16)


def with_channel_scales_heeded(model_bytes: bytes) -> bytes:
    """The same model, with the same indices of tensors."""
    root = schema.Model.GetRootAs(model_bytes, 0)
    misread = [
        (index, position)
        for index, graph in enumerate(map(root.Subgraphs, range(root.SubgraphsLength())))
        for position in range(graph.OperatorsLength())
        if _is_misread(root, graph, graph.Operators(position))
    ]
    if not misread:
        return model_bytes
    model = schema.ModelT.InitFromObj(root)
    for buffer in model.buffers:
        if buffer.offset > 1:  # it lies after the flatbuffer
            buffer.data, buffer.offset = np.frombuffer(model_bytes, np.uint8, buffer.size, buffer.offset), 0
    dense = schema.BuiltinOperator.FULLY_CONNECTED
    model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=dense, builtinCode=dense))
    for index, position in misread:
        _make_dense(model, model.subgraphs[index], model.subgraphs[index].operators[position])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _is_misread(root: Any, graph: Any, op: Any) -> bool:
    code = root.OperatorCodes(op.OpcodeIndex())
    if max(code.BuiltinCode(), code.DeprecatedBuiltinCode()) != schema.BuiltinOperator.BATCH_MATMUL:
        return False
    tables = [graph.Tensors(op.Inputs(i)).Quantization() for i in range(2)]
    return graph.Tensors(op.Outputs(0)).Type() in _INTEGERS and any(q and q.ScaleLength() > 1 for q in tables)


def _make_dense(model: Any, graph: Any, op: Any) -> None:
    x, weight = (graph.tensors[index] for index in op.inputs)
    options, data = op.builtinOptions or schema.BatchMatMulOptionsT(), model.buffers[weight.buffer].data
    scales, rank = weight.quantization, len(weight.shape)
    is_matrix = data is not None and data.size == np.prod(weight.shape[-2:]) == np.prod(weight.shape)
    by_column = scales.quantizedDimension == rank - 1 - options.adjY and not np.any(scales.zeroPoint)
    if not is_matrix or not by_column or options.adjX or rank > len(x.shape) or len(x.quantization.scale) > 1:
        raise UnsupportedError("LiteRT's integer BATCH_MATMUL reads scales per channel as zero, and gives a constant")
    matrix = data.reshape(weight.shape[-2:])
    matrix_oi, weight_oi = matrix if options.adjY else matrix.T, copy.deepcopy(weight)
    weight_oi.shape, weight_oi.shapeSignature, weight_oi.buffer = matrix_oi.shape, None, len(model.buffers)
    weight_oi.quantization.quantizedDimension = 0
    model.buffers.append(schema.BufferT(data=matrix_oi.ravel()))
    op.opcodeIndex, op.inputs = len(model.operatorCodes) - 1, [op.inputs[0], len(graph.tensors), -1]
    op.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
    op.builtinOptions = schema.FullyConnectedOptionsT(keepNumDims=True)
    graph.tensors.append(weight_oi)
