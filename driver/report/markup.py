"""Building HTML and SVG so that no text can become markup."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from tosakit.runtime.base.terminal import printable


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """An element. Children that are not `Markup` are escaped. `class_` is `class`, and `data_x` is `data-x`."""
    fields = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    contents = "".join(part if isinstance(part, Markup) else escape(printable(part)) for part in parts)
    return Markup(f"<{name}{fields}>{contents}</{name}>")


def _attribute(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else escape(printable(value))
