"""A document as a web page that needs no other file, or as a piece of a notebook."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from tosakit.report import charts
from tosakit.report.document import Bars, Block, Column, Diff, Document, Notes, Roofline, Summary, Table
from tosakit.report.markup import Markup, tag

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">"
)
_DIFF_CLASSES = {"+": "added", "-": "removed", "@": "hunk"}


def page(document: Document) -> str:
    head = tag("head", _HEAD, tag("title", f"{document.title}: {document.subtitle}"))
    return f"<!doctype html>\n{tag('html', head, tag('body', fragment(document), class_='tosakit-page'), lang='en')}\n"


def fragment(document: Document) -> Markup:
    header = tag("header", tag("h1", document.title), tag("p", document.subtitle))
    sections: list[Markup] = []
    for are_narrow, blocks in itertools.groupby(document.blocks, _is_narrow):
        drawn = [section for block in blocks for section in _sections(block)]
        sections += [tag("div", drawn, class_="columns")] if are_narrow else drawn
    style, script = tag("style", _resource("page.css")), tag("script", _resource("page.js"))
    return tag("div", style, header, sections, script, class_="tosakit")


def _is_narrow(block: Block) -> bool:
    return isinstance(block, Roofline | Bars) or (isinstance(block, Table) and block.narrow)


def _resource(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _sections(block: Block) -> Iterator[Markup]:
    match block:
        case Summary(facts):
            cards = (tag("div", tag("dt", f.label), tag("dd", f.value), tag("dd", f.detail)) for f in facts)
            yield tag("dl", cards, class_="summary")
        case Notes(lines, title) if lines:
            yield _section(title, tag("ul", (tag("li", line) for line in lines)))
        case Table(details=True) if block.rows:
            yield tag("details", tag("summary", block.title), _table(block))
        case Table() if block.rows:
            yield _section(block.title, _table(block))
        case Roofline():
            yield _section(block.title, charts.legend(block.series), charts.roofline(block))
        case Bars():
            yield _section(block.title, charts.legend(block.series), charts.bars(block))
        case Diff(title, lines):
            marked = (tag("div", line, class_=_DIFF_CLASSES.get(line[:1])) for line in lines)
            yield _section(title, tag("pre", marked, class_="diff"))


def _section(title: str, *contents: Markup) -> Markup:
    return tag("section", [tag("h2", title)] if title else [], contents)


def _table(table: Table) -> Markup:
    def heading(column: Column) -> Markup:
        title = column.title if table.ordered else tag("button", column.title, type="button")
        return tag("th", title, scope="col", class_="number" if column.unit else None)

    def cell(column: Column, value: Any) -> Markup:
        key = repr(value) if isinstance(value, int | float) else None
        return tag("td", column.show(value), class_="number" if column.unit else None, data_value=key)

    def line(row: Sequence[Any]) -> Markup:
        return tag("tr", map(cell, table.columns, row))

    parts = [tag("thead", tag("tr", map(heading, table.columns))), tag("tbody", map(line, table.rows))]
    parts += [tag("tfoot", line(table.footer))] if table.footer else []
    return tag("div", tag("table", parts), class_="scroll")
