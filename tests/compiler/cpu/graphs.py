"""Seeded random TOSA graphs of views, formulas and reductions, where fusion has the most room to go wrong."""

import math
import random

import numpy as np

from tosakit.compiler import tosa

SIZES = (1, 1, 2, 3, 4, 5, 8, 9, 16, 19)
_MOST_ELEMENTS = 40_000


class RandomGraph:
    """Call it with tensors to build. Integers and small whole floats keep every result exact."""

    def __init__(self, dtype, seed, steps):
        self.dtype, self.steps, self.random = dtype, steps, random.Random(f"{dtype} {seed}")
        self.inputs = [self._array(self.random.choices(SIZES, k=self.random.randint(1, 4))) for _ in range(3)]

    def __call__(self, *tensors):
        self.values = list(tensors)
        steps = [self.transpose, self.reshape, self.slice, self.reverse, self.tile, self.pad, self.concat]
        steps += [self.binary, self.binary, self.select, self.reduce, self.centre, self.argmax, self.take, self.matmul]
        for _ in range(self.steps):
            y = self.random.choice(steps)(self.random.choice(self.values[-4:]))
            if y.size <= _MOST_ELEMENTS and y not in self.values:
                self.values.append(y)
        return [y for y in self.values[len(tensors) :] if not y.users or self.random.random() < 0.1]

    def transpose(self, x):
        return tosa.transpose(x, self.random.sample(range(x.rank), x.rank))

    def reshape(self, x):
        shape, left = [], x.size
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in range(1, min(left, 40) + 1) if left % n == 0]))
            left //= shape[-1]
        return x.reshape(*shape, left)

    def slice(self, x):
        start = [self.random.choice((0, self.random.randrange(n))) for n in x.shape]
        return tosa.slice(
            x, start, [max(n - s - self.random.randint(0, 1), 1) for n, s in zip(x.shape, start, strict=True)]
        )

    def reverse(self, x):
        return tosa.reverse(x, self._axis(x))

    def tile(self, x):
        axis = self._axis(x)
        return tosa.tile(x, [self.random.randint(2, 5) if i == axis else 1 for i in range(x.rank)])

    def pad(self, x):
        return tosa.pad(x, [self.random.choices((0, 0, 1, 3), k=2) for _ in x.shape], self.random.randint(-2, 2))

    def concat(self, x):
        parts = [x, self.binary(x), self.random.choice([x, tosa.const(self._array(x.shape))])]
        return tosa.concat(self.random.sample(parts, self.random.randint(2, 3)), self._axis(x))

    def binary(self, x):
        op = self.random.choice((tosa.add, tosa.sub, tosa.mul, tosa.maximum, tosa.minimum))
        return self._bounded(op(*self.random.sample([x, self._partner(x)], 2)))

    def select(self, x):
        return tosa.select(x > self._partner(x), -x, self._partner(x))

    def reduce(self, x):
        op = self.random.choice((tosa.reduce_sum, tosa.reduce_max, tosa.reduce_min))
        axes = self.random.sample(range(x.rank), self.random.randint(1, min(x.rank, 2)))
        return self._bounded(op(x, axes, keepdims=len(axes) == x.rank or self.random.random() < 0.7))

    def centre(self, x):
        """The shape of a softmax or a layer norm."""
        axis = self.random.choice((x.rank - 1, self._axis(x)))
        shifted = x - tosa.reduce_max(x, axis, keepdims=True)
        return self._bounded(shifted * 3 - tosa.reduce_sum(shifted, axis, keepdims=True))

    def argmax(self, x):
        return self._bounded(tosa.cast(tosa.argmax(tosa.expand_dims(x, 0), self._axis(x) + 1), self.dtype))

    def take(self, x):
        axis = self._axis(x)
        positions = tosa.cast(tosa.abs(self.random.choice(self.values).reshape(-1)[:7]), np.int32)
        return tosa.take(x, tosa.minimum(positions, x.shape[axis] - 1), axis)

    def matmul(self, x):
        if x.rank < 2:
            return x
        shape = (*x.shape[: -2 if self.random.random() < 0.5 else 0], x.shape[-1], self.random.choice(SIZES))
        other = tosa.move_axis(self.binary(x), -1, -2) if self.random.random() < 0.6 else tosa.const(self._array(shape))
        narrow = np.float32 if self.dtype == "float32" else np.int8
        return self._bounded(tosa.matmul(tosa.cast(x, narrow), tosa.cast(other, narrow)))

    def _partner(self, x):
        """Something that broadcasts to `x`: an earlier value where one does."""
        fitting = [y for y in self.values if y != x and y.rank <= x.rank and _broadcasts(y.shape, x.shape)]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return tosa.const(self._array([self.random.choice((1, n)) for n in x.shape]))

    def _bounded(self, x):
        return tosa.minimum(tosa.maximum(x, -60), 60)

    def _axis(self, x):
        return self.random.randrange(x.rank)

    def _array(self, shape):
        return np.reshape(self.random.choices(range(-9, 10), k=math.prod(shape)), shape).astype(self.dtype)


def _broadcasts(shape, target):
    return all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))
