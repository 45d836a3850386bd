"""A compiled model's latency, beside its framework's."""

from __future__ import annotations

import functools
import math
import statistics
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tosakit.analysis.emulation import Emulation, emulate
from tosakit.analysis.node import InNode, wasm_at
from tosakit.building.callbacks import Callbacks
from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.frameworks import Reference
from tosakit.inputs.models.axes import Dims
from tosakit.inputs.models.examples import Arrays, Supplier, calls_for, supplier_of
from tosakit.inputs.models.sources import Source
from tosakit.measuring.timing import Timing, interleave, restarting
from tosakit.pipeline.spec import Passes
from tosakit.report import Report
from tosakit.report.document import Column, Document, Notes, Table
from tosakit.runtime.base import host, progress
from tosakit.runtime.base.errors import UnsupportedError, UsageError
from tosakit.runtime.base.terminal import duration
from tosakit.runtime.executable import Entry
from tosakit.runtime.samples import random_inputs
from tosakit.runtime.sizes import open_inputs, pick, sizes_of

_ROUNDS_IN_NODE = 10


@dataclass(frozen=True)
class Latency:
    """Seconds a call: the median of the rounds' medians, and their interquartile range."""

    name: str
    median: float
    spread: float
    calls: int
    threads: int


@dataclass(frozen=True, repr=False)
class Benchmark(Report):
    """`ratio` is our latency over the reference's, so below 1 is faster. TOSA and a .vmfb have no reference."""

    compiled: Latency
    reference: Latency | None
    ratio: float | None
    _model: str = "the model"
    _size: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if not key.startswith("_")}

    def _records(self) -> list[dict[str, Any]]:
        return [asdict(row) for row in (self.compiled, self.reference) if row]

    def _document(self) -> Document:
        columns = [Column("Engine"), Column("Median", duration), Column("Spread", duration)]
        columns += [Column("Calls", str), Column("Threads", str)]
        table = Table("Latency", columns, [list(record.values()) for record in self._records()])
        ratio = (
            [f"Ratio {self.ratio:.2f}: tosakit's latency over that of {self.reference.name}."] if self.reference else []
        )
        return Document(self._model, f"latency{self._size}", [table, Notes(ratio)])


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
    dims: Dims | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    pad: Sequence[str] | None = None,
    context: int | None = None,
    tune: float = 0.0,
    winograd: bool = True,
    callbacks: Callbacks | None = None,
) -> Benchmark | Emulation:
    """Compile a model, warm it up, and time it in turns with its framework on as many threads, for about `seconds`.

    For a Cortex-M `target`, count one call's instructions in QEMU instead.
    """
    shaping: dict[str, Any] = {"dims": dims, "sizes": sizes, "pad": pad, "context": context}
    recipe = Recipe.of(passes, BuildOptions(target, backend, threads, tune, winograd), callbacks)
    if wasm := wasm_at(source):
        is_shaped = bool(input_shapes or gradients or any(shaping.values()))
        return benchmark_in_node(wasm, recipe, signature, supplier_of(inputs), seconds, is_shaped=is_shaped)
    model = Source.of(source, example_inputs, input_shapes, signature, gradients, **shaping)
    if recipe.options.is_for_microcontroller:
        return emulate(model, recipe, supplier_of(inputs))
    return benchmark_entry(model, recipe.entry(model), supplier_of(inputs), threads, seconds)


def benchmark_in_node(
    wasm: Path, recipe: Recipe, signature: str | None, supplier: Supplier | None, seconds: float, *, is_shaped: bool
) -> Benchmark:
    """The first round is left out, since Node compiles hot code a second time."""
    _check_seconds(seconds)
    is_plain = recipe.options in (BuildOptions(), BuildOptions(threads=1)) and recipe.builtin_passes == "default"
    if is_shaped or recipe.callbacks or not is_plain:
        raise UsageError(f"{wasm} is already compiled, so its shapes, passes, kernels and threads are fixed")
    model = InNode(wasm, signature)
    choices = sizes_of(model)
    arrays = supplier(open_inputs(choices)) if supplier else random_inputs(choices[0], 0)
    with progress.step("Timing"):
        _, *rounds = (model.samples(arrays, seconds / (_ROUNDS_IN_NODE + 1)) for _ in range(_ROUNDS_IN_NODE + 1))
    timing = Timing(tuple(map(statistics.median, rounds)), sum(map(len, rounds)))
    return Benchmark(Latency("tosakit in Node", timing.median, timing.spread, timing.calls, 1), None, None, wasm.name)


def benchmark_entry(
    source: Source, entry: Entry, supplier: Supplier | None, threads: int | None, seconds: float
) -> Benchmark:
    _check_seconds(seconds)
    [arrays] = calls_for(source, entry, supplier, 1)
    size = ""
    if open_inputs(choices := sizes_of(entry)) != entry.inputs:
        shapes = {spec.name: array.shape for spec, array in zip(entry.inputs, arrays, strict=True)}
        pick(choices, tuple(shapes.values()))
        size = " at " + ", ".join(f"{name}{list(shape)}" for name, shape in shapes.items())
        source = source.at(shapes)
    threads = host.thread_count(threads)
    engines: list[tuple[str, Callable[..., object], int]] = [("tosakit", entry, getattr(entry, "threads", threads))]
    if reference := _fastest_reference(source, arrays, threads):
        engines.append((reference.name, reference, threads))
    runs = [restarting(run, getattr(run, "reset", lambda: None)) for _, run, _ in engines]
    with progress.step("Timing"):
        timings = interleave([functools.partial(run, *arrays) for run in runs], seconds)
    ours, *theirs = [
        Latency(name, timing.median, timing.spread, timing.calls, count)
        for (name, _, count), timing in zip(engines, timings, strict=True)
    ]
    if not theirs:
        return Benchmark(ours, None, None, source.name, size)
    return Benchmark(ours, theirs[0], timings[0].ratio_to(timings[1]), source.name, size)


def _check_seconds(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise UsageError(f"the time to measure for must be a positive number of seconds, not {seconds!r}")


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
