"""What a report holds, apart from how it is drawn."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Column:
    """A column of quantities has a `unit` that writes them out. One without holds text."""

    title: str
    unit: Callable[[Any], str] | None = None
    missing: str = ""

    def show(self, value: Any) -> str:
        if value is None:
            return self.missing
        return self.unit(value) if self.unit is not None and isinstance(value, int | float) else str(value)


@dataclass(frozen=True)
class Table:
    """`details` tables are for the page, where they start folded and `narrow` ones stand side by side.

    The rows of an `ordered` table cannot be sorted.
    """

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]
    footer: Sequence[Any] | None = None
    details: bool = False
    ordered: bool = False
    narrow: bool = False


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Summary:
    facts: Sequence[Fact]


@dataclass(frozen=True)
class Notes:
    lines: Sequence[str]
    title: str = ""


@dataclass(frozen=True)
class Point:
    label: str
    intensity: float
    flops_per_second: float
    seconds: float


@dataclass(frozen=True)
class Roofline:
    """Points by series, under flat `ceilings` in FLOP/s and slanted `slopes` in bytes/s."""

    title: str
    series: Mapping[str, Sequence[Point]]
    ceilings: Mapping[str, float]
    slopes: Mapping[str, float]


@dataclass(frozen=True)
class Bars:
    """For each series, a value for each label."""

    title: str
    series: Mapping[str, Mapping[str, float]]
    unit: Callable[[float], str]


@dataclass(frozen=True)
class Diff:
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Graphs:
    """The reader picks one of the `views`, whose drawings stand side by side."""

    title: str
    views: Mapping[str, Sequence[dict[str, Any]]]


Block: TypeAlias = Summary | Table | Notes | Roofline | Bars | Diff | Graphs


@dataclass(frozen=True)
class Document:
    """`setting` is what the figures hold for, such as the CPU. Only the page's header shows it."""

    title: str
    subtitle: str
    blocks: Sequence[Block]
    setting: Sequence[str] = ()
