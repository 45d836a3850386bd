"""Where a compiled model's time goes: each dispatch's measured time beside its cost and the machine's roofline."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tosakit.analysis.benchmark import Benchmark
from tosakit.analysis.dispatches import compiled_program
from tosakit.analysis.roofline import Peaks, measure_peaks, roofline_chart
from tosakit.building.compile import Recipe
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.cost.program import DispatchRow, Program, Step
from tosakit.compiler.cost.rows import total
from tosakit.compiler.cost.timeline import seconds_by_step
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.types import Array
from tosakit.inputs.models.examples import calls_for, supplier_of
from tosakit.inputs.models.sources import Source
from tosakit.measuring import profiler
from tosakit.pipeline.ir_text import diff_lines, without_weights
from tosakit.pipeline.spec import Passes
from tosakit.report import Report, graph, setting, units
from tosakit.report import rows as show
from tosakit.report.document import Bars, Block, Column, Diff, Document, Fact, Notes, Summary, Table
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.executable import Executable, manifest_of
from tosakit.runtime.sizes import pick, sizes_of

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 1.0, 12, 200
_MOST_DIFF_LINES = 3000
_NOTABLE_OVERHEAD = 0.15


@dataclass(frozen=True)
class TimedRow(DispatchRow):
    """A dispatch, a fill or a copy. `roofline_share` is the least time that the roofline allows, over `seconds`."""

    seconds: float
    roofline_share: float | None

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.seconds if self.flops is not None and self.seconds else None

    @property
    def bytes_per_second(self) -> float | None:
        return (self.bytes_read + self.bytes_written) / self.seconds if self.seconds else None


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """`seconds` is a whole call, and the rows are in launch order. Times are means over the fastest calls."""

    model: str
    threads: int
    seconds: float
    rows: tuple[TimedRow, ...]
    peaks: Peaks
    _program: Program
    _diff: Diff
    _setting: Sequence[str]
    _facts: Sequence[Fact] = ()
    _graphs: Sequence[Block] = ()

    def to_dict(self) -> dict[str, Any]:
        rates = ("flops_per_second", "bytes_per_second")
        records = [show.record(row) | {name: getattr(row, name) for name in rates} for row in self.rows]
        head = {"model": self.model, "threads": self.threads, "seconds": self.seconds}
        return head | {"peaks": asdict(self.peaks), "rows": records}

    def _document(self) -> Document:
        whole, tally, spent = total(self.rows), self._program.tally, sum(row.seconds for row in self.rows)
        rate = f"{units.flop_rate(whole.flops / self.seconds)} over the call" if whole.flops else ""
        facts = [
            *self._facts,
            Fact("Profiled call", units.duration(self.seconds), f"{units.percent(spent / self.seconds)} in dispatches"),
            Fact("FLOPs", show.FLOPS.show(whole.flops), rate),
            Fact(
                "Kernels",
                str(self._program.kernels),
                f"{units.size(whole.bytes_read + whole.bytes_written)} moved",
            ),
            Fact(
                "Memory", units.size(tally.peak_activation_bytes), f"and {units.size(tally.parameter_bytes)} of weights"
            ),
        ]
        notes = Notes([*assumptions(self), *tally.assumptions], "Assumptions")
        blocks = [Summary(facts), *charts({self.model: self}), dispatch_table("Dispatches", self), notes, self._diff]
        subtitle = f"time by dispatch, on {units.counted(self.threads, 'thread')}"
        return Document(self.model, subtitle, blocks, self._setting)

    def _page(self) -> Document:
        document = self._document()
        return replace(document, blocks=[*document.blocks[:-2], *self._graphs, *document.blocks[-2:]])


@dataclass(frozen=True)
class Build:
    """A model at each stage of one compilation, which took `seconds` from the imported module on."""

    imported: Module
    optimized: Module
    recipe: Recipe
    executable: Executable
    program: Program
    seconds: float

    @classmethod
    def of(cls, imported: Module, recipe: Recipe) -> Build:
        started = time.perf_counter()
        optimized = recipe.optimize(imported)
        recipe = replace(recipe, optimize=lambda module: module, builtin_passes=None)
        executable = recipe.build(Source.of(optimized))
        seconds = time.perf_counter() - started
        return cls(imported, optimized, recipe, executable, compiled_program(optimized, recipe.options), seconds)

    @property
    def is_on_cpu(self) -> bool:
        return manifest_of(self.executable).device == "cpu"


def profile(
    source: Any,
    example_inputs: Any = None,
    passes: Passes = "default",
    target: str = "host",
    backend: str = "tuned",
    threads: int | None = None,
    *,
    inputs: Any = None,
) -> Profile:
    """Compile a model for the CPU and time each of its dispatches, on `inputs` or on seeded random data."""
    model = Source.of(source, example_inputs)
    build = Build.of(model.load(), Recipe.of(passes, BuildOptions(target, backend, threads)))
    [arrays] = calls_for(model, build.executable, supplier_of(inputs), 1)
    return profile_build(model.name, build, arrays)


def profile_build(name: str, build: Build, arrays: Sequence[Array]) -> Profile:
    if not build.is_on_cpu:
        raise UsageError("only a CPU can be profiled; use --target host")
    executable, program = build.executable, build.program
    choices = sizes_of(executable)
    if pick(choices, tuple(array.shape for array in arrays)).signature != choices[0]:
        raise UsageError("a profile is of a module's first size; list the size of these inputs first")
    executable.reset()
    started = time.perf_counter()
    executable(*arrays)
    calls = min(max(round(_SECONDS / (time.perf_counter() - started)), _FEWEST_CALLS), _MOST_CALLS)
    peaks = measure_peaks(executable.threads)
    with progress.step("Profiling"):
        measure = _time_phases if manifest_of(executable).kernels else _time_dispatches
        latency, seconds = measure(executable, arrays, calls, program.steps)

    def timed(step: Step, spent: float) -> TimedRow:
        least = peaks.least_seconds(step.row, integer=step.is_integer, times=step.times)
        share = least / spent if spent and step.row.flops is not None else None
        return TimedRow(**vars(step.row), seconds=spent, roofline_share=share)

    rows = tuple(map(timed, program.steps, seconds))
    diff = ir_diff("What the passes changed in the IR", build.imported, build.optimized)
    result = Profile(name, executable.threads, latency, rows, peaks, program, diff, setting.of_executable(executable))
    shaded = graph.by_amount("by time", build.optimized, _seconds_by_layer(result), units.duration)
    states = graph.nodes_of(build.imported), graph.nodes_of(build.optimized)
    changed = graph.changes("", {"before and after the passes": states})
    return replace(result, _graphs=[graph.Graphs("Graph", {**shaded.views, **changed.views})])


def _time_phases(
    executable: Executable, arrays: Sequence[Array], calls: int, steps: Sequence[Step]
) -> tuple[float, list[float]]:
    """What is left to IREE gets the time that our kernels did not take."""
    latency, phases = profiler.time_phases(executable, arrays, calls=calls)
    return latency, [max(latency - sum(phases), 0) if step.phase is None else phases[step.phase] for step in steps]


def _time_dispatches(
    executable: Executable, arrays: Sequence[Array], calls: int, steps: Sequence[Step]
) -> tuple[float, list[float]]:
    trace = profiler.trace(executable, arrays, calls=calls).quietest()
    seconds = seconds_by_step(steps, len(trace.calls), trace.durations, trace.waits, profiler.END)
    return statistics.fmean(trace.calls), seconds


def with_latencies(profile: Profile, benchmark: Benchmark) -> Profile:
    """The same profile, headed by a benchmark's figures."""
    facts = [
        Fact(f"Latency in {row.name}", units.duration(row.median), f"spread {units.duration(row.spread)}")
        for row in (benchmark.compiled, benchmark.reference)
        if row
    ]
    if benchmark.ratio is not None:
        facts[0] = replace(facts[0], detail=f"{facts[0].detail}, ratio {benchmark.ratio:.2f}")
    return replace(profile, _facts=facts)


def ir_diff(title: str, before: Module, after: Module) -> Diff:
    lines = list(diff_lines(without_weights(before), without_weights(after)))
    left_out = len(lines) - _MOST_DIFF_LINES
    return Diff(title, lines[:_MOST_DIFF_LINES] + [f"@@ and {left_out} more lines @@"] * (left_out > 0))


def charts(profiles: Mapping[str, Profile]) -> list[Block]:
    timed = {name: [(row, row.seconds) for row in profile.rows] for name, profile in profiles.items()}
    peaks = max((profile.peaks for profile in profiles.values()), key=lambda peaks: peaks.flops_per_second)
    steps = (step for profile in profiles.values() for step in profile._program.steps)
    integer = any(step.is_integer and step.row.multiply_adds for step in steps)
    by_layer = {name: _seconds_by_layer(profile) for name, profile in profiles.items()}
    return [roofline_chart("Roofline", timed, peaks, integer=integer), Bars("Time by layer", by_layer, units.duration)]


def _seconds_by_layer(profile: Profile) -> dict[str, float]:
    return show.sum_by_layer(
        (replace(row, layer=layer), share * row.seconds)
        for row, step in zip(profile.rows, profile._program.steps, strict=True)
        for layer, share in (step.shares or {"": 1}).items()
    )


def dispatch_table(title: str, profile: Profile, *, details: bool = False) -> Table:
    """The slowest first."""
    columns = [Column("layer"), Column("dispatch"), Column("time", units.duration), Column("share", units.percent)]
    columns += [show.FLOPS, Column("bytes", units.size), Column("GFLOP/s", _giga), Column("GB/s", _giga)]
    columns += [Column("of roofline", units.percent), Column("output")]
    spent = sum(row.seconds for row in profile.rows)

    def cells(row: TimedRow) -> list[Any]:
        timing = [row.seconds, row.seconds / spent if spent else None]
        rates = [row.flops_per_second, row.bytes_per_second, row.roofline_share, row.output]
        return [show.layers_of(row), row.op, *timing, row.flops, row.bytes_read + row.bytes_written, *rates]

    least = sum(row.seconds * (row.roofline_share or 0) for row in profile.rows)
    whole = TimedRow(
        **vars(total(profile.rows, "total")), seconds=spent, roofline_share=least / spent if spent else None
    )
    slowest_first = sorted(profile.rows, key=lambda row: -row.seconds)
    return Table(title, columns, list(map(cells, slowest_first)), cells(whole), details=details)


def assumptions(profile: Profile) -> Iterator[str]:
    peaks = profile.peaks
    rates = f"{units.flop_rate(peaks.flops_per_second)} in float32, {_giga(peaks.integer_ops_per_second)} GOP/s in int8"
    reads = (f"{units.size_rate(rate)} from {units.size(size)}" for size, rate in peaks.bytes_per_second.items())
    yield f"Measured peaks: {rates}; reading {', '.join(reads)}."
    if (rest := profile.seconds - sum(row.seconds for row in profile.rows)) > _NOTABLE_OVERHEAD * profile.seconds:
        yield (
            f"{units.duration(rest)} of the call is in no row. It is the runtime's own work: checking inputs, "
            "providing buffers, starting dispatches, and recording these times."
        )
    if any((row.roofline_share or 0) > 1 for row in profile.rows):
        yield (
            "A share of the roofline above 100% means that the kernel does less than is counted: Winograd's method "
            "needs fewer multiplications, or its data was in a faster cache than its size suggests."
        )
    if any(len(row.layers) > 1 for row in profile.rows):
        yield "A dispatch marked +N works for N more layers. Time by layer divides its time by their FLOPs."


def _giga(per_second: float) -> str:
    return units.number(per_second / 1e9)
