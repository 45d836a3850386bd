"""What a model costs: FLOPs, bytes and memory, without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from tosakit.analysis.cost_decoding import count_decoding
from tosakit.analysis.cost_formulas import Dimensions, Dims, count_as_formulas
from tosakit.analysis.cost_sizes import notes_on_sizes
from tosakit.analysis.device_cost import DeviceCost, device_cost
from tosakit.analysis.dispatches import compiled_program
from tosakit.analysis.memory_cost import MemoryCost, memory_cost
from tosakit.building.legalize import steps_of
from tosakit.compiler.backend import BuildOptions
from tosakit.compiler.cost import rows
from tosakit.compiler.cost.device import Device, DeviceLike
from tosakit.compiler.cost.rows import Row, Tally
from tosakit.compiler.cost.traffic import Precision, Width
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.sources import Source
from tosakit.passes.engine.catalog import Catalog
from tosakit.pipeline.optimize import optimize
from tosakit.pipeline.spec import Passes, resolve
from tosakit.report import Report
from tosakit.report import rows as show
from tosakit.report.document import Bars, Block, Column, Document, Fact, Notes, Summary, Table
from tosakit.runtime.base import host
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_COUNTERS = {"source": rows.by_source, "layer": rows.by_layer, "op": rows.by_op}
_HEADINGS = {"source": "source op", "layer": "layer", "op": "TOSA op", "dispatch": "dispatch"}


@dataclass(frozen=True, repr=False)
class Cost(Report):
    """The cost of one call. The rows add up to the totals. With named dimensions, each count is a SymPy formula."""

    model: str
    by: str
    rows: tuple[Row, ...]
    flops: Any
    multiply_adds: Any
    weight_bytes_read: Any
    activation_bytes_read: Any
    bytes_read: Any
    bytes_written: Any
    intensity: Any
    parameter_bytes: Any
    peak_activation_bytes: Any
    assumptions: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        totals = {key: show.plain(value) for key, value in vars(self).items() if not isinstance(value, tuple)}
        return totals | {"assumptions": list(self.assumptions), "rows": list(map(show.record, self.rows))}

    @property
    def _is_numeric(self) -> bool:
        return isinstance(self.bytes_written, int)

    def _document(self, charts: Sequence[Block] = ()) -> Document:
        size, traffic = show.BYTES.show, f"{show.INTENSITY.show(self.intensity)} FLOPs per byte"
        facts = [
            show.flops_fact(self.rows),
            Fact("Read", size(self.bytes_read), f"{size(self.weight_bytes_read)} of weights"),
            Fact("Written", size(self.bytes_written), traffic if self._is_numeric and self.intensity else ""),
            Fact("Parameters", size(self.parameter_bytes)),
        ]
        if self.peak_activation_bytes is not None:
            facts.append(Fact("Peak activations", size(self.peak_activation_bytes)))
        blocks = [Summary(facts), *charts, self._table(), Notes(self.assumptions, "Assumptions")]
        return Document(self.model, f"cost of one call, by {_HEADINGS[self.by]}", blocks)

    def _table(self) -> Table:
        columns = [Column("layer"), Column("dispatch" if self.by == "dispatch" else "op"), show.FLOPS, *show.TRAFFIC]
        if self._is_numeric:
            columns += [show.INTENSITY, Column("output")]

        def cells(row: Row) -> list[Any]:
            measures = [row.intensity, row.output] if self._is_numeric else []
            return [show.layers_of(row), row.op, *show.counts(row), *measures]

        listed = show.as_tree(self.rows) if self.by == "layer" else self.rows
        footer = cells(rows.total(self.rows, "total")) if self._is_numeric else None
        return Table(f"By {_HEADINGS[self.by]}", columns, list(map(cells, listed)), footer, ordered=self.by == "layer")

    def _page(self) -> Document:
        """Nothing has run, so the charts show the least time that this machine's roofline allows."""
        if not self._is_numeric:
            return self._document()
        from tosakit.analysis.roofline import measure_peaks, roofline_chart

        peaks = measure_peaks(1)
        timed = [(row, peaks.least_seconds(row)) for row in self.rows]
        roofline = roofline_chart("Roofline of one core here, with each row at its bound", {self.model: timed}, peaks)
        bars = Bars("Least possible time by layer", {self.model: show.sum_by_layer(timed)}, show.units.duration)
        return replace(self._document([roofline, bars]), setting=[host.processor_name()])


@overload
def cost(source: Any, by: str | Any = ..., *, device: None = None, **options: Any) -> Cost: ...
@overload
def cost(source: Any, by: str | Any = ..., *, device: DeviceLike, **options: Any) -> DeviceCost: ...
def cost(  # type: ignore[misc]  # the overloads leave the other keywords to this signature
    source: Any,
    by: str | Any = "source",
    *,
    example_inputs: Any = None,
    passes: Passes | None = None,
    weight_bytes: Width = None,
    activation_bytes: Width = None,
    dims: Dims | None = None,
    target: str = "host",
    backend: str = "tuned",
    threads: int | None = None,
    device: DeviceLike | None = None,
    context: int | str | None = None,
) -> Cost | DeviceCost | MemoryCost:
    """Count one call of a module, or of any source that `load` takes.

    `by` is "source", "layer", "op" or "dispatch". No passes run unless they are given, except that "dispatch"
    describes what `compile` would build, with its default passes, `target`, `backend` and `threads`.

    `weight_bytes` and `activation_bytes` count at another precision. `dims` names the axes of inputs, as in
    `{"input_ids": ("batch", "seq_len")}`, and turns the counts into formulas; a precision may be a name too.
    It defaults to the named `Dim`s of an `ExportedProgram`, for which `dims={}` gives numbers.

    For a causal language model, `context` is as in `load`. As a name, such as "cached", it gives formulas in the
    number of tokens in the cache and the number `seq` of new ones.

    For a Cortex-M `target`, the result is each layer's flash, RAM and stack.
    With a `device`, the model is legalized for it, and each row has an estimate of its time there.
    As in `load`, the second argument may be the example inputs.
    """
    if not isinstance(by, str):
        if example_inputs is not None or isinstance(by, int | float | None):
            raise UsageError(f"by is one of {', '.join(map(repr, _HEADINGS))}, not {type(by).__name__}")
        by, example_inputs = "source", by
    build = BuildOptions(target, backend, threads)
    chosen = default_passes(by, build) if passes is None else passes
    widths = (weight_bytes, activation_bytes)
    cached = context if isinstance(context, str) else None
    model = Source.of(source, example_inputs, context=None if isinstance(context, str) else context)
    if device is not None:
        require_plain_count(widths, dims or cached, build)
        described, catalog = Device.load(device), Catalog()
        steps = [*resolve(passes, catalog), *steps_of(described, catalog)]
        return device_cost(model, by, described, steps, optimize)
    return count(model, by, lambda module: optimize(module, chosen), widths, dims, build, cached)


def require_plain_count(widths: tuple[Width, Width], names: object, build: BuildOptions) -> None:
    if names or widths != (None, None) or build != BuildOptions():
        raise UsageError("an estimate for a device takes no other precision, named axes, target, back end or threads")


def default_passes(by: str, build: BuildOptions) -> str:
    return "default" if by == "dispatch" or build.is_for_microcontroller else "none"


def count(
    source: Source,
    by: str,
    rewrite: Callable[[Module], Module],
    widths: tuple[Width, Width],
    dims: Dims | None,
    build: BuildOptions,
    cached: str | None = None,
) -> Cost | MemoryCost:
    """`cost`, with the pipeline as a function."""
    if by not in _HEADINGS:
        raise UsageError(f"cannot count by {by!r}; choose one of {', '.join(map(repr, _HEADINGS))}")
    if build.is_for_microcontroller:
        if by == "op" or dims or cached or widths != (None, None):
            raise UsageError("a microcontroller's memory is counted by layer, for one shape and the model's own types")
        return memory_cost(source.name, rewrite(source.load()), build)
    if by != "dispatch":  # only shapes count, so a model on torch's meta device will do
        source = replace(source, options=replace(source.options, weightless=True))
    if by == "dispatch":
        if dims or cached or widths != (None, None):
            raise UsageError("dispatches exist for one shape and one precision; count by source, layer or op instead")
        tally = compiled_program(rewrite(source.load()), build).tally
    elif cached is not None:
        if dims:
            raise UsageError(f"a named context has its own axes, seq and {cached}; leave dims out")
        tally = count_decoding(source, _COUNTERS[by], rewrite, widths, cached)
    else:
        tally = _tally(source, _COUNTERS[by], rewrite, widths, dims)
    whole = rows.total(tally.rows)
    totals = {name: getattr(whole, name) for name in (*rows.COUNTS, "bytes_read", "intensity")}
    kept = {name: value for name, value in vars(tally).items() if name != "live_bytes"}
    return Cost(source.name, by, **kept, **totals)


def _tally(
    source: Source,
    counter: Callable[[Module, Precision], Tally],
    rewrite: Callable[[Module], Module],
    widths: tuple[Width, Width],
    dims: Dims | None,
) -> Tally:
    if dims is not None and not isinstance(dims, Mapping):
        raise UsageError(f'dims maps inputs to their axes, as in {{"x": ("batch", 4)}}, not {dims!r}')
    exported = Dimensions.exported_with(source)
    if dims is None and exported.axes:
        try:
            return count_as_formulas(source, counter, rewrite, widths, exported)
        except UnsupportedError as error:
            tally = _tally(source, counter, rewrite, widths, {})
            return replace(tally, assumptions=(*tally.assumptions, f"Counted at the example's sizes: {error}."))
    if dims or any(isinstance(width, str) for width in widths):
        return count_as_formulas(source, counter, rewrite, widths, replace(exported, axes=dims or {}))
    precision = Precision.of(*widths)
    tally = counter(module := rewrite(source.load()), precision)
    sizes = notes_on_sizes(module, lambda other: counter(other, precision))
    return replace(tally, assumptions=(*sizes, *tally.assumptions))
