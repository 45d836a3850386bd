"""This machine's peak arithmetic rates and bandwidths, measured with kernels that do nothing else."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from tosakit.compiler.backend import compile_module
from tosakit.compiler.cost import probes
from tosakit.compiler.cost.rows import Row
from tosakit.compiler.tosa.core.module import Module, new_context
from tosakit.measuring import profiler
from tosakit.report.document import Point, Roofline
from tosakit.report.rows import layers_of
from tosakit.runtime.base import host, progress
from tosakit.runtime.executable import Executable

_CALLS = 8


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
        features = {name for name, present in host.features().items() if present}
        text, work = probes.probe_module(features, threads)
        vmfb = compile_module(Module(ir.Module.parse(text, new_context())), backend="iree")
        seed = np.ones(probes.seed_shape(threads), np.float32)
        durations = profiler.trace(Executable(vmfb), [seed], threads=threads, calls=_CALLS).durations
    rates = {name: amount / min(durations[name]) for name, amount in work.items()}
    bandwidths = {size: rates[f"read_{size}"] for size in probes.read_sizes(threads)}
    return Peaks(rates["float"], rates["integer"], bandwidths)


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
