"""Mathematical functions of one tensor."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import fixed_point, tables
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Multiplier, centred, multiply
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.quantized import affine, is_quantized, plain, stored
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.frontends.tflite.values import Operand
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops import checks, real
from tosakit.runtime.base.errors import UnsupportedError

_RSQRT_BITS = 20

# LiteRT has no quantized kernels for these.
_UNQUANTIZED: dict[str, Callable[[Tensor], Tensor]] = {
    "CEIL": tosa.ceil,
    "COS": tosa.cos,
    "FLOOR": tosa.floor,
    "LOGICAL_NOT": tosa.logical_not,
    "ROUND": real.round_half_even,
    "SIGN": lambda x: tosa.cast(x > 0, x.dtype) - tosa.cast(x < 0, x.dtype),
    "SIN": tosa.sin,
    "SQUARE": lambda x: x * x,
}


@lowering(*_UNQUANTIZED)
def unquantized(node: Node) -> Tensor:
    if is_quantized(node.output):
        raise UnsupportedError("quantized tensors are not supported, as in LiteRT; keep this op in float")
    return stored(_UNQUANTIZED[node.name](plain(node.input(0))), node.output)


@lowering("NEG")
def neg(node: Node) -> Tensor:
    x = plain(node.input(0))
    return -x if x.dtype.kind == "f" else stored(0 - x, node.output)  # TOSA's negate saturates, and LiteRT's wraps


@lowering("ABS")
def absolute(node: Node) -> Tensor:
    x = node.input(0)
    if not is_quantized(x.info):
        return stored(abs(plain(x)), node.output)
    source, target = affine(x.info), affine(node.output)
    ratio = Multiplier.of(np.float64(source.scale) / target.scale)
    return tables.tabulated(
        x, lambda q: multiply(abs(centred(q, source.zero_point)), ratio, target.dtype, output_zp=target.zero_point)
    )


@lowering("EXP")
def exp(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return tosa.exp(x)
    return tables.apply_real(x, tables.in_float32(np.exp), affine(x.info), affine(node.output))


@lowering("LOG")
def log(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return tosa.log(x)
    target = affine(node.output)
    lowest = tables.dequantized_values(target)[0]
    function = tables.in_float32(lambda v: np.where(v > 0, np.log(v), lowest))
    return tables.apply_real(x, function, affine(x.info), target)


def _check_not_negative(x: Operand) -> None:
    """Integers have no NaN to give."""
    checks.expect(centred(x, affine(x.info).zero_point) >= 0, "it takes the root of a negative number")


@lowering("SQRT")
def sqrt(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return tosa.sqrt(x)
    _check_not_negative(x)
    target = affine(node.output)
    steps = np.trunc(np.sqrt(np.maximum(tables.dequantized_values(affine(x.info)), 0)) / target.scale)
    return tables.look_up(x, tables.saturated(steps + target.zero_point, target.dtype))


@lowering("RSQRT")
def rsqrt(node: Node) -> Tensor:
    x = node.input(0)
    if x.dtype.kind == "f":
        return tosa.rsqrt(x)
    _check_not_negative(x)
    source, target = affine(x.info), affine(node.output)
    if x.dtype == np.int16:
        return tables.apply_real(x, lambda v: np.where(v > 0, 1 / np.sqrt(v), 32767 * target.scale), source, target)
    multiplier = Multiplier.of(1 / np.float64(np.sqrt(source.scale) * target.scale)).shifted(-_RSQRT_BITS)

    def formula(q: Tensor) -> Tensor:
        steps = centred(q, source.zero_point)
        mantissa, exponent = fixed_point.inverse_sqrt(steps)
        inverse = fixed_point.multiply_dynamic(tosa.const(1), mantissa, exponent + _RSQRT_BITS)
        return tosa.select(steps > 0, multiply(inverse, multiplier, target.dtype, output_zp=target.zero_point), 127)

    return tables.tabulated(x, formula)
