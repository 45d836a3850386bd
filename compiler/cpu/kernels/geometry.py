"""The geometry of a sliding window."""

from __future__ import annotations

from dataclasses import dataclass

from tosakit.compiler.cpu.codegen.value import Index
from tosakit.compiler.tosa import Op


@dataclass(frozen=True)
class Axis:
    """One spatial axis: `size` inputs give `outputs` outputs."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def source(self, output: Index, tap: Index = 0) -> Index:
        return output * self.stride + tap * self.dilation - self.before

    def reach(self, output: int) -> tuple[int, int]:
        first = output * self.stride - self.before
        return first, first + (self.taps - 1) * self.dilation

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.reach(self.outputs - 1)[1] >= self.size

    @property
    def is_pointwise(self) -> bool:
        return self.taps == 1 and self.size == self.outputs and not self.is_padded


def window_axes(op: Op, kernel: tuple[int, ...]) -> tuple[Axis, Axis]:
    attrs, source, result = op.attrs, op.operands[0].shape, op.result.shape
    dilation = attrs.get("dilation", (1, 1))
    y, x = (
        Axis(source[i + 1], result[i + 1], kernel[i], attrs["stride"][i], dilation[i], attrs["pad"][2 * i])
        for i in (0, 1)
    )
    return y, x
