"""What kinds of arithmetic a .tflite does, which decides how closely two correct implementations agree."""

from __future__ import annotations

from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema

_FLOATS = (schema.TensorType.FLOAT16, schema.TensorType.FLOAT32, schema.TensorType.FLOAT64)
_QUANTIZED = tuple(getattr(schema.TensorType, name) for name in ("INT2", "INT4", "UINT4", "INT8", "UINT8", "INT16"))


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
            floating |= any(tensor.Type() in _FLOATS for tensor in outputs) or any(map(_is_in_blocks, inputs))
            quantized |= any(tensor.Type() in _QUANTIZED and _has_scale(tensor) for tensor in inputs + outputs)
    return Arithmetic(floating, quantized)


def _is_in_blocks(tensor: schema.Tensor) -> bool:
    """A sum over blocks of unlike scales is a float, even between integer layers."""
    return tensor.Quantization() is not None and bool(tensor.Quantization().DetailsType())


def _has_scale(tensor: schema.Tensor) -> bool:
    quantization = tensor.Quantization()
    return quantization is not None and bool(quantization.ScaleLength() or quantization.DetailsType())
