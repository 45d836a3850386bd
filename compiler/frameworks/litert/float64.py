"""A .tflite run op by op in float64, which LiteRT cannot do.

An op that has no formula here is run alone by LiteRT. If it only moves its floats, it moves their leading digits and
the rest apart, and so loses none. Any other rounds to float32, as it does in LiteRT.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler.frameworks.litert.formulas import FORMULAS, RANGES, Array
from tosakit.runtime.base.errors import UnsupportedError

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if not name.startswith("_")}
_DTYPES = {getattr(schema.TensorType, name.upper()): name for name in ("bool", "float16", "float32", "int32", "int64")}
_MOVES = {
    *("BATCH_TO_SPACE_ND", "BROADCAST_TO", "CONCATENATION", "DEPTH_TO_SPACE", "DYNAMIC_UPDATE_SLICE", "EXPAND_DIMS"),
    *("GATHER", "GATHER_ND", "MIRROR_PAD", "PACK", "PAD", "PADV2", "RESHAPE", "REVERSE_V2", "SELECT", "SELECT_V2"),
    *("SLICE", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TILE"),
    *("TRANSPOSE", "UNPACK"),
}


class Float64Run:
    """`in_litert` runs a model's bytes on some inputs."""

    def __init__(self, model_bytes: bytes, in_litert: Callable[[bytes, Sequence[Array]], list[Array]]) -> None:
        self._model, self._in_litert = schema.ModelT.InitFromPackedBuf(model_bytes), in_litert
        tensors = (tensor for graph in self._model.subgraphs for tensor in graph.tensors)
        has_state = any(tensor.isVariable or tensor.type == schema.TensorType.RESOURCE for tensor in tensors)
        if has_state or any(buffer.offset > 1 for buffer in self._model.buffers):
            raise UnsupportedError("a model with state, or of over 2 GB, cannot be run in float64")

    def tensors(self, subgraph: int, inputs: Sequence[Array]) -> dict[int, Array]:
        """Every one that is an input, an output or computed on the way, by its index."""
        graph = self._model.subgraphs[subgraph]
        known = dict(zip(map(int, graph.inputs), map(_wide, inputs), strict=True))
        for op in graph.operators or ():
            arguments = [known[i] if i in known else self._constant(graph, i) for i in op.inputs]
            with np.errstate(all="ignore"):
                known.update(zip(map(int, op.outputs), self._results(graph, op, arguments), strict=True))
        return {int(i): y for i in graph.outputs if (y := self._constant(graph, i)) is not None} | known

    def _call(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        known = self.tensors(subgraph, inputs)
        return [known[index] for index in self._model.subgraphs[subgraph].outputs]

    def _constant(self, graph: Any, index: int) -> Array | None:
        """None if it is absent, or stored in a form that only LiteRT reads."""
        tensor = graph.tensors[index]
        data = self._model.buffers[tensor.buffer].data
        if index < 0 or data is None or tensor.sparsity or tensor.type not in _DTYPES:
            return None
        shape = () if tensor.shape is None else tuple(tensor.shape)
        return _wide(np.frombuffer(data, _DTYPES[tensor.type], int(np.prod(shape))).reshape(shape))

    def _results(self, graph: Any, op: Any, arguments: list[Any]) -> list[Array]:
        code, options = self._model.operatorCodes[op.opcodeIndex], op.builtinOptions
        name = _NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode))
        if name == "WHILE":
            while self._call(options.condSubgraphIndex, arguments)[0].item():
                arguments = self._call(options.bodySubgraphIndex, arguments)
            return arguments
        if name == "IF":
            return self._call(options.thenSubgraphIndex if arguments[0] else options.elseSubgraphIndex, arguments[1:])
        is_read = all(x is not None for x, index in zip(arguments, op.inputs, strict=True) if index >= 0)
        if name in FORMULAS and is_read and _is_float(arguments[0]):
            bounds = RANGES[getattr(options, "fusedActivationFunction", 0)]
            return [np.asarray(np.clip(FORMULAS[name](options, *arguments), *bounds))]
        leading = [x.astype(np.float32) if _is_float(x) else x for x in arguments]
        results = list(map(_wide, self._alone(graph, op, leading)))
        if name not in _MOVES or not is_read or not any(map(_is_float, results)):
            return results
        rest = [
            np.nan_to_num(x - y, posinf=0, neginf=0) if _is_float(x) else x
            for x, y in zip(arguments, leading, strict=True)
        ]
        return list(map(np.add, results, self._alone(graph, op, rest)))

    def _alone(self, graph: Any, op: Any, arguments: Sequence[Array | None]) -> list[Array]:
        """In a model of this op alone, whose tensors have the places of the op's inputs and then of its outputs."""
        tensors = [copy.copy(graph.tensors[index]) for index in (*op.inputs, *op.outputs)]
        buffers, given = [schema.BufferT(), *(self._model.buffers[tensor.buffer] for tensor in tensors)], {}
        for place, (tensor, x) in enumerate(zip(tensors, [*arguments, *[None] * len(op.outputs)], strict=True)):
            tensor.buffer = place + 1
            if x is not None:
                given[place] = np.array(x, _DTYPES.get(tensor.type, x.dtype), order="C")
                tensor.shape, tensor.shapeSignature, buffers[place + 1] = list(x.shape), None, buffers[0]
        only = copy.copy(op)
        only.opcodeIndex, only.outputs = 0, list(range(len(op.inputs), len(tensors)))
        only.inputs = [place if index >= 0 else -1 for place, index in enumerate(op.inputs)]
        subgraph = schema.SubGraphT(tensors=tensors, inputs=list(given), outputs=only.outputs, operators=[only])
        codes, builder = [self._model.operatorCodes[op.opcodeIndex]], flatbuffers.Builder()
        model = schema.ModelT(version=3, operatorCodes=codes, subgraphs=[subgraph], buffers=buffers)
        builder.Finish(model.Pack(builder), b"TFL3")
        return self._in_litert(bytes(builder.Output()), list(given.values()))


def _is_float(x: Array | None) -> bool:
    return x is not None and x.dtype.kind == "f"


def _wide(x: Array) -> Array:
    return x.astype(np.float64) if _is_float(x) else x
