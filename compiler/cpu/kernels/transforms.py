"""The three transforms of Winograd's F(m, 3) along one axis, in floats and in integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cpu.codegen.value import Value
from tosakit.compiler.cpu.kernels.weights import Weights
from tosakit.compiler.tosa.core.types import Array


@dataclass(frozen=True)
class Transform:
    """`size` outputs come from `size + 2` products. This one interpolates at 0, 1, -1 and infinity."""

    size = 2

    @property
    def filter_matrix(self) -> Array:
        return _lagrange(1.0)

    def inputs(self, d: Sequence[Value]) -> list[Value]:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]

    def outputs(self, m: Sequence[Value]) -> list[Value]:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]

    def conclude(self, y: Value) -> Value:
        """From what `outputs` gives along both axes to the convolution's sum."""
        return y

    def suits(self, weights: Weights) -> bool:
        return weights.is_float


class FloatFour(Transform):
    """Points near 1 keep the transforms well conditioned: these err less than 1 and 2, and are exact in binary."""

    size = 4
    _POINTS = 0.625, 1.5

    @property
    def filter_matrix(self) -> Array:
        return _lagrange(*self._POINTS)

    def inputs(self, d: Sequence[Value]) -> list[Value]:
        p, q = self._POINTS

        def outer(low: Value, middle: Value, high: Value) -> Value:
            return low.multiply_add((p * q) ** 2, middle.multiply_add(-(p * p + q * q), high))

        def pair(point: float, other: float) -> list[Value]:
            even, odd = d[2].multiply_add(-other * other, d[4]), d[1].multiply_add(-other * other, d[3])
            return [odd.multiply_add(point, even), odd.multiply_add(-point, even)]

        return [outer(d[0], d[2], d[4]), *pair(p, q), *pair(q, p), outer(d[1], d[3], d[5])]

    def outputs(self, m: Sequence[Value]) -> list[Value]:
        p, q = self._POINTS
        even_p, odd_p, even_q, odd_q = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
        return [
            m[0] + even_p + even_q,
            odd_p.multiply_add(p, odd_q * q),
            even_p.multiply_add(p**2, even_q * q**2),
            odd_p.multiply_add(p**3, odd_q.multiply_add(q**3, m[5])),
        ]


class IntegerTwo(Transform):
    """With the filter's fractions scaled away, both sides fit int16, and the result is a multiple of the exact sum.

    The int32 sums may wrap on the way. Multiplying by an inverse undoes the odd part of that multiple, and a shift
    the rest, which is exact while the sum fits the bits that the shift leaves.
    """

    _ODD, _SHIFT = 1, 2

    @property
    def filter_matrix(self) -> Array:
        return np.rint(2 * _lagrange(1.0)).astype(np.int16)

    def conclude(self, y: Value) -> Value:
        return (y * pow(self._ODD, -1, 1 << 32) if self._ODD > 1 else y) >> self._SHIFT

    def suits(self, weights: Weights) -> bool:
        if weights.is_float:
            return False
        growth = int(np.abs(self.filter_matrix).sum(1).max()) ** 2
        return growth * max(map(abs, weights.extremes)) < 1 << 15 and weights.largest_sum < 1 << (31 - self._SHIFT)


class IntegerFour(IntegerTwo):
    """At 0, 1, -1, 2, -2 and infinity. The inputs grow a hundredfold, and the sums by 24 along each axis."""

    size = 4
    _ODD, _SHIFT = 9, 6

    @property
    def filter_matrix(self) -> Array:
        # Twice the last row would overflow, so `outputs` doubles its product.
        return np.rint(_lagrange(1.0, 2.0) * [*[[24]] * 5, [12]]).astype(np.int16)

    def inputs(self, d: Sequence[Value]) -> list[Value]:
        even_1, odd_1, even_2, odd_2 = d[4] - d[2] * 4, d[3] - d[1] * 4, d[4] - d[2], d[3] - d[1]
        first, last = (d[0] - d[2]) * 4 + even_2, d[5] - d[3] - odd_2 * 4
        return [first, even_1 + odd_1, even_1 - odd_1, even_2 + odd_2 * 2, even_2 - odd_2 * 2, last]

    def outputs(self, m: Sequence[Value]) -> list[Value]:
        even_1, odd_1, even_2, odd_2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
        return [m[0] + even_1 + even_2, odd_1 + odd_2 * 2, even_1 + even_2 * 4, odd_1 + (odd_2 * 4 + m[5]) * 2]


TRANSFORMS = Transform(), FloatFour(), IntegerTwo(), IntegerFour()


def _lagrange(*pairs: float) -> Array:
    """The filter's transform for the points 0, plus and minus each of `pairs`, and infinity."""
    points = [0.0, *(sign * point for point in pairs for sign in (1, -1))]
    scales = [np.prod([point - other for other in points if other != point]) for point in points]
    rows = [np.array([1, point, point**2]) / scale for point, scale in zip(points, scales, strict=True)]
    return np.array([*rows, [0, 0, 1]])
