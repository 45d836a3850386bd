"""Reductions over axes that are known at compile time."""

from __future__ import annotations

import math

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic.fixed_point import multiply_dynamic
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Multiplier, multiply, saturate
from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.quantized import affine, is_quantized, plain, stored
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.lowerings.scan import scan
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.ops.reduction import Reduction, normalize_axes

_SELECTING = {
    "REDUCE_ALL": tosa.reduce_all,
    "REDUCE_ANY": tosa.reduce_any,
    "REDUCE_MAX": tosa.reduce_max,
    "REDUCE_MIN": tosa.reduce_min,
}


def _axes(node: Node) -> list[int]:
    rank, axes = node.input(0).rank, node.ints(1, "axes")
    return normalize_axes(axes, rank) if rank else []


def _count(node: Node) -> int:
    count = math.prod(node.input(0).shape[axis] for axis in _axes(node))
    require(count, f"it reduces an empty axis of {node.input(0)}")
    return count


def _reduce(node: Node, reduction: Reduction, x: Tensor) -> Tensor:
    return reduction(x, _axes(node), keepdims=bool(node.options.keep_dims))


@lowering(*_SELECTING)
def select_element(node: Node) -> Tensor:
    return _reduce(node, _SELECTING[node.name], node.input(0))


def _quantized_sum(node: Node, divisor: int) -> Tensor:
    """LiteRT folds the divisor into the multiplier, and rounds once."""
    x = node.input(0)
    source, target = affine(x.info), affine(node.output)
    total = _reduce(node, tosa.reduce_sum, tosa.cast(x, np.int32))
    total = total - source.zero_point * _count(node) if source.zero_point else total
    ratio = Multiplier.of(np.float64(source.scale) / target.scale)
    divisors = np.arange(sizes.low(divisor), sizes.high(divisor) + 1).clip(1)
    bits = np.minimum(np.frexp(divisors)[1] - 1, 31 + ratio.exponent)
    mantissas, exponents = (ratio.mantissa << bits) // divisors, ratio.exponent - bits
    if divisors.size == 1:
        return multiply(total, Multiplier(mantissas[0], exponents[0]), target.dtype, output_zp=target.zero_point)
    place = lengths.computed(tosa.const(divisor - sizes.low(divisor), np.int32))
    mantissa, exponent = (tosa.take(table.astype(np.int32), place) for table in (mantissas, exponents))
    return saturate(multiply_dynamic(total, mantissa, exponent), target.dtype, target.zero_point)


@lowering("SUM")
def reduce_sum(node: Node) -> Tensor:
    if is_quantized(node.output):
        return _quantized_sum(node, 1)
    return stored(_reduce(node, tosa.reduce_sum, plain(node.input(0))), node.output)


@lowering("MEAN")
def mean(node: Node) -> Tensor:
    x, count = node.input(0), _count(node)
    if x.dtype.kind == "f":
        return _reduce(node, tosa.mean, x)
    if is_quantized(node.output):
        return _quantized_sum(node, count)
    # The sum may not fit the type, so quotients and remainders are added up apart.
    numbers = plain(x) if x.dtype.itemsize > 2 else tosa.cast(plain(x), np.int32)
    shares = tosa.intdiv(numbers, count)
    whole, rest = (_reduce(node, tosa.reduce_sum, part) for part in (shares, numbers - shares * count))
    carried = tosa.intdiv(rest, count)
    whole, rest = whole + carried, rest - carried * count
    towards_zero = tosa.select((whole > 0) & (rest < 0), whole - 1, whole)
    return stored(tosa.select((whole < 0) & (rest > 0), whole + 1, towards_zero), node.output)


@lowering("REDUCE_PROD")
def reduce_prod(node: Node) -> Tensor:
    if not is_quantized(node.output):
        return stored(_reduce(node, tosa.reduce_product, plain(node.input(0))), node.output)
    x, axes, count = node.input(0), _axes(node), _count(node)
    source, target = affine(x.info), affine(node.output)
    # Each factor brings its share of the output's scale, so that the running product stays in range.
    share = Multiplier.of(np.float64(source.scale) / np.float64(target.scale) ** (1 / count))

    def scaled(product: Tensor) -> Tensor:
        return tosa.arithmetic_right_shift(product * share.mantissa16, max(15 - int(share.exponent), 0), round=True)

    kept = [axis for axis in range(x.rank) if axis not in axes]
    factors = tosa.cast(x.transpose(*axes, *kept).reshape(count, -1), np.int64) - source.zero_point
    product = factors[0]
    if count > 1:
        _, (product,) = scan(lambda factor, so_far: [scaled(so_far * factor)], factors[1:], [product])
    y = saturate(tosa.cast(scaled(product), np.int32), target.dtype, target.zero_point)
    keep_dims = node.options.keep_dims
    return y.reshape([size if axis in kept else 1 for axis, size in enumerate(x.shape) if keep_dims or axis in kept])


@lowering("ARG_MAX", "ARG_MIN", ignores=["output_type"])  # the output tensor has that type
def arg_extreme(node: Node) -> Tensor:
    x: Tensor = node.input(0)
    axis = node.axis(1, x.rank)
    x = tosa.cast(x, np.int8) if x.dtype.kind == "b" else x
    if node.name == "ARG_MIN":
        x = -x if x.dtype.kind == "f" else ~x
    if x.dtype.kind == "i" and x.dtype.itemsize > 2:  # TOSA's argmax takes no wider integers
        x = tosa.cast(tosa.equal(x, tosa.reduce_max(x, axis, keepdims=True)), np.int8)
    return tosa.cast(tosa.argmax(x, axis), node.output.dtype)
