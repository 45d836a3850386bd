"""Showing what passes did: statistics, reasons for declining, and the IR after each."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from tosakit.compiler.tosa.core.module import Module
from tosakit.passes import Pass
from tosakit.passes.engine.catalog import Catalog
from tosakit.pipeline.ir_text import diff_lines, without_weights
from tosakit.pipeline.optimize import PassReport
from tosakit.report import graph as graphs
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import atomic_write
from tosakit.runtime.base.terminal import duration, printable, table

_PLACES_SHOWN = 10
_COLOURS = {"-": "\x1b[31m", "+": "\x1b[32m", "@": "\x1b[36m"}


def explained_passes(names: Sequence[str], steps: Sequence[Pass]) -> set[str]:
    """The steps that `--explain` names, as their reports will call them."""
    explained = set()
    for name in (part.strip() for names_given in names for part in names_given.split(",")):
        found = {str(step) for step in steps if {name, name.replace("_", "-")} & {step.name, *step.name.split("+")}}
        if not found:
            raise UsageError(f"--explain {name}: the pipeline has no such pass; add it to --passes")
        explained |= found
    return explained


def unused_plugins(catalog: Catalog, steps: Sequence[Pass]) -> Iterator[str]:
    running = [function for step in steps for function in step._functions]
    for source in dict.fromkeys(entry.source for entry in catalog.from_plugins):
        offered = [entry.step for entry in catalog.from_plugins if entry.source == source]
        if not any(function in running for step in offered for function in step._functions):
            yield f"no pass of {source} runs; name one, as in --passes default,{offered[0].name}"


class Viewer:
    """Follows a module through a pipeline."""

    def __init__(
        self, module: Module, out: TextIO, *, explained: Collection[str], dump_ir: str | None, diff: bool, graph: bool
    ) -> None:
        self._module, self._out, self._explained, self._diff = module, out, explained, diff
        self._folder = None if dump_ir is None else Path(dump_ir)
        self._reports: list[PassReport] = []
        self._text = self._snapshot("input")
        self._graphs = {"": graphs.nodes_of(module)} if graph else {}

    def show(self, report: PassReport) -> None:
        self._reports.append(report)
        if report.name in self._explained:
            self._print(_explanation(report))
        before, self._text = self._text, self._snapshot(report.name)
        if self._graphs and (nodes := graphs.nodes_of(self._module)) != [*self._graphs.values()][-1]:
            self._graphs[f"{len(self._reports)}. {report.name}"] = nodes
        if self._diff:
            coloured = self._out.isatty() and not os.environ.get("NO_COLOR")
            self._print([f"=== {report.name}"])
            self._print(diff_lines(before, self._text), coloured)

    def show_statistics(self) -> None:
        rows = [
            (report.name, "-" if report.hits is None else report.hits, duration(report.seconds), _op_changes(report))
            for report in self._reports
        ]
        print(table(("pass", "hits", "time", "ops"), rows, align="<>>"), file=self._out)

    def write_graphs(self, path: str, model: str) -> None:
        """A page with the graph before and after the pipeline, and each pass that changed it."""
        states = list(self._graphs.values())
        steps = dict(zip(list(self._graphs)[1:], itertools.pairwise(states), strict=True))
        whole = {"all the passes": (states[0], states[-1])} if len(steps) > 1 else {}
        block = (
            graphs.changes("What the passes changed", whole | steps) if steps else graphs.by_tag("Graph", self._module)
        )
        graphs.save(block, path, model, f"{len(steps)} of {len(self._reports)} passes changed the graph")

    def _print(self, lines: Iterable[str], coloured: bool = False) -> None:
        for line in map(printable, lines):
            colour = _COLOURS.get(line[:1]) if coloured else None
            print(f"{colour}{line}\x1b[0m" if colour else line, file=self._out)

    def _snapshot(self, name: str) -> str:
        if self._folder is None and not self._diff:
            return ""
        text = without_weights(self._module)
        if self._folder is not None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise FileError(f"cannot make the folder {self._folder} for --dump-ir: {error.strerror}") from None
            stem = re.sub(r"[^\w+-]", "_", name.partition("{")[0])[:80]
            with atomic_write(self._folder / f"{len(self._reports):02}-{stem}.mlir") as file:
                file.write(text.encode())
        return text


def _op_changes(report: PassReport) -> str:
    changes = [(name, count) for name, count in report.op_changes.items() if not name.startswith("tosa.const")]
    return ", ".join(f"{count:+} {name.removeprefix('tosa.')}" for name, count in changes)


def _explanation(report: PassReport) -> Iterator[str]:
    if report.hits is None:
        yield f"{report.name} is one of MLIR's passes, which give no reasons"
        return
    yield f"{report.name}: {report.hits} rewritten, {len(report.declines)} declined"
    if not report.hits and not report.declines:
        yield "  the module has no op for it to look at"
    by_reason = defaultdict(list)
    for declined in report.declines:
        by_reason[declined.reason].append(f"{declined.op} of {declined.origin}")
    for reason, places in by_reason.items():
        yield f"  {reason}"
        yield from (f"    {place}" for place in places[:_PLACES_SHOWN])
        if len(places) > _PLACES_SHOWN:
            yield f"    and {len(places) - _PLACES_SHOWN} more"
