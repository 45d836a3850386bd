"""Arithmetic on two tensors, with broadcasting."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import division, fixed_point, tables
from tosakit.compiler.frontends.tflite.arithmetic.scaling import Affine, Multiplier, centred, multiply, saturate
from tosakit.compiler.frontends.tflite.node import Node, broadcast, is_known
from tosakit.compiler.frontends.tflite.quantized import activate, affine, is_quantized, plain, stored
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor, lengths
from tosakit.compiler.tosa.core.bounded import SizeTensor
from tosakit.compiler.tosa.ops import checks, real
from tosakit.runtime.base.errors import UnsupportedError

Binary = Callable[[Tensor, Tensor], Tensor]


def _operands(node: Node) -> tuple[Tensor, Tensor]:
    return node.input(0), node.input(1)


def _on_plain_numbers(node: Node, function: Binary) -> Tensor:
    a, b = node.input(0), node.input(1)
    broadcast(a.shape, b.shape)
    return stored(function(plain(a), plain(b)), node.output)


def _affines(node: Node) -> tuple[Affine, Affine, Affine]:
    return affine(node.input(0).info), affine(node.input(1).info), affine(node.output)


def _to_output(x: Tensor, real: np.floating, target: Affine) -> Tensor:
    return multiply(x, Multiplier.of(real), target.dtype, output_zp=target.zero_point)


def _on_common_scale(x: Tensor, source: Affine, common: np.float64, bits: int, *, fused: bool = False) -> Tensor:
    """`x` in units of `common / 2 ** bits`. The `fused` form is one op, and can be off by one of those units."""
    multiplier = Multiplier.of(source.scale / common)
    if fused:
        return multiply(x, multiplier.shifted(bits), input_zp=source.zero_point, rounding="SINGLE_ROUND")
    if 2 * source.scale == common:
        return centred(x, source.zero_point) << bits - 1
    return multiply(centred(x, source.zero_point) << bits, multiplier)


@lowering("ADD", "SUB", ignores=["pot_scale_int16"])
def add_or_sub(node: Node) -> Tensor:
    combine = operator.add if node.name == "ADD" else operator.sub
    if not is_quantized(node.output):
        return activate(node, _on_plain_numbers(node, combine))
    affines = first, second, target = _affines(node)
    if target.dtype == np.int16 and node.options.pot_scale_int16 and (shifts := _power_of_two_shifts(*affines)):
        terms = (
            fixed_point.rounding_shift(centred(x, 0), shift) for x, shift in zip(_operands(node), shifts, strict=True)
        )
        return activate(node, saturate(combine(*terms), target.dtype))
    bits, common = 20 if target.dtype == np.int8 else 15, np.float64(2 * max(first.scale, second.scale))

    def formula(a: Tensor, b: Tensor, *, fused: bool) -> Tensor:
        terms = (_on_common_scale(x, source, common, bits, fused=fused) for x, source in ((a, first), (b, second)))
        return _to_output(combine(*terms), common / (2**bits * target.scale), target)

    fused = target.dtype == np.int8 and np.array_equal(
        _on_every_pair(functools.partial(formula, fused=True)), _on_every_pair(functools.partial(formula, fused=False))
    )
    return activate(node, formula(node.input(0), node.input(1), fused=fused))


def _on_every_pair(formula: Binary) -> np.ndarray:
    values = tosa.const(tables.every_value(np.dtype(np.int8)))
    return formula(values.reshape(-1, 1), values).numpy()


def _power_of_two_shifts(first: Affine, second: Affine, target: Affine) -> list[int] | None:
    """How far to shift each input right, where LiteRT adds int16 without multiplying."""
    exponents = [exponent for x in (first, second, target) if (exponent := tables.power_of_two(x.scale)) is not None]
    if len(exponents) < 3 or max(exponents[:2]) != exponents[2]:
        return None
    return [min(exponents[2] - exponent, 31) for exponent in exponents[:2]]


@lowering("MUL")
def mul(node: Node) -> Tensor:
    if not is_quantized(node.output):
        return activate(node, _on_plain_numbers(node, operator.mul))
    first, second, target = _affines(node)
    product = centred(node.input(0), first.zero_point) * centred(node.input(1), second.zero_point)
    if first.dtype != target.dtype:  # two gates of an LSTM, each with 15 fraction bits
        steps = fixed_point.rounding_shift(tosa.arithmetic_right_shift(product, 15, round=True), 8)
        return activate(node, saturate(steps, target.dtype, target.zero_point))
    return activate(node, _to_output(product, np.float64(first.scale) * second.scale / target.scale, target))


@lowering("DIV")
def div(node: Node) -> Tensor:
    if not is_quantized(node.output):
        return activate(node, _on_plain_numbers(node, division.divide))
    first, second, target = _affines(node)
    a, b = centred(node.input(0), first.zero_point), checks.divisor(centred(node.input(1), second.zero_point))
    a = tosa.select(b < 0, -a, a)
    inverse, magnitude = fixed_point.reciprocal(abs(b), 31)
    headroom = tosa.clz(tosa.select(a < 0, ~a, a)) - 1
    multiplier = Multiplier.of(first.scale / (np.float64(second.scale) * target.scale))
    quotient = fixed_point.high_product(a << headroom, inverse)
    exponent = multiplier.exponent - magnitude - headroom
    # For the smallest dividends LiteRT shifts by more than 31 bits, which the processor takes modulo 32.
    product = fixed_point.high_product(quotient, multiplier.mantissa)
    wrapped = (product >> (-exponent & 31)) + tosa.cast(product >= 0, np.int32)
    steps = tosa.select(exponent < -31, wrapped, fixed_point.multiply_dynamic(quotient, multiplier.mantissa, exponent))
    return activate(node, saturate(steps, target.dtype, target.zero_point))


@lowering("SQUARED_DIFFERENCE")
def squared_difference(node: Node) -> Tensor:
    if not is_quantized(node.output):
        return _on_plain_numbers(node, lambda a, b: (a - b) ** 2)
    first, second, target = _affines(node)
    bits, common = 7 if target.dtype == np.int8 else 0, np.float64(2 * max(first.scale, second.scale))
    a, b = (
        multiply(centred(x, source.zero_point) << bits, Multiplier.of(source.scale / common))
        for x, source in zip(_operands(node), (first, second), strict=True)
    )
    return _to_output((a - b) ** 2, common * common / (4**bits * target.scale), target)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.kind == "f":
        return tosa.power(base, exponent)
    checks.expect(exponent >= 0, "an integer is raised to a negative power")
    if exponent.constant is not None and exponent.size == 1 and 0 <= exponent.constant.item() <= 16:
        return tosa.broadcast_to(base ** exponent.constant.item(), broadcast(base.shape, exponent.shape))
    bits = 8 * base.dtype.itemsize
    exponent = tosa.select(exponent >= bits, (exponent & 1) + bits - 2, exponent)  # only 0, 1 and -1 go this far
    y = tosa.const(1, base.dtype)
    for bit in range(bits.bit_length() - 1):
        y, base = tosa.select((exponent & 1 << bit) > 0, y * base, y), base * base
    return y


# LiteRT computes these on the stored numbers, whatever their quantization.
_PLAIN: dict[str, Binary] = {
    "ATAN2": real.atan2,
    "BITWISE_XOR": operator.xor,
    "FLOOR_DIV": division.floor_divide,
    "FLOOR_MOD": division.floor_modulo,
    "LOGICAL_AND": tosa.logical_and,
    "LOGICAL_OR": tosa.logical_or,
    "POW": _power,
}
_ON_SIZES = {"FLOOR_DIV": operator.floordiv, "FLOOR_MOD": operator.mod}


@lowering(*_PLAIN)
def plain_binary(node: Node) -> Tensor:
    a, b = _operands(node)
    if node.name in _ON_SIZES and is_known(a) and is_known(b) and any(isinstance(x, SizeTensor) for x in (a, b)):
        checks.divisor(b)
        return tosa.const(_ON_SIZES[node.name](lengths.contents(a), lengths.contents(b)), node.output.dtype)
    return _on_plain_numbers(node, _PLAIN[node.name])


@lowering("RIGHT_SHIFT")
def right_shift(node: Node) -> Tensor:
    last_bit = 8 * node.output.dtype.itemsize - 1
    return _on_plain_numbers(node, lambda x, bits: x >> tosa.clamp(bits, 0, last_bit))


@lowering("MAXIMUM", "MINIMUM")
def maximum_or_minimum(node: Node) -> Tensor:
    return (tosa.maximum if node.name == "MAXIMUM" else tosa.minimum)(node.input(0), node.input(1))


@lowering("ADD_N")
def add_n(node: Node) -> Tensor:
    if is_quantized(node.output):
        raise UnsupportedError("quantized tensors are not supported, as in LiteRT; use ADD")
    return stored(functools.reduce(operator.add, map(plain, node.inputs)), node.output)


_COMPARISONS: dict[str, Binary] = {
    "EQUAL": tosa.equal,
    "NOT_EQUAL": lambda a, b: ~tosa.equal(a, b),
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
}


@lowering(*_COMPARISONS)
def compare(node: Node) -> Tensor:
    a, b = node.input(0), node.input(1)
    if not (is_quantized(a.info) and is_quantized(b.info)):
        return _COMPARISONS[node.name](a, b)
    # LiteRT compares real values that it has rounded to 8 fraction bits.
    return _COMPARISONS[node.name](
        *(multiply(centred(x, x.info.zero_point) << 8, Multiplier.of(affine(x.info).scale)) for x in (a, b))
    )
