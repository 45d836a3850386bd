"""A document as a web page that needs no other file, or as a piece of a notebook.

Each kind of block is drawn by the template that is named after its class.
"""

from __future__ import annotations

import functools
import itertools
from html import escape
from typing import Any

import jinja2
from markupsafe import Markup

from tosakit.report import charts, glossary
from tosakit.report.document import Bars, Block, Document, Roofline
from tosakit.report.names import short_cells
from tosakit.runtime.base.terminal import printable

_WIDEST_NAME = 36


def page(document: Document) -> str:
    return _environment().get_template("page.jinja").render(document=document)


def fragment(document: Document) -> str:
    return _environment().get_template("fragment.jinja").render(document=document)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tosakit.report"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        "charts": charts,
        "meaning_of": glossary.meaning_of,
        "terms_in": glossary.terms_in,
        "rows_of": lambda blocks: [(narrow, list(row)) for narrow, row in itertools.groupby(blocks, _is_narrow)],
        "short_cells": lambda table: short_cells(table, _WIDEST_NAME),
        "template_of": lambda block: f"{type(block).__name__.lower()}.jinja",
    }
    return environment


def _as_text(value: Any) -> Markup:
    """A model's names become neither markup nor control characters."""
    return value if isinstance(value, Markup) else Markup(escape(printable(value)))


def _is_narrow(block: Block) -> bool:
    return isinstance(block, Roofline | Bars) or getattr(block, "narrow", False)
