"""An axis that a call may have padded, as a kernel sees it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce

from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import Index, Value
from tosakit.compiler.cpu.codegen.views import dense_strides
from tosakit.runtime.abi.launch import PADDED_ROWS


@dataclass(frozen=True)
class PaddedAxis:
    """The signature's padding of this `number`. It has `size` rows, each `stride` elements of a stage's domain."""

    number: int
    size: int
    stride: int = 1

    def real_rows(self, frame: Frame) -> Value:
        return self.size - (frame.header + PADDED_ROWS + self.number).load()

    def has_real(self, frame: Frame, first: Index, count: int) -> Value:
        period = self.size * self.stride
        place = frame.code.index(first) % period
        return (place < self.real_rows(frame) * self.stride) | (place > period - count)


def unless_padding(
    frame: Frame, axes: Sequence[PaddedAxis], domain: Sequence[int], position: Sequence[Index], count: int
) -> AbstractContextManager[None]:
    """Its body is skipped where `count` elements from a position on the leading axes are all padding of one axis."""
    if not axes:
        return nullcontext()
    first = sum(index * stride for index, stride in zip(position, dense_strides(domain), strict=False))
    return frame.code.when(reduce(Value.__and__, (axis.has_real(frame, first, count) for axis in axes)))
