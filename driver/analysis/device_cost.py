"""What a model would cost on an accelerator, estimated from the device's description."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tosakit.building.legalize import Rewrite
from tosakit.building.partition import legalize_parts, place
from tosakit.building.parts import Cutter
from tosakit.compiler.cost import estimate, rows
from tosakit.compiler.cost.device import Device
from tosakit.compiler.cost.rows import Row
from tosakit.compiler.cost.schedule import schedule_of
from tosakit.compiler.cost.traffic import Precision, parameter_bytes, peak_activation_bytes, traffic_of
from tosakit.compiler.tosa import Op
from tosakit.compiler.tosa.core.graph import ops_within
from tosakit.compiler.tosa.core.module import Module
from tosakit.inputs.models.sources import Source
from tosakit.passes import Pass
from tosakit.report import Report, graph, units
from tosakit.report import rows as show
from tosakit.report.document import Bars, Block, Column, Document, Fact, Notes, Point, Roofline, Summary, Table
from tosakit.runtime.base.errors import UsageError

_GROUPS = {
    "source": lambda op: origin if (origin := op.origin).index >= 0 else op,
    "layer": lambda op: op.origin.layer,
    "op": lambda op: op,
}


@dataclass(frozen=True)
class TimedRow(Row):
    """`bound` is what takes longest. For work that stays on the host it is "host", and `seconds` is None."""

    seconds: float | None
    bound: str


@dataclass(frozen=True, repr=False)
class DeviceCost(Report):
    """An estimate for one call. Its time leaves out the host's work. What the description cannot tell is None."""

    model: str
    by: str
    device: Device
    rows: tuple[TimedRow, ...]
    seconds: float
    cycles: int | None
    flops: int | None
    multiply_adds: int
    parameter_bytes: int
    peak_activation_bytes: int
    fits: bool | None
    assumptions: tuple[str, ...]
    _module: Module

    def to_dict(self) -> dict[str, Any]:
        device = {"device": self.device.name, "on_chip_bytes": self.device.on_chip_bytes}
        totals = {key: value for key, value in vars(self).items() if key != "_module"}
        return totals | device | {"assumptions": list(self.assumptions), "rows": list(map(show.record, self.rows))}

    def _document(self, charts: Sequence[Block] = ()) -> Document:
        room = "" if self.fits is None else f"the {units.size(self.device.on_chip_bytes or 0)} on the chip"
        on_host = sum(row.seconds is None for row in self.rows)
        details = [f"{self.cycles:,} cycles"] if self.cycles else []
        details += [f"without the host's {units.counted(on_host, 'row')}"] if on_host else []
        facts = [
            Fact("Estimated time", units.duration(self.seconds), ", ".join(details)),
            show.flops_fact(self.rows),
            Fact("Parameters", units.size(self.parameter_bytes)),
            Fact(
                "Peak activations",
                units.size(self.peak_activation_bytes),
                room and f"{'fits' if self.fits else 'does not fit'} in {room}",
            ),
        ]
        columns = [Column("layer"), Column("op"), Column("time", units.duration), Column("bound by")]
        cells = [[show.layers_of(r), r.op, r.seconds, r.bound, *show.counts(r), r.intensity] for r in self.rows]
        listed = Table(f"By {self.by}", [*columns, show.FLOPS, *show.TRAFFIC, show.INTENSITY], cells)
        blocks = [Summary(facts), *charts, listed, Notes(self.assumptions, "Assumptions")]
        return Document(self.model, f"estimate for one call on {self.device.name}", blocks)

    def _page(self) -> Document:
        speed = self.device.speed
        points = [
            Point(show.layers_of(row) or row.op, row.intensity, row.flops / row.seconds, row.seconds)
            for row in self.rows
            if row.intensity and row.seconds
        ]
        ceilings = {"multiply-adds": 2 * speed["multiply_adds_per_second"]}
        slopes = {f"{side} chip": speed[f"{side}_chip_bytes_per_second"] for side in ("on", "off")}
        times = show.sum_by_layer((row, row.seconds) for row in self.rows)
        roofline = Roofline(f"Roofline of {self.device.name}", {self.model: points}, ceilings, slopes)
        bars = Bars("Estimated time by layer", {self.model: times}, units.duration)
        return self._document([roofline, bars, graph.by_amount("Estimated time", self._module, times, units.duration)])


def device_cost(source: Source, by: str, device: Device, steps: Sequence[Pass], rewrite: Rewrite) -> DeviceCost:
    if by not in _GROUPS:
        raise UsageError(f"cannot estimate for a device by {by!r}; choose one of {', '.join(map(repr, _GROUPS))}")
    if not device.speed:
        raise UsageError(f"the device {device.name} has no speed table, so its time cannot be estimated")
    module, _ = legalize_parts(source.load(), device, steps, rewrite)
    cutter = Cutter(module)
    stages, rejected = place(cutter, device)
    schedule = schedule_of(module)
    inside = {op: list(ops_within(op)) for op in cutter.ops}
    offloaded = {each for stage in stages if stage.offloaded for op in stage.ops for each in inside[op]}
    on_host = {each for stage in stages if not stage.offloaded for op in stage.ops for each in inside[op]}
    kernels = estimate.kernels_of([op for op in schedule.times if op in offloaded])
    host_work = rows.grouped((op for op in schedule.times if op in on_host), lambda op: (op.origin, op.mlir.block))

    def timed(kernel: list[Op]) -> TimedRow:
        times, last = schedule.times[kernel[0]], kernel[-1]
        timing = estimate.timing_of(kernel, device) if last in offloaded else None
        name = "+".join(op.name.removeprefix("tosa.") for op in kernel) if by == "op" and timing else last.origin.op
        runs, output = {op: schedule.times[op] for op in kernel}, ", ".join(map(repr, last.results))
        row = rows.row_of(runs, traffic_of(kernel, Precision()), times, last.origin.layer, name or last.name, output)
        if timing is None:
            return TimedRow(**vars(row), seconds=None, bound="host")
        return TimedRow(**vars(row), seconds=times * timing.seconds, bound=timing.bound)

    position = {op: at for at, op in enumerate(schedule.times)}
    ordered = sorted([*kernels, *host_work], key=lambda kernel: position[kernel[-1]])
    groups = rows.grouped(ordered, lambda kernel: (_GROUPS[by](kernel[-1]), kernel[-1] in offloaded))
    table = tuple(_summed(list(map(timed, group))) for group in groups)
    seconds, clock, whole = (
        sum(row.seconds or 0 for row in table),
        device.speed.get("cycles_per_second"),
        rows.total(table),
    )
    peak = math.ceil(peak_activation_bytes(schedule, ordered, Precision()))
    notes = ["The times are an estimate from the device's description, not a measurement.", *schedule.assumptions]
    notes += [f"{origin} stays on the host, and its time is left out: {reason}." for origin, reason in rejected.items()]
    return DeviceCost(
        source.name,
        by,
        device,
        table,
        seconds,
        clock and round(seconds * clock),
        whole.flops,
        whole.multiply_adds,
        math.ceil(parameter_bytes(schedule.times, Precision())),
        peak,
        None if device.on_chip_bytes is None else peak <= device.on_chip_bytes,
        tuple(dict.fromkeys(notes)),
        module,
    )


def _summed(parts: Sequence[TimedRow]) -> TimedRow:
    shares: Counter[str] = Counter()
    for part in parts:
        shares.update({part.bound: part.seconds or 0})
    row = rows.total(parts, parts[0].layer, ", ".join(dict.fromkeys(part.op for part in parts)), parts[-1].output)
    seconds = None if parts[0].seconds is None else float(shares.total())
    return TimedRow(**vars(row), seconds=seconds, bound=shares.most_common(1)[0][0])
