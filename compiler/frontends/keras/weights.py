"""Keeping the integer weights of a quantized Keras model from the converter, which would fold them to floats.

Each becomes one more input of the function that is converted, and is put in that input's place afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from iree.compiler import ir
from numpy.typing import ArrayLike

from tosakit.compiler.frameworks.keras.reference import run_calls
from tosakit.compiler.frameworks.keras.replay import dependent_on_inputs, replay
from tosakit.compiler.frameworks.keras.tracing import Trace, is_stateful
from tosakit.compiler.tosa.core.module import Function
from tosakit.compiler.tosa.core.types import Array
from tosakit.compiler.tosa.patterns.compact import Weights

_BYTES = ("int8", "uint8")


def lift(trace: Trace) -> tuple[Any, list[Weights]]:
    """The traced function with further inputs, and the weights that those stand for."""
    if is_stateful(trace.function) or not any(x.dtype.name in _BYTES for x in trace.function.variables):
        return trace.function, []
    function = replay(trace.function)
    varying = {x.name for x in dependent_on_inputs(function)}
    chains = [chain for op in function.graph.get_operations() for chain in _chains(op) if chain[0].name not in varying]
    if not chains:
        return trace.function, []
    chains = list({chain[0].name: chain for chain in chains}.values())
    parts = replay(function, outputs=[x for _, *tensors in chains for x in tensors if x is not None])
    values = iter(run_calls(parts, [[np.zeros(spec.shape, spec.dtype) for spec in trace.inputs]])[0])
    weights = [
        _compact(*(None if x is None else next(values) for x in tensors), divides=result.op.type == "RealDiv")
        for result, *tensors in chains
    ]
    return replay(function, inputs=[result for result, *_ in chains]), weights


def _chains(op: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """A result that is `(cast(integers) - zero_point) * scale`, or has a divisor, and those three."""
    if op.type == "BatchMatMulV3" and op.inputs[1].dtype.name == "int8":
        yield op.inputs[1], op.inputs[1], None, None
    if op.type not in ("Mul", "RealDiv") or (result := op.outputs[0]).dtype.name != "float32":
        return
    for steps, scale in (op.inputs, op.inputs[::-1]) if op.type == "Mul" else (op.inputs,):
        steps, zero_point = steps.op.inputs if steps.op.type == "Sub" else (steps, None)
        is_matrix = steps.shape.is_fully_defined() and steps.shape.rank > 1 and steps.shape == result.shape
        if is_matrix and steps.op.type == "Cast" and steps.op.inputs[0].dtype.name in _BYTES:
            yield result, steps.op.inputs[0], zero_point, scale


def _compact(integers: Any, zero_point: Any, scale: Any, *, divides: bool) -> Weights:
    if scale is None:
        return Weights(integers)
    offset = 0 if integers.dtype == np.int8 else 8 if integers.max() < 16 else 128
    values = (integers.astype(np.int16) - offset).astype(np.int8)
    zero_point = _in_blocks((0 if zero_point is None else zero_point) - np.float32(offset), values.ndim)
    if np.array_equal(zero_point, np.clip(np.rint(zero_point), -128, 127)):
        zero_point = zero_point.astype(np.int8)
    bits = 4 if values.min() >= -8 and values.max() <= 7 else 8
    return Weights(values, _in_blocks(1 / scale if divides else scale, values.ndim), zero_point, bits)


def _in_blocks(values: ArrayLike, rank: int) -> Array:
    """Keras repeats a group's scale for each of its members."""
    part = np.array(values, ndmin=rank)
    for axis, size in enumerate(part.shape):
        changes = np.moveaxis(np.diff(part, axis=axis) != 0, axis, 0).any(tuple(range(1, rank)))
        part = part.take(np.arange(0, size, math.gcd(size, *(np.flatnonzero(changes) + 1).tolist())), axis)
    return part


def values_of(weights: Sequence[Weights]) -> list[Array]:
    """For the further inputs."""
    return [item.values if item.scale is None else item.expanded() for item in weights]


def put_back(function: Function, weights: Sequence[Weights]) -> None:
    """In place of the function's last inputs."""
    signature = function.signature
    count = len(signature.inputs) - len(weights)
    with function.operation.context, function.operation.location:
        for argument, item in zip(function.arguments[count:], weights, strict=False):
            for user in argument.users:
                with ir.InsertionPoint(user.mlir), user.mlir.location:
                    value = item.tensor(argument.dtype).mlir
                for position, operand in enumerate(user.operands):
                    if operand == argument:
                        user.mlir.operands[position] = value
        for _ in weights:
            function.mlir.erase_argument(count)
        kinds = [x.type for x in function.mlir.arguments], [y.mlir.type for y in function.results]
        function.operation.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*kinds))
    function.describe(replace(signature, inputs=signature.inputs[:count]))
