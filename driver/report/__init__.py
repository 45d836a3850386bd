"""Results that show themselves in a terminal, in a notebook, as CSV and as a web page."""

from __future__ import annotations

import csv
import io
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tosakit.report import text
from tosakit.report.document import Document
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.files import atomic_write
from tosakit.runtime.base.terminal import printable


class Report(ABC):
    """`str` gives its tables, a notebook shows its page, and `save` writes the page or the rows."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints, less the schema's name and version."""

    @abstractmethod
    def _document(self) -> Document: ...

    def _page(self) -> Document:
        return self._document()

    def _records(self) -> list[dict[str, Any]]:
        return list(self.to_dict()["rows"])

    def to_csv(self) -> str:
        """The rows, in plain numbers. An unknown count is the word `unknown`."""
        records, out = self._records(), io.StringIO()
        writer = csv.DictWriter(out, list(records[0]) if records else [], lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _csv_cell(key, value) for key, value in record.items()} for record in records)
        return out.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained `.html` page, or a `.csv`."""
        from tosakit.report import html  # Jinja is loaded only for a page

        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".htm", ".csv"):
            raise UsageError(f"cannot save a report as {os.fspath(path)}; end the name with .html or .csv")
        contents = self.to_csv() if suffix == ".csv" else html.page(self._page())
        with atomic_write(path) as file:
            file.write(contents.encode())

    def __repr__(self) -> str:
        return text.render(self._document())

    def _repr_html_(self) -> str:
        from tosakit.report import html

        return html.fragment(self._document())


def _csv_cell(key: str, value: Any) -> Any:
    if value is None:
        return "unknown" if key == "flops" else ""
    if not isinstance(value, str | list):
        return value
    cell = printable(value if isinstance(value, str) else " | ".join(value))
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell  # a spreadsheet would run it
