"""What kinds of arithmetic a .tflite does, which decides how closely two correct implementations agree."""

from __future__ import annotations

from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema

_FLOATS = (schema.TensorType.FLOAT16, schema.TensorType.FLOAT32, schema.TensorType.FLOAT64)
_QUANTIZED = (schema.TensorType.INT4, schema.TensorType.INT8, schema.TensorType.UINT8, schema.TensorType.INT16)


@dataclass(frozen=True)
class Arithmetic:
    """Converting at the model's edges does not count as float, nor does unpacking a weight count as quantized."""

    floating: bool
    quantized: bool


def arithmetic_of(model_bytes: bytes) -> Arithmetic:
    model = schema.Model.GetRootAs(model_bytes, 0)
    floating = quantized = False
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for op in map(graph.Operators, range(graph.OperatorsLength())):
            entry = model.OperatorCodes(op.OpcodeIndex())
            code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())
            if code == schema.BuiltinOperator.DEQUANTIZE:
                continue
            inputs = [graph.Tensors(op.Inputs(i)) for i in range(op.InputsLength()) if op.Inputs(i) >= 0]
            outputs = [graph.Tensors(op.Outputs(i)) for i in range(op.OutputsLength()) if op.Outputs(i) >= 0]
            floating |= any(tensor.Type() in _FLOATS for tensor in outputs)
            quantized |= any(tensor.Type() in _QUANTIZED and _has_scale(tensor) for tensor in inputs + outputs)
    return Arithmetic(floating, quantized)


def _has_scale(tensor: schema.Tensor) -> bool:
    quantization = tensor.Quantization()
    return quantization is not None and bool(quantization.ScaleLength() or quantization.DetailsType())
