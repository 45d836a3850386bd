"""A document for the terminal. Charts, diffs and details are left to the page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tosakit.report.document import Document, Notes, Summary, Table
from tosakit.report.names import short_cells
from tosakit.runtime.base import terminal

_WIDEST_NAME = 48


def render(document: Document) -> str:
    return "\n\n".join([terminal.printable(f"{document.title}: {document.subtitle}"), *_paragraphs(document)])


def _paragraphs(document: Document) -> Iterator[str]:
    for block in document.blocks:
        match block:
            case Summary(facts):
                rows = [(fact.label, f"{fact.value} ({fact.detail})" if fact.detail else fact.value) for fact in facts]
                yield terminal.table(rows[0], rows[1:])
            case Notes(lines) if lines:
                yield "\n".join(map(terminal.printable, lines))
            case Table(details=False) if block.rows:
                yield _table(block)


def _table(table: Table) -> str:
    def cells(row: Sequence[object]) -> list[str]:
        texts = (column.show(value) for column, value in zip(table.columns, row, strict=True))
        return [names.get(text, text) for names, text in zip(short, texts, strict=True)]

    short, rows = short_cells(table, _WIDEST_NAME), [*table.rows, *([table.footer] if table.footer else [])]
    align = "".join(">" if column.unit else "<" for column in table.columns)
    return terminal.table([column.title for column in table.columns], map(cells, rows), align)
