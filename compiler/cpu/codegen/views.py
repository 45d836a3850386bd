"""Strided views, through which kernels read reshapes, transposes, slices and broadcasts in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.traits import ALIASES
from tosakit.compiler.tosa.core.types import Array, DType, Shape


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """Element `i` is `base.flat[offset + sum(i * strides)]`."""

    base: Tensor
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def whole(cls, tensor: Tensor) -> View:
        return cls(tensor, tensor.shape, dense_strides(tensor.shape))

    @classmethod
    def dense(cls, tensor: Tensor) -> View:
        """Looks through reshapes alone, so it is contiguous."""
        base = tensor
        while (op := base.producer) and op.name in ALIASES:
            base = op.operands[0]
        return cls(base, tensor.shape, dense_strides(tensor.shape))

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        """Looks through as much data movement as strides can express."""
        chain = []
        while (op := tensor.producer) and is_view(op):
            chain.append(op)
            tensor = op.operands[0]
        view = cls.whole(tensor)
        for op in reversed(chain):
            view = view._after(op)
        return view

    @classmethod
    def channels_last(cls, tensor: Tensor) -> View:
        """A view whose last axis is contiguous, which vector loads want."""
        view = cls.of(tensor)
        return view if view.strides[-1] == 1 or view.shape[-1] == 1 else cls.dense(tensor)

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it shows all of its base, in order."""
        flat = self.reshape((self.size,))
        return self.size == self.base.size and flat is not None and (self.size == 1 or flat.strides == (1,))

    @property
    def constant(self) -> Array | None:
        """The elements, without a copy, if they are known at compile time."""
        data = self.base.constant
        if data is None:
            return None
        if not any(data.strides):
            return np.broadcast_to(data[(0,) * data.ndim], self.shape)
        strides = [stride * data.itemsize for stride in self.strides]
        return as_strided(data.reshape(-1)[self.offset :], self.shape, strides, writeable=False)

    def broadcast_to(self, shape: Sequence[int]) -> View:
        missing = len(shape) - len(self.shape)
        strides = (0,) * missing + tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=strides)

    def transpose(self, perms: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[i] for i in perms), strides=tuple(self.strides[i] for i in perms))

    def slice(self, start: Sequence[int], size: Sequence[int]) -> View:
        skipped = sum(first * stride for first, stride in zip(start, self.strides, strict=True))
        return replace(self, shape=tuple(size), offset=self.offset + skipped)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """None when that would need a copy."""
        runs: list[list[int]] = []  # stretches of axes that act as one, innermost first, as [size, stride]
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and size > 1 and stride == runs[-1][0] * runs[-1][1]:
                runs[-1][0] *= size
            elif size > 1:
                runs.append([size, stride])
        strides = []
        for size in reversed(shape):
            if size == 1:
                strides.append(runs[0][1] if runs else 0)
                continue
            if not runs or runs[0][0] % size:
                return None
            strides.append(runs[0][1])
            runs[0] = [runs[0][0] // size, runs[0][1] * size]
            if runs[0][0] == 1:
                runs.pop(0)
        return None if runs else replace(self, shape=tuple(shape), strides=tuple(strides[::-1]))

    def _after(self, op: Op) -> View:
        shape = op.result.shape
        if op.name in ALIASES:
            return self.reshape(shape) or View.dense(op.result)
        if op.name == "tosa.transpose":
            return self.transpose(op.attrs["perms"])
        if op.name == "tosa.slice":
            return self.slice(op.operands[1].numpy().tolist(), shape)
        if op.name == "tosa.tile":
            return self.broadcast_to(shape)
        axis = op.attrs["axis"]
        strides = tuple(-stride if i == axis else stride for i, stride in enumerate(self.strides))
        return replace(self, strides=strides, offset=self.offset + (shape[axis] - 1) * self.strides[axis])


def is_view(op: Op) -> bool:
    if op.name == "tosa.tile":
        return all(size in (1, tiled) for size, tiled in zip(op.operands[0].shape, op.result.shape, strict=True))
    if op.name == "tosa.slice":
        return op.operands[1].constant is not None
    return op.name in (*ALIASES, "tosa.transpose", "tosa.reverse")
