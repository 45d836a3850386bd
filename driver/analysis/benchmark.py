"""A compiled model's latency, beside its framework's."""

from __future__ import annotations

import functools
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.frameworks import Reference
from tosakit.inputs.examples import Arrays, Supplier, calls_for, supplier_of
from tosakit.inputs.sources import Source
from tosakit.pipeline.spec import Passes
from tosakit.runtime.base import host, progress
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.base.terminal import duration, table
from tosakit.runtime.executable import Entry
from tosakit.runtime.timing import interleave


@dataclass(frozen=True)
class Latency:
    """Seconds a call: the median of the rounds' medians, and their interquartile range."""

    name: str
    median: float
    spread: float
    calls: int
    threads: int


@dataclass(frozen=True)
class Benchmark:
    """`ratio` is our latency over the reference's, so below 1 is faster. TOSA and a .vmfb have no reference."""

    compiled: Latency
    reference: Latency | None
    ratio: float | None

    def __str__(self) -> str:
        rows = [
            (row.name, duration(row.median), duration(row.spread), row.calls, row.threads)
            for row in (self.compiled, self.reference)
            if row
        ]
        text = table(["Engine", "Median", "Spread", "Calls", "Threads"], rows, "<>>>>")
        if not self.reference:
            return text
        return f"{text}\n\nRatio {self.ratio:.2f}: tosakit's latency over that of {self.reference.name}."


def benchmark(
    source: Any,
    example_inputs: Any = None,
    passes: Passes = "default",
    target: str = "host",
    backend: str = "tuned",
    threads: int | None = None,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    gradients: bool = False,
    inputs: Any = None,
    seconds: float = 2.0,
) -> Benchmark:
    """Compile a model, warm it up, and time it in turns with its framework on as many threads, for about `seconds`."""
    model = Source.of(source, example_inputs, input_shapes, signature, gradients)
    entry = Recipe.of(passes, BuildOptions(target, backend, threads)).entry(model)
    return benchmark_entry(model, entry, supplier_of(inputs), threads, seconds)


def benchmark_entry(
    source: Source, entry: Entry, supplier: Supplier | None, threads: int | None, seconds: float
) -> Benchmark:
    if not 0 < seconds < math.inf:
        raise UsageError(f"the time to measure for must be a positive number of seconds, not {seconds!r}")
    [arrays] = calls_for(source, entry, supplier, 1)
    threads = host.thread_count(threads)
    engines: list[tuple[str, Callable[..., object], int]] = [("tosakit", entry, entry.threads)]
    if reference := _fastest_reference(source, arrays, threads):
        engines.append((reference.name, reference, threads))
    with progress.step("Timing"):
        timings = interleave([functools.partial(run, *arrays) for _, run, _ in engines], seconds)
    ours, *theirs = [
        Latency(name, timing.median, timing.spread, timing.calls, count)
        for (name, _, count), timing in zip(engines, timings, strict=True)
    ]
    return Benchmark(ours, theirs[0], timings[0].ratio_to(timings[1])) if theirs else Benchmark(ours, None, None)


def _fastest_reference(source: Source, arrays: Arrays, threads: int) -> Reference | None:
    if not source.frontend.reference:
        return None
    refusals = []
    for kernels in source.frontend.fast_kernels or ("",):
        try:
            reference = source.reference(kernels, threads)
            reference(*arrays)
            return reference
        except UnsupportedError as error:
            refusals.append(error)
    warnings.warn(f"only tosakit is timed: {textwrap.shorten(str(refusals[0]), 300)}", stacklevel=4)
    return None
