"""Text for people: aligned tables and quantities with units. Names from a model cannot drive the terminal."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

_NEVER_WRAP = 1 << 20  # a row stays one line, for grep and for a pager


def printable(text: object) -> str:
    """`text` on one line, with control and direction-changing characters spelled as escapes."""
    if (text := str(text)).isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: object) -> str:
    """Like `printable`, for a message whose line breaks are meant."""
    return "\n".join(map(printable, str(text).split("\n")))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Columns under a header. `align` has a `<` or a `>` for each column; the rest go left."""
    from rich.console import Console  # not at the top: `--help` and a device that only runs models do without rich
    from rich.table import Column, Table
    from rich.text import Text

    sides = zip(header, align.ljust(len(header)), strict=False)
    columns = [
        Column(Text(printable(x)), justify="right" if side == ">" else "left", no_wrap=True) for x, side in sides
    ]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    out = io.StringIO()
    Console(file=out, width=_NEVER_WRAP, height=1, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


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
