"""IREE miscompiles 48-bit accumulators, so each is rebuilt as an int64 from int8 products."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.backend.legalize.registry import legalizes
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.emit import emit, scalar_operand
from tosakit.compiler.tosa.types import is_int48
from tosakit.runtime.base.errors import UnsupportedError

_INT8, _INT32, _INT64 = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)
_CONVOLUTIONS = ("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d", "tosa.transpose_conv2d")
_MOVES = ("tosa.concat", "tosa.identity", "tosa.reshape", "tosa.slice", "tosa.transpose")


@legalizes("tosa.rescale")
def rescale_in_int64(op: Op) -> Tensor | None:
    """RESCALE is the only op that computes on an int48, so the ops that made it are left without a user."""
    x, multiplier, shift, _, output_zp = op.operands
    if not is_int48(x.dtype):
        return None
    bits = shift.numpy().astype(np.int64)
    y = (_as_int64(x) * multiplier.numpy() + (1 << bits - 1)) >> bits
    dtype = op.result.dtype
    if op.attrs["output_unsigned"]:
        dtype = np.dtype(f"u{dtype.itemsize}")
    y = tosa.clamp(y + output_zp.numpy().view(dtype).item(), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return tosa.cast(tosa.cast(y, _INT32), dtype)


def _bytes(x: Tensor) -> list[tuple[Tensor, Tensor, int]]:
    """An int16 as two int8 tensors, each with its zero point and its weight."""
    high, low = tosa.cast(x >> 8, _INT8), tosa.cast(x ^ 128, _INT8)
    return [(high, scalar_operand(0, _INT8), 256), (low, scalar_operand(-128, _INT8), 1)]


def _as_int64(x: Tensor) -> Tensor:
    if x.constant is not None:
        return tosa.const(x.constant, _INT64)
    op = x.producer
    if op is None or op.name not in (*_CONVOLUTIONS, *_MOVES, "tosa.matmul", "tosa.resize"):
        raise UnsupportedError(f"an int48 tensor that comes from {op or 'an argument'} is not supported")
    name, operands, attrs = op.name.removeprefix("tosa."), op.operands, op.attrs
    if op.name in _MOVES:
        return emit(
            name, [_as_int64(part) if is_int48(part.dtype) else part for part in operands], x.shape, _INT64, **attrs
        )

    def product(*inputs: Tensor, **changed: object) -> Tensor:
        return tosa.cast(emit(name, inputs, x.shape, _INT32, **attrs | changed), _INT64)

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
        terms.append(_as_int64(bias))
    return sum(terms[1:], terms[0])
