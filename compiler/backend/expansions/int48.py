"""Neither back end has 48-bit integers, so each is rebuilt as an int64, and each accumulator from int8 products."""

from __future__ import annotations

import numpy as np
from iree.compiler import ir

from tosakit.compiler import tosa
from tosakit.compiler.backend.rules import expands
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import shapes, types
from tosakit.compiler.tosa.core.emit import create, emit, scalar_operand
from tosakit.compiler.tosa.core.module import Function
from tosakit.compiler.tosa.core.traits import PRODUCTS
from tosakit.compiler.tosa.core.types import is_int48
from tosakit.runtime.base.errors import UnsupportedError

_INT8, _INT32, _INT64 = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)
_MOST_TERMS = 1 << 15  # times 255 × 255 fits an int32


def widen_interface(function: Function) -> None:
    """Callers pass and receive an int48 as an int64, with its sign."""
    if not any(is_int48(x.dtype) for x in (*function.arguments, *function.results)):
        return
    with function.operation.context, function.operation.location:
        for x in (x for x in function.arguments if is_int48(x.dtype)):
            with ir.InsertionPoint.at_block_begin(function.mlir):
                narrow = create("cast", [x], [(x.shape, x.dtype)])
            x.mlir.replace_all_uses_except(narrow.result.mlir, narrow.mlir)
            x.mlir.set_type(types.tensor_type(x.shape, _INT64))
        terminator = function.ops[-1].mlir
        with ir.InsertionPoint(terminator):
            for position, y in enumerate(function.results):
                terminator.operands[position] = tosa.cast(y, _INT64).mlir if is_int48(y.dtype) else y.mlir
        sides = ([value.type for value in side] for side in (function.mlir.arguments, terminator.operands))
        function.operation.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))


@expands(*(f"tosa.{name}" for name in shapes.RULES if name != "rescale"))
def read_as_int64(op: Op) -> Tensor | None:
    """At the op that ends a run of int48 tensors, which leaves that run without a user."""
    if is_int48(op.result.dtype) or not any(is_int48(x.dtype) for x in op.operands):
        return None
    return _on_int64(op, op.result.dtype)


def _on_int64(op: Op, dtype: types.DType) -> Tensor:
    operands, attrs = [as_int64(x) if is_int48(x.dtype) else x for x in op.operands], dict(op.attrs)
    if op.name == "tosa.cast" and operands[0].dtype == dtype:
        return operands[0]
    return emit(op.name.removeprefix("tosa."), operands, op.result.shape, dtype, **attrs)


def _bytes(x: Tensor) -> list[tuple[Tensor, Tensor, int]]:
    """An int16 as two int8 tensors, each with its zero point and its weight."""
    high, low = tosa.cast(x >> 8, _INT8), tosa.cast(x ^ 128, _INT8)
    return [(high, scalar_operand(0, _INT8), 256), (low, scalar_operand(-128, _INT8), 1)]


def as_int64(x: Tensor) -> Tensor:
    if not is_int48(x.dtype):
        return tosa.cast(x, _INT64)
    if x.constant is not None:
        return tosa.const(x.constant, _INT64)
    op = x.producer
    if op is None or op.name.removeprefix("tosa.") not in shapes.RULES:
        raise UnsupportedError(f"an int48 cannot pass through {op or 'a loop or a conditional'}; rescale it before")
    with op.mlir.location:
        return _accumulated(op) if op.name in (*PRODUCTS, "tosa.resize") else _on_int64(op, _INT64)


def _in_two_parts(op: Op) -> Tensor:
    """By the input's last axis, which a product sums over."""
    x, weight, *others = op.operands
    if op.name == "tosa.depthwise_conv2d" or x.shape[-1] == 1:
        raise UnsupportedError(f"{op}: an int16 window of over {_MOST_TERMS:,} taps is not supported; split the layer")
    half, axis = x.shape[-1] // 2, 1 if op.name == "tosa.matmul" else -1
    first = tosa.rebuild(op, [x[..., :half], tosa.narrow(weight, axis, 0, half), *others])
    if op.name != "tosa.matmul":
        others[0] = tosa.full(others[0].shape, 0, others[0].dtype)
    second = tosa.rebuild(op, [x[..., half:], tosa.narrow(weight, axis, half, x.shape[-1] - half), *others])
    return as_int64(first) + as_int64(second)


def _accumulated(op: Op) -> Tensor:
    if op.name in PRODUCTS:
        weight = op.operands[1]
        if (weight.shape[1] if op.name == "tosa.matmul" else weight.size // op.result.shape[-1]) > _MOST_TERMS:
            return _in_two_parts(op)
    name, operands, attrs = op.name.removeprefix("tosa."), op.operands, dict(op.attrs)

    def product(*inputs: Tensor, **changed: object) -> Tensor:
        return tosa.cast(emit(name, inputs, op.result.shape, _INT32, **attrs | changed), _INT64)

    halves = _bytes(operands[0])
    if name == "matmul":
        terms = [product(a, b, a_zp, b_zp) * (m * n) for a, a_zp, m in halves for b, b_zp, n in _bytes(operands[1])]
    elif name == "resize":  # it has no zero point, and its four weights add up to the product of the scales
        terms = [product(half, *operands[1:]) * factor for half, _, factor in halves]
        terms.append(tosa.const(128 * operands[1].numpy()[::2].prod()))
    else:
        _, weight, bias, _, weight_zp = operands
        zeros = tosa.full(bias.shape, 0, _INT32)
        terms = [product(half, weight, zeros, zp, weight_zp, acc_type=_INT32) * factor for half, zp, factor in halves]
        terms.append(as_int64(bias))
    return sum(terms[1:], terms[0])
