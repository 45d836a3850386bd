"""Where the marks of the page's charts go."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tosakit.report import units
from tosakit.report.document import Bars, Roofline
from tosakit.report.names import shortened

_COLOURS = 6  # page.css has this many
_MOST_BARS = 18
_WIDEST_LABEL = 40
_MARGIN = 2.5  # the factor by which an axis reaches past its values


@dataclass(frozen=True)
class _LogAxis:
    """From ten to the `low` at the pixel `start` to ten to the `high` at `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> _LogAxis:
        return cls(math.log10(min(values) / _MARGIN), math.log10(max(values) * _MARGIN), start, end)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        return [10.0**decade for decade in range(math.ceil(self.low), math.floor(self.high) + 1)]


class _Roof(NamedTuple):
    label: str
    x1: float
    y1: float
    x2: float
    y2: float


class _Dot(NamedTuple):
    label: str
    series: int
    x: float
    y: float
    radius: float


class RooflinePlot:
    width, height = 560, 380

    def __init__(self, chart: Roofline) -> None:
        self._chart = chart
        self._points = [(point, index) for index, series in enumerate(chart.series.values()) for point in series]
        self._top = top = max(chart.ceilings.values())
        ridges = [top / slope for slope in chart.slopes.values()]
        rates = [point.flops_per_second for point, _ in self._points]
        self.x = _LogAxis.around([*(point.intensity for point, _ in self._points), *ridges], 52, self.width - 12)
        self.y = _LogAxis.around([*rates, *chart.ceilings.values(), top / 30], self.height - 42, 10)

    def roofs(self) -> Iterator[_Roof]:
        x, y, steepest = self.x, self.y, max(self._chart.slopes.values())
        for name, peak in self._chart.ceilings.items():
            yield _Roof(f"{name} {units.flop_rate(peak)}", max(x(peak / steepest), x.start), y(peak), x.end, y(peak))
        for name, slope in self._chart.slopes.items():
            first = max(10**x.low, 10**y.low / slope)
            label = f"{name} {units.size_rate(slope)}"
            yield _Roof(label, x(first), y(first * slope), x(self._top / slope), y(self._top))

    def dots(self) -> Iterator[_Dot]:
        """The largest first, so that small ones stay visible."""
        ordered = sorted(self._points, key=lambda pair: -pair[0].seconds)
        for point, series in ordered:
            label = f"{point.label}: {units.flop_rate(point.flops_per_second)}, {units.duration(point.seconds)}"
            radius = round(3 + 8 * math.sqrt(point.seconds / ordered[0][0].seconds), 1)
            yield _Dot(label, series, self.x(point.intensity), self.y(point.flops_per_second), radius)


class _BarLine(NamedTuple):
    """Each bar is a value, and its share of the longest."""

    name: str
    label: str
    bars: list[tuple[float, float]]


def bar_lines(chart: Bars) -> list[_BarLine]:
    """The largest, and one more line for all the others."""
    totals: Counter[str] = Counter()
    for values in chart.series.values():
        totals.update(values)
    shown = [name for name, _ in totals.most_common(max(_MOST_BARS // len(chart.series), 6))]
    lines = [(name, [values.get(name, 0) for values in chart.series.values()]) for name in shown]
    longest = max((value for _, values in lines for value in values), default=0) or 1
    if others := totals.keys() - set(shown):
        rest = [sum(values.get(name, 0) for name in others) for values in chart.series.values()]
        lines.append((f"the other {len(others)}", rest))
    labels = shortened(totals, _WIDEST_LABEL)
    return [
        _BarLine(name, labels.get(name, name) or "(unnamed)", [(value, value / longest) for value in values])
        for name, values in lines
    ]


def colour(index: int) -> str:
    return f"series-{index % _COLOURS}"
