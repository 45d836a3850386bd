"""An axis of which a call uses only the first rows, as a kernel sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce

from tosakit.compiler.cpu.codegen.expression import reshaped
from tosakit.compiler.cpu.codegen.frame import Frame
from tosakit.compiler.cpu.codegen.value import I32, Index, Value
from tosakit.compiler.cpu.codegen.views import View, dense_strides
from tosakit.compiler.tosa import Op, Tensor


@dataclass(frozen=True)
class PaddedAxis:
    """`size` rows of `stride` elements each, over and over. `length` holds how many of them are real."""

    length: View
    size: int
    stride: int

    def real_rows(self, frame: Frame) -> Value:
        """The first row always counts, so what reads only that one needs no length."""
        return frame.code.index(frame.load(self.length, (0,), 1)).at_least(1).at_most(self.size)

    def has_real(self, frame: Frame, first: Index, count: int) -> Value:
        period = self.size * self.stride
        place = frame.code.index(first) % period
        return (place < self.real_rows(frame) * self.stride) | (place > period - count)


def length_behind(mask: Tensor) -> View | None:
    """The `length` of a mask that is `length > arange(n)`, as `lengths.masked` builds it."""
    match View.dense(mask).base.producer:
        case Op("tosa.greater", [length, positions]) if length.size == 1 and length.dtype == I32:
            if (counting := View.of(positions).constant) is not None and (counting.ravel() == range(mask.size)).all():
                return reshaped(View.of(length), (1,))
    return None


def unless_padding(
    frame: Frame, axes: Sequence[PaddedAxis], domain: Sequence[int], position: Sequence[Index], count: int
) -> AbstractContextManager[None]:
    """Its body is skipped where `count` elements from a position on the leading axes are all padding of one axis."""
    if not (axes := [axis for axis in axes if count <= (axis.size - 1) * axis.stride]):
        return nullcontext()
    first = sum(index * stride for index, stride in zip(position, dense_strides(domain), strict=False))
    return frame.code.when(reduce(Value.__and__, (axis.has_real(frame, first, count) for axis in axes)))


def real_end(frame: Frame, axes: Sequence[PaddedAxis], domain: Sequence[int], outer: Sequence[Index]) -> Index:
    """How far a loop over the axis after those of `outer` has to go."""
    size, stride = domain[len(outer)], dense_strides(domain)[len(outer)]
    first = sum(index * step for index, step in zip(outer, dense_strides(domain), strict=False))
    end: Index = size
    for axis in axes:
        if (axis.size, axis.stride) == (size, stride):
            end = axis.real_rows(frame).at_most(end)
        elif axis.stride % (size * stride) == 0:
            end = axis.has_real(frame, first, size * stride).select(frame.code.index(end), 0)
    return end


def real_among(
    frame: Frame, axes: Sequence[PaddedAxis], domain: Sequence[int], outer: Sequence[Index], span: tuple[Index, Index]
) -> Iterator[Index]:
    """A loop over a span of the axis after those of `outer`, without the padding."""
    for row in frame.code.loop(*span):
        with unless_padding(frame, axes, domain, (*outer, row), dense_strides(domain)[len(outer)]):
            yield row


class RealRows:
    """Those of `total` rows, each `width` elements, that are padding along none of the axes."""

    def __init__(self, frame: Frame, axes: Sequence[PaddedAxis], total: int, width: int) -> None:
        self._digits: list[tuple[Index, int]] = []  # a count and a step, from the innermost
        covered = 1
        for axis in whole_rows(axes, total, width):
            step = axis.stride // width
            self._digits += [(step // covered, covered), (axis.real_rows(frame), step)]
            covered = step * axis.size
        self._digits.append((total // covered, covered))
        self.count = frame.code.index(1)
        for count, _ in self._digits:
            self.count *= count

    def __getitem__(self, number: Value) -> Index:
        row: Index = 0
        for count, step in self._digits:
            if not isinstance(count, int) or count > 1:
                row, number = number % count * step + row, number // count
        return row


def whole_rows(axes: Sequence[PaddedAxis], total: int, width: int) -> list[PaddedAxis]:
    """The axes that hide whole rows and lie one inside another, from the innermost."""
    nested, covered = [], width
    for axis in sorted(axes, key=lambda axis: axis.stride):
        if axis.stride % covered == 0 and total * width % (axis.stride * axis.size) == 0:
            nested.append(axis)
            covered = axis.stride * axis.size
    return nested
