"""Long names of layers, made to fit a column."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from tosakit.report.document import Table

_GAP = "..."


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """Each name less the parts that most of the others have too. Two names never become one, even if they stay long."""
    parts = {name: re.findall(r"[^/.;]*[/.;]|[^/.;]+", name.lstrip()) for name in names}
    shared_by = Counter(word for each in parts.values() for word in set(map(_word, each)))
    short = {
        name: name if len(name) <= width or _is_prose(name) else _fitted(name, parts[name], shared_by, width)
        for name in parts
    }
    alike = Counter(short.values())
    return {name: text if alike[text] == 1 else name for name, text in short.items()}


def short_cells(table: Table, width: int) -> list[dict[str, str]]:
    """For each column, what its texts are shortened to."""
    return [
        {} if column.unit else shortened((column.show(row[at]) for row in table.rows), width)
        for at, column in enumerate(table.columns)
    ]


def _is_prose(text: str) -> bool:
    """A reason or a type, which is worth its length."""
    return len(text.split()) > 3


def _word(part: str) -> str:
    return part.rstrip("/.;")


def _fitted(name: str, parts: list[str], shared_by: Mapping[str, int], width: int) -> str:
    indent = name[: min(len(name) - len(name.lstrip()), width // 2)]
    kept: list[str | None] = list(parts)
    text = indent + name.lstrip()
    for position in sorted(range(len(parts)), key=lambda at: -shared_by[_word(parts[at])])[:-1]:
        if len(text) > width:
            kept[position] = None
            gapped = (part or _GAP * (at == 0 or kept[at - 1] is not None) for at, part in enumerate(kept))
            text = indent + "".join(gapped)
    if len(text) <= width:
        return text
    start = (width - len(_GAP)) // 2
    return text[:start] + _GAP + text[start + len(_GAP) - width :]
