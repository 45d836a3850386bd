"""Cost rows as the tables, facts and records that several reports share."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tosakit.compiler.cost.program import DispatchRow
from tosakit.compiler.cost.rows import Row, grouped, total
from tosakit.compiler.tosa.core.origin import short_name
from tosakit.report import units
from tosakit.report.document import Column, Fact

FLOPS = Column("FLOPs", units.flops, missing="unknown")
INTENSITY = Column("FLOPs/byte", units.number)
TRAFFIC = (Column("weights read", units.size), Column("activations read", units.size), Column("written", units.size))
BYTES = Column("", units.size)


def record(row: Row) -> dict[str, Any]:
    return {key: plain(value) for key, value in (vars(row) | {"intensity": row.intensity}).items()}


def plain(value: Any) -> Any:
    """A formula as text, and anything else as it is."""
    if isinstance(value, tuple):
        return list(value)
    return value if value is None or isinstance(value, int | float | str) else str(value)


def counts(row: Row) -> list[Any]:
    """The cells under `FLOPS` and `TRAFFIC`."""
    return [row.flops, row.weight_bytes_read, row.activation_bytes_read, row.bytes_written]


def flops_fact(rows: Sequence[Row]) -> Fact:
    whole = total(rows)
    if whole.flops is not None:
        return Fact("FLOPs", FLOPS.show(whole.flops), f"{FLOPS.show(whole.multiply_adds)} multiply-adds")
    known = total([row for row in rows if row.flops is not None])
    return Fact("FLOPs", "unknown", f"{FLOPS.show(known.flops)} in the ops that have a count")


def layers_of(row: Row) -> str:
    """The main layer, and how many more a dispatch works for."""
    others = len(row.layers) - 1 if isinstance(row, DispatchRow) else 0
    return short_name(row.layer) + f" +{others}" * (others > 0)


def sum_by_layer(pairs: Iterable[tuple[Row, float | None]]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for row, value in pairs:
        sums.update({short_name(row.layer) or row.op: value or 0})
    return dict(sums)


def as_tree(rows: Sequence[Row]) -> list[Row]:
    """Layers indented under their parents, each parent with the sum of all below it."""
    return list(_branches([(_path(short_name(row.layer)), row) for row in rows], 0, ""))


def _path(layer: str) -> list[str]:
    """The parts of a torch module's dotted name or of TensorFlow's slashed one, each with its separator."""
    return re.findall(r"[^/]*/|[^/]+" if "/" in layer else r"[^.]*\.|[^.]+", layer)


def _branches(entries: Sequence[tuple[list[str], Row]], depth: int, prefix: str) -> Iterator[Row]:
    indent = "  " * depth
    for group in grouped(entries, lambda entry: entry[0][0].rstrip("./") if entry[0] else ""):
        if len(group) == 1 or not any(path for path, _ in group):
            yield from (replace(row, layer=indent + (prefix + "".join(path) or "(itself)")) for path, row in group)
            continue
        name, below = max((path[0] for path, _ in group if path), key=len), [(path[1:], row) for path, row in group]
        if len({path[0].rstrip("./") if path else "" for path, _ in below}) == 1:  # an only child shares the line
            yield from _branches(below, depth, prefix + name)
        else:
            yield total([row for _, row in group], indent + prefix + name.rstrip("./"))
            yield from _branches(below, depth + 1, "")
