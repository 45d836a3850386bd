"""The graph of a model on a page. The reader's browser lays it out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tosakit.compiler.tosa.core.module import Module
from tosakit.report.document import Document, Graphs
from tosakit.report.graph.layers import Node, nodes_of
from tosakit.report.graph.repeats import repeats_of
from tosakit.report.names import shortened
from tosakit.runtime.base.files import atomic_write
from tosakit.runtime.base.terminal import printable

__all__ = ["Graphs", "Node", "by_amount", "by_tag", "changes", "nodes_of", "save"]

_NAME_WIDTH, _LINES_LISTED = 38, 30
_SERIES = 6  # the page's colours


def save(graphs: Graphs, path: str, title: str, subtitle: str) -> None:
    """Write a page that holds nothing else."""
    from tosakit.report import html  # Jinja is loaded only for a page

    page = html.page(Document(title, subtitle, [graphs]))
    with atomic_write(path) as file:
        file.write(page.encode())


def by_amount(title: str, module: Module, amounts: Mapping[str, float], unit: Callable[[float], str]) -> Graphs:
    """Shaded by an amount, such as time, for each layer's short name. Its source ops share that by their work."""
    nodes = nodes_of(module)
    work = sum((node.work for node in nodes), Counter[str]())
    shares = [sum(amounts.get(name, 0) * part / work[name] for name, part in n.work.items() if part) for n in nodes]
    return Graphs(title, {title: [_drawing("", nodes, [""] * len(nodes), shares, unit)]})


def by_tag(title: str, module: Module, tag: str = "part") -> Graphs:
    """Coloured by the value of a tag on the ops."""
    nodes = nodes_of(module, tag)
    return Graphs(title, {title: [_drawing("", nodes, [node.tag for node in nodes])]})


def changes(title: str, states: Mapping[str, tuple[Sequence[Node], Sequence[Node]]]) -> Graphs:
    """Before and after each of some steps, with the nodes that differ marked."""

    def marked(side: str, nodes: Sequence[Node], others: Sequence[Node], missing: str) -> dict[str, Any]:
        digests = {node.key: node.digests for node in others}
        marks = [missing if n.key not in digests else "" if n.digests == digests[n.key] else "changed" for n in nodes]
        return _drawing(side, nodes, marks, colours={"changed": 1, missing: 4 if missing == "removed" else 2})

    pairs = {
        printable(name): [marked("Before", before, after, "removed"), marked("After", after, before, "added")]
        for name, (before, after) in states.items()
    }
    return Graphs(title, pairs)


def _drawing(
    title: str,
    nodes: Sequence[Node],
    marks: Sequence[str],
    amounts: Sequence[float] | None = None,
    unit: Callable[[float], str] = str,
    colours: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """What the page's script reads. A fold hides all of a run of repeated blocks but the first."""
    used = list(dict.fromkeys(filter(None, marks)))
    colours = colours or {mark: position % _SERIES for position, mark in enumerate(used)}
    names = shortened([node.layer for node in nodes], _NAME_WIDTH)
    largest = max(amounts or [0])

    def painted(start: int, end: int) -> dict[str, Any]:
        if amount := sum(amounts[start:end]) if amounts else 0:
            return {"note": unit(amount), "heat": round(min(amount / largest, 1) ** 0.5, 3)}
        mark = next(filter(None, marks[start:end]), "")
        return {"note": printable(mark), "series": colours[mark]} if mark else {}

    def plain(node: Node) -> dict[str, Any]:
        more = [f"and {len(node.lines) - _LINES_LISTED} more"] * (len(node.lines) > _LINES_LISTED)
        texts = {"kind": node.kind, "name": names[node.layer], "ops": _tally(node.ops), "shape": node.shape}
        details = map(printable, [node.layer, *node.lines[:_LINES_LISTED], *more])
        return {key: printable(text) for key, text in texts.items()} | {"details": "\n".join(details)}

    folds = []
    kinds = [(node.kind, *node.ops, mark) if node.ops else node.key for node, mark in zip(nodes, marks, strict=True)]
    for start, length, count in repeats_of(kinds, [node.sources for node in nodes]):
        first, end = start + length, start + length * count
        texts = {
            "kind": f"{count - 1} more × the {length if length > 1 else 'one'} above",
            "name": printable(f"from {names[nodes[first].layer]}") if nodes[first].layer else "",
            "ops": printable(_tally([node.kind for node in nodes[start:first]])),
            "shape": nodes[end - 1].shape,
        }
        folds.append(texts | {"details": "Click to unfold", "start": first, "end": end} | painted(first, end))
    return {
        "title": title,
        "legend": [(f"{printable(mark)} ({marks.count(mark)})", colours[mark]) for mark in used],
        "nodes": [plain(node) | {"sources": node.sources} | painted(at, at + 1) for at, node in enumerate(nodes)],
        "folds": folds,
    }


def _tally(names: Sequence[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())
