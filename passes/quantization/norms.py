"""Dividing by a root mean square, in int32 arithmetic: the heart of layer, RMS, group, instance and L2 norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tosakit.compiler.tosa.ops.real import is_square_root
from tosakit.passes import Op, Tensor, decline, rule, tosa
from tosakit.passes.matching import before_reshapes, made_by, other_operand, uniform_value
from tosakit.passes.quantization.grids import Grid, Quantized, in_units, onto
from tosakit.passes.quantization.layer import Layer, is_float
from tosakit.passes.quantization.polynomials import FRACTION, fitted, polynomial

_POWERS = {"tosa.reciprocal": -1.0, "tosa.rsqrt": -0.5}
_NEGLIGIBLE = 1e-6  # a lower bound on a divisor that only keeps it from zero
_ROOT_BITS = 22


class Normalize(Layer):
    """`x / sqrt(factor * sum(x * x) + epsilon)`, where the sum is over `axes` of `x` seen in `shape`."""

    can_widen = reads_either_width = True

    def __init__(
        self, ops: Sequence[Op], x: Tensor, shape: Sequence[int], axes: Sequence[int], factor: float, epsilon: float
    ) -> None:
        super().__init__(ops, [x])
        self._shape, self._axes, self._factor, self._epsilon = shape, axes, factor, epsilon

    def lower(self, inputs: Sequence[Quantized], target: Grid) -> Tensor:
        """Each row is first shifted up to 16 bits, so a quiet one keeps as many digits as a loud one."""
        count = math.prod(self._shape[axis] for axis in self._axes)
        dropped = (count - 1).bit_length() + 3  # bits of each square, so that the sum stays below 2 ** 29
        floor = math.sqrt(self._epsilon / self._factor / 2**dropped)
        unit = max(inputs[0].grid.scale, 3 * floor / 2**15)
        x = in_units(inputs[0], unit).reshape(self._shape)
        peak = tosa.maximum(tosa.reduce_max(abs(x), self._axes, keepdims=True), max(int(3 * floor / unit), 1))
        raised = tosa.clz(peak) - 16
        full, root = x << raised, tosa.const(round(floor / unit * 2**15)) << raised
        total = tosa.reduce_sum(tosa.mul(full, full, shift=dropped), self._axes, keepdims=True)
        total = tosa.maximum(total + tosa.mul(root, root, shift=30), 1)
        halves = (tosa.clz(total) - 2) >> 1
        mantissa = (total << (halves + halves)) >> 30 - FRACTION  # from a quarter to one
        inverse = polynomial(mantissa, fitted(lambda m: m**-0.5, 7, 0.25), _ROOT_BITS)
        shift = 9 + (dropped + 1) // 2
        y = tosa.mul(x << (raised + halves), inverse, shift=shift)
        return onto(y, 2 ** (shift - _ROOT_BITS - 15 - dropped / 2) / math.sqrt(self._factor), target)


def find_norm(op: Op) -> Layer | None:
    """From the product of a tensor and its inverse root."""
    if op.name != "tosa.mul":
        return None
    return _norm_of(op, *op.operands[:2]) or _norm_of(op, *op.operands[1::-1])


def _norm_of(last: Op, x: Tensor, y: Tensor) -> Layer | None:
    ops, axes, power, factor, epsilon = [last], list[int](), 1.0, 1.0, 0.0
    spread = y.shape
    while op := y.producer:
        ops.insert(0, op)
        y, *others = op.operands or [y]
        number = uniform_value(others[0]) if op.name in ("tosa.add", "tosa.mul") else None
        if op.name == "tosa.mul" and y == others[0]:
            is_same = before_reshapes(y) == before_reshapes(x) and _spreads_back(y.shape, axes, spread, x.shape)
            fits = axes and is_same and power == -0.5 and last.result.shape == x.shape
            return Normalize(ops, x, y.shape, axes, factor, epsilon) if fits else None
        if op.name == "tosa.reduce_sum" and power == -0.5:
            axes.append(op.attrs["axis"])
        elif op.name == "tosa.avg_pool2d" and op.attrs["kernel"] == y.shape[1:3] and not any(op.attrs["pad"]):
            axes, factor = [*axes, 1, 2], factor / math.prod(y.shape[1:3])
        elif axes:
            return None
        elif op.name in _POWERS or is_square_root(op):
            if factor != 1 or epsilon:
                return None
            power *= _POWERS.get(op.name, 0.5)
        elif number is not None and number > 0 and power == -0.5:
            factor, epsilon = (
                (factor * number, epsilon) if op.name == "tosa.mul" else (factor, epsilon + factor * number)
            )
        elif op.name == "tosa.tile" and all(later.name != "tosa.reshape" for later in ops):
            spread = y.shape
        elif op.name != "tosa.reshape" and not _only_guards(op):
            return None
    return None


def _only_guards(op: Op) -> bool:
    if op.name == "tosa.clamp":
        return bool(op.attrs["min_val"] <= _NEGLIGIBLE and op.attrs["max_val"] == math.inf)
    bound = uniform_value(op.operands[1]) if op.name == "tosa.maximum" else None
    return bound is not None and bound <= _NEGLIGIBLE


def _spreads_back(summed: Sequence[int], axes: Sequence[int], spread: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether broadcasting from `spread` to `shape` hands each element the sum that it went into."""
    sums = [1 if axis in axes else size for axis, size in enumerate(summed)]
    if math.prod(sums) != math.prod(spread) or any(a not in (1, b) for a, b in zip(spread, shape, strict=True)):
        return False
    rows = np.arange(math.prod(sums), dtype=np.int32)
    return np.array_equal(
        np.broadcast_to(rows.reshape(sums), summed).ravel(), np.broadcast_to(rows.reshape(spread), shape).ravel()
    )


@rule("tosa.add")
def centre_before_scaling(op: Op) -> Tensor:
    """Undo TensorFlow's spelling of a norm, whose two products are large and nearly cancel.

    x * (root * gamma) + (beta - mean * (root * gamma))  ->  (x - mean) * root * gamma + beta
    """
    terms = list(_terms(op.result, 1)) if is_float(op.result) else []
    products = [(sign, product) for sign, y in terms if (product := made_by(y, "tosa.mul"))]
    offsets = [sign * y.constant for sign, y in terms if y.constant is not None]
    if len(products) != 2 or len(terms) != 2 + len(offsets):
        return decline("it is not a sum of two products and constants")
    (sign, large), (other_sign, small) = sorted(products, key=lambda term: -_elements_read(term[1]))
    for scale in set(large.operands[:2]) & set(small.operands[:2]):
        weighted = made_by(scale, "tosa.mul")
        root, gamma = sorted(weighted.operands[:2], key=lambda y: y.constant is not None) if weighted else (scale, None)
        [(mean_sign, mean), *more] = _terms(other_operand(small, scale), other_sign)
        if made_by(root, "tosa.rsqrt") and (sign, mean_sign) == (1, -1) and not more:
            y = (other_operand(large, scale) - mean) * root
            return functools.reduce(tosa.add, offsets, y if gamma is None else y * gamma)
    return decline("its products do not share an inverse root")


def _elements_read(product: Op) -> int:
    return sum(x.size for x in product.operands[:2])


def _terms(y: Tensor, sign: int, depth: int = 3) -> Iterator[tuple[int, Tensor]]:
    op = made_by(y, "tosa.add", "tosa.sub", "tosa.negate") if depth else None
    if op is None:
        yield sign, y
    elif op.name == "tosa.negate":
        yield from _terms(op.operands[0], -sign, depth - 1)
    else:
        yield from _terms(op.operands[0], sign, depth - 1)
        yield from _terms(op.operands[1], sign if op.name == "tosa.add" else -sign, depth - 1)
