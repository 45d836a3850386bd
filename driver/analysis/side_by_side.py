"""What `compare` found, as data and as a report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from tosakit.analysis import layer_errors
from tosakit.analysis.profile import Profile, assumptions, charts, dispatch_table
from tosakit.compiler.cost.program import Movement
from tosakit.compiler.cost.rows import grouped
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.measuring.significance import CONFIDENCE
from tosakit.report import Report, units
from tosakit.report import rows as show
from tosakit.report.document import Block, Column, Diff, Document, Fact, Notes, Summary, Table


@dataclass(frozen=True)
class Variant:
    """One model, pipeline and back end. FLOPs, bytes and memory are those of the compiled program.

    `verdict` and `error`, the largest absolute one, are against `reference`. `identical` says whether the results
    equal, bit for bit, those of the same model's first variant. `ratio` is the latency over the first variant's,
    with its 95% confidence interval, and `speed` is "faster", "slower" or "no measurable difference".

    The fields from `items` on need a data set. `agreement`, `snr_db` and `layers` are against the first variant.
    """

    name: str
    model: str
    passes: str
    backend: str
    reference: str | None
    verdict: str | None
    error: float | None
    identical: bool | None
    op_counts: dict[str, int]
    flops: int | None
    bytes_read: int
    bytes_written: int
    kernels: int
    dispatches: int
    parameter_bytes: int
    peak_activation_bytes: int
    compile_seconds: float
    threads: int
    seconds: float
    ratio: float | None
    ratio_interval: tuple[float, float] | None
    speed: str | None
    movements: tuple[Movement, ...] = field(repr=False)
    module_bytes: int = 0
    items: int | None = None
    top1: float | None = None
    agreement: float | None = None
    snr_db: dict[str, float] = field(default_factory=dict)
    layers: tuple[layer_errors.LayerError, ...] = field(default=(), repr=False)


_MEASURES: dict[str, Callable[[Variant], object]] = {
    "result": lambda v: v.verdict or "unchecked",
    "largest error": lambda v: "" if v.error is None else f"{v.error:.2g}",
    "TOSA ops": lambda v: sum(v.op_counts.values()),
    "FLOPs": lambda v: show.FLOPS.show(v.flops),
    "read": lambda v: units.size(v.bytes_read),
    "written": lambda v: units.size(v.bytes_written),
    "kernels": lambda v: v.kernels,
    "dispatches": lambda v: v.dispatches,
    "parameters": lambda v: units.size(v.parameter_bytes),
    "module": lambda v: units.size(v.module_bytes),
    "peak activations": lambda v: units.size(v.peak_activation_bytes),
    "compile time": lambda v: units.duration(v.compile_seconds),
    "threads": lambda v: v.threads,
    "latency": lambda v: units.duration(v.seconds),
    "ratio": lambda v: f"{v.ratio or 1:.2f}",
    f"{CONFIDENCE:.0%} interval": lambda v: "{:.2f} to {:.2f}".format(*v.ratio_interval) if v.ratio_interval else "",
}


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """The first variant is the baseline."""

    variants: tuple[Variant, ...]
    _diffs: tuple[Diff, ...]
    _profiles: Callable[[], dict[str, Profile]]  # which take seconds, and only the page shows
    _setting: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether every variant agrees with its reference."""
        return all(variant.verdict != "differs" for variant in self.variants)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "variants": list(map(asdict, self.variants))}

    def _records(self) -> list[dict[str, Any]]:
        def record(variant: Variant) -> dict[str, Any]:
            low, high = variant.ratio_interval or (None, None)
            moved = sum(movement.bytes_moved for movement in variant.movements)
            sums = {"ratio_low": low, "ratio_high": high, "ops": sum(variant.op_counts.values()), "bytes_moved": moved}
            ratios = {f"snr_db {name}": ratio for name, ratio in zip(outputs, variant.snr_db.values(), strict=True)}
            return (
                {name: getattr(variant, name) for name in flat} | sums | ratios | {n: getattr(variant, n) for n in last}
            )

        nested, outputs = ("op_counts", "ratio_interval", "movements", "snr_db", "layers"), self.variants[0].snr_db
        last = ("module_bytes", "items", "top1", "agreement")
        flat = [each.name for each in fields(Variant) if each.name not in (*nested, *last)]
        return list(map(record, self.variants))

    def _document(self, charts: Sequence[Block] = ()) -> Document:
        variants = self.variants
        columns = [Column(""), *(Column(variant.name, str) for variant in variants)]
        measures = [[label, *(str(measure(v)) for v in variants)] for label, measure in _MEASURES.items()]
        blocks = [
            Notes([_findings(variant, variants) for variant in variants], "Findings"),
            *self._on_data_set(),
            *charts,
            Table("Side by side", columns, measures, ordered=True, narrow=True),
            self._op_counts(),
            *map(_movement_table, variants),
            *self._diffs,
        ]
        models = ", ".join(dict.fromkeys(variant.model for variant in variants))
        return Document(models, f"{len(variants)} variants side by side", blocks, self._setting)

    def _page(self) -> Document:
        profiles = self._profiles()
        errors = {variant.name: variant.layers for variant in self.variants if variant.layers}
        page = self._document([*[layer_errors.chart(errors)] * bool(errors), *(charts(profiles) if profiles else [])])
        cards = [Fact(v.name, units.duration(v.seconds), _speed(v) or "the baseline") for v in self.variants]
        tables = [dispatch_table(f"Dispatches: {name}", profile, details=True) for name, profile in profiles.items()]
        notes = dict.fromkeys(line for profile in profiles.values() for line in assumptions(profile))
        return replace(page, blocks=[Summary(cards), *page.blocks, *tables, Notes(list(notes), "Assumptions")])

    def _on_data_set(self) -> list[Block]:
        first = self.variants[0]
        if first.items is None:
            return []
        share = "{:.1%}".format
        columns = [Column(""), Column("top-1", share, "no labels"), Column("agreement", share)]
        columns += [Column(f"SNR of {short_name(name)}", layer_errors.decibel_text) for name in first.snr_db]
        columns += [Column("module", units.size), Column("latency", units.duration)]
        rows = [[v.name, v.top1, v.agreement, *v.snr_db.values(), v.module_bytes, v.seconds] for v in self.variants]
        by_layer = [table for v in self.variants if v.layers for table in layer_errors.tables(v.name, v.layers)]
        return [
            Table(f"On {units.counted(first.items, 'item')}, against the first", columns, rows, ordered=True),
            *by_layer,
        ]

    def _op_counts(self) -> Table:
        """The ops whose number is not the same in every variant."""
        names = sorted({name for variant in self.variants for name in variant.op_counts})
        counts = {name: [variant.op_counts.get(name, 0) for variant in self.variants] for name in names}
        columns = [Column("op"), *(Column(variant.name, str) for variant in self.variants)]
        rows = [[name, *row] for name, row in counts.items() if len(set(row)) > 1]
        return Table("Op counts that differ", columns, rows, narrow=True)


def _speed(variant: Variant) -> str:
    if variant.ratio is None or variant.speed not in ("faster", "slower"):
        return variant.speed or ""
    return f"{max(variant.ratio, 1 / variant.ratio):.2f} times as {'fast' if variant.ratio < 1 else 'slow'}"


def _findings(variant: Variant, variants: Sequence[Variant]) -> str:
    parts = []
    if variant.verdict:
        relation = {"match": "matches", "close": "is close to", "differs": "DIFFERS from"}[variant.verdict]
        parts.append(f"{relation} {variant.reference}")
    if variant.identical is not None:
        first = next(other for other in variants if other.model == variant.model)
        parts.append(f"{'the same' if variant.identical else 'not the same'} bits as {first.name!r}")
    if variant.speed:
        parts.append(
            f"{_speed(variant)} {'as' if variant.speed in ('faster', 'slower') else 'from'} {variants[0].name!r}"
        )
    parts += map(_movement_summary, grouped(variant.movements, lambda each: each.op))
    return f"{variant.name}: {'; '.join(parts) or 'the baseline'}."


def _movement_summary(movements: list[Movement]) -> str:
    kind = movements[0].op.removeprefix("tosa.")
    subject = (
        f"{len(movements)} other {'copy' if len(movements) == 1 else 'copies'}"
        if kind == "copy"
        else units.counted(len(movements), kind)
    )
    moving = [movement.bytes_moved for movement in movements if movement.bytes_moved]
    if not moving:
        return f"{subject}, {'free' if len(movements) == 1 else 'all free'}"
    which = "" if len(moving) == len(movements) else f", of which {len(moving)}"
    return f"{subject}{which} moved {units.size(sum(moving))}"


def _movement_table(variant: Variant) -> Table:
    columns = [
        Column("layer"),
        Column("op"),
        Column("output"),
        Column("moved", lambda n: units.size(n) if n else "free"),
    ]
    rows = [
        [short_name(m.layer), m.op, m.output, m.bytes_moved]
        for m in sorted(variant.movements, key=lambda each: -each.bytes_moved)
    ]
    return Table(f"Reshapes, transposes and copies: {variant.name}", columns, rows, details=True)
