"""Text for people: aligned tables and quantities with units. Names from a model cannot drive the terminal."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """`text` on one line, with control and direction-changing characters spelled as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def printable_lines(text: object) -> str:
    """Like `printable`, for a message whose line breaks are meant."""
    return "\n".join(map(printable, str(text).split("\n")))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Columns under a header. `align` has a `<` or a `>` for each column; the rest go left."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def pad(cell: str, width: int, side: str) -> str:
        gap = " " * (width - _width(cell))
        return gap + cell if side == ">" else cell + gap

    return "\n".join("  ".join(map(pad, line, widths, align.ljust(len(widths)))).rstrip() for line in lines)


def duration(seconds: float) -> str:
    """Three significant digits, as in `8.61 ms`."""
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def size(count: float) -> str:
    """Bytes in decimal units, as in `14.0 MB`."""
    return f"{count:.0f} B" if count < 1000 else _scaled(count / 1000, ("kB", "MB", "GB", "TB"))


def _scaled(value: float, units: Sequence[str]) -> str:
    if abs(value) >= 999.5 and len(units) > 1:
        return _scaled(value / 1000, units[1:])
    return f"{value:.{(abs(value) < 9.995) + (abs(value) < 99.95)}f} {units[0]}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
