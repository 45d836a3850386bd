"""The page's two charts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tosakit.report import units
from tosakit.report.document import Bars, Point, Roofline
from tosakit.report.markup import Markup, tag
from tosakit.report.text import shortened

_WIDTH, _HEIGHT = 560, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 52.0, _WIDTH - 12.0, 10.0, _HEIGHT - 42.0
_COLOURS = 6  # page.css has this many
_MOST_BARS = 18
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
        return self.start + (math.log10(value) - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self) -> list[float]:
        return [10.0**decade for decade in range(math.ceil(self.low), math.floor(self.high) + 1)]


def legend(names: Collection[str]) -> Markup:
    entries = (tag("span", tag("i", class_=_colour(index)), name) for index, name in enumerate(names))
    return tag("p", entries, class_="legend") if len(names) > 1 else Markup()


def roofline(chart: Roofline) -> Markup:
    points = [point for series in chart.series.values() for point in series]
    top = max(chart.ceilings.values())
    ridges = [top / slope for slope in chart.slopes.values()]
    x = _LogAxis.around([*(point.intensity for point in points), *ridges], _LEFT, _RIGHT)
    y = _LogAxis.around([*(point.flops_per_second for point in points), top, top / 30], _BOTTOM, _TOP)
    longest = max((point.seconds for point in points), default=0)

    def dot(point: Point, index: int) -> Markup:
        tip = f"{point.label}: {units.flop_rate(point.flops_per_second)}, {units.duration(point.seconds)}"
        place = {"cx": x(point.intensity), "cy": y(point.flops_per_second)}
        radius = 3 + 8 * math.sqrt(point.seconds / longest)
        return tag("circle", tag("title", tip), **place, r=radius, class_=_colour(index))

    placed = [(point, index) for index, series in enumerate(chart.series.values()) for point in series]
    dots = (dot(*pair) for pair in sorted(placed, key=lambda pair: -pair[0].seconds))  # small ones stay visible
    picture = [*_grid(x, y), *_roofs(chart, x, y), *dots]
    return tag("svg", picture, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=chart.title)


def _grid(x: _LogAxis, y: _LogAxis) -> Iterator[Markup]:
    for tick in x.ticks():
        yield tag("line", x1=x(tick), x2=x(tick), y1=_TOP, y2=_BOTTOM, class_="grid")
        yield tag("text", f"{tick:g}", x=x(tick), y=_BOTTOM + 16, text_anchor="middle")
    for tick in y.ticks():
        yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick), class_="grid")
        yield tag("text", f"{tick / 1e9:g}", x=_LEFT - 6, y=y(tick) + 4, text_anchor="end")
    yield tag("text", "FLOPs per byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6, text_anchor="middle")
    upright = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    yield tag("text", "GFLOP/s", transform=upright, text_anchor="middle")


def _roofs(chart: Roofline, x: _LogAxis, y: _LogAxis) -> Iterator[Markup]:
    top, steepest = max(chart.ceilings.values()), max(chart.slopes.values())
    for name, peak in chart.ceilings.items():
        start = max(x(peak / steepest), _LEFT)
        yield tag("line", x1=start, x2=_RIGHT, y1=y(peak), y2=y(peak), class_="roof")
        yield tag("text", f"{name} {units.flop_rate(peak)}", x=_RIGHT - 4, y=y(peak) - 6, text_anchor="end")
    for name, slope in chart.slopes.items():
        first = max(10**x.low, 10**y.low / slope)
        x1, y1, x2, y2 = x(first), y(first * slope), x(top / slope), y(top)
        yield tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_="roof")
        along = f"translate({x1:.1f} {y1:.1f}) rotate({math.degrees(math.atan2(y2 - y1, x2 - x1)):.1f})"
        yield tag("text", f"{name} {units.size_rate(slope)}", x=10, y=-6, transform=along)


def bars(chart: Bars) -> Markup:
    """The largest labels, and one more bar for all the others."""
    totals: Counter[str] = Counter()
    for values in chart.series.values():
        totals.update(values)
    shown = [label for label, _ in totals.most_common(max(_MOST_BARS // len(chart.series), 6))]
    lines = [(label, [values.get(label, 0) for values in chart.series.values()]) for label in shown]
    longest = max((value for _, values in lines for value in values), default=0) or 1
    if others := totals.keys() - set(shown):
        rest = [sum(values.get(label, 0) for label in others) for values in chart.series.values()]
        lines.append((f"the other {len(others)}", rest))

    def bar(index: int, value: float) -> Markup:
        fill = tag(
            "i", class_=_colour(index) if value <= longest else "beyond", style=f"--share:{min(value / longest, 1):.4f}"
        )
        return tag("div", fill, chart.unit(value))

    def line(label: str, values: Sequence[float]) -> Iterator[Markup]:
        yield tag("span", shortened(label, 40) or "(unnamed)", title=label)
        yield tag("div", (bar(index, value) for index, value in enumerate(values)))

    return tag("div", (part for label, values in lines for part in line(label, values)), class_="bars")


def _colour(index: int) -> str:
    return f"series-{index % _COLOURS}"
