"""This machine's peak arithmetic rates and bandwidths, measured with kernels that do nothing else."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tosakit.compiler.cost import probes
from tosakit.compiler.cost.rows import Row
from tosakit.report.document import Point, Roofline
from tosakit.report.rows import layers_of
from tosakit.runtime.base import progress


@dataclass(frozen=True)
class Peaks:
    """The best rates seen. `bytes_per_second` is keyed by the size of the data that was read over and over."""

    flops_per_second: float
    integer_ops_per_second: float
    bytes_per_second: dict[int, float]

    def least_seconds(self, row: Row, *, integer: bool = False, times: int = 1) -> float:
        """The roofline: what the row would take at the peak rate, or at the bandwidth of the cache that it fits."""
        moved = row.bytes_read + row.bytes_written
        fitting = [size for size in self.bytes_per_second if size <= moved / max(times, 1)]
        bandwidth = self.bytes_per_second[max(fitting, default=min(self.bytes_per_second))]
        peak = self.integer_ops_per_second if integer else self.flops_per_second
        return float(max((row.flops or 0) / peak, moved / bandwidth))


@functools.cache
def measure_peaks(threads: int) -> Peaks:
    with progress.step("Measuring this machine's peaks"):
        floats, integers = (probes.operations_per_second(np.dtype(name), threads) for name in ("float32", "int8"))
        return Peaks(floats, integers, probes.bytes_per_second(threads))


def roofline_chart(
    title: str, series: Mapping[str, Sequence[tuple[Row, float]]], peaks: Peaks, *, integer: bool = False
) -> Roofline:
    """A point for each row that has both arithmetic and traffic, from the seconds beside it."""
    points = {
        name: [
            Point(layers_of(row) or row.op, row.intensity, row.flops / s, s) for row, s in rows if row.intensity and s
        ]
        for name, rows in series.items()
    }
    ceilings = {"float32": peaks.flops_per_second} | ({"int8": peaks.integer_ops_per_second} if integer else {})
    slopes = {"cache": max(peaks.bytes_per_second.values()), "memory": min(peaks.bytes_per_second.values())}
    return Roofline(title, points, ceilings, slopes)
