"""List the passes, or describe the ones named."""

from __future__ import annotations

import argparse
import inspect
import textwrap
from typing import TYPE_CHECKING, Any

from tosakit.cli import flags
from tosakit.cli.pipeline_flags import add_plugin_flag
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable_lines, table

if TYPE_CHECKING:
    from tosakit.passes.engine.catalog import Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="PASS", nargs="*", help="describe these in full")
    add_plugin_flag(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.passes.engine.catalog import Catalog
    from tosakit.pipeline.spec import DEFAULT_PIPELINE

    entries = Catalog(args.plugin).entries()
    if unknown := [name for name in args.names if name not in entries]:
        raise UsageError(f"there is no pass called {unknown[0]!r}; `tosakit passes` lists them")
    in_default = {item.partition("{")[0] for item in DEFAULT_PIPELINE}
    rows = [_describe(entries[name], name in in_default) for name in args.names or sorted(entries)]
    if args.json:
        flags.print_json("passes", {"passes": rows, "default": DEFAULT_PIPELINE})
    elif args.names:
        print(printable_lines("\n\n".join(map(_in_full, rows))))
    else:
        lines = [(row["name"], "default" if row["default"] else row["source"], row["summary"]) for row in rows]
        print(table(("pass", "from", "what it does"), lines))
        print(f"\ndefault = {','.join(DEFAULT_PIPELINE)}")
        print("MLIR's passes, such as canonicalize and cse, can be named too. `tosakit passes NAME` says more.")


def _describe(entry: Entry, in_default: bool) -> dict[str, Any]:
    step = entry.step
    return {
        "name": step.name,
        "summary": " ".join(step.doc.partition("\n\n")[0].split()),
        "doc": step.doc,
        "options": {key: _plain(value) for key, value in step.options.items()},
        "source": entry.source,
        "default": in_default,
    }


def _plain(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return "..."
    return value if isinstance(value, bool | int | float | str | None) else repr(value)


def _in_full(row: dict[str, Any]) -> str:
    from tosakit.passes.engine.base import spell

    title = spell(row["name"], row["options"])
    return f"{title}  ({row['source']})\n{textwrap.indent(row['doc'], '  ')}".rstrip()
