"""List the TFLite ops that tosakit imports. Keras models come in through the same ops."""

from __future__ import annotations

import argparse

from tosakit.cli import flags
from tosakit.cli.pipeline_flags import add_plugin_flag, load_plugins
from tosakit.runtime.base.terminal import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_flag(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.compiler.frontends.tflite.custom import lowerings

    load_plugins(args)
    rows = [{"name": op.name, "kind": "custom" if op.is_custom else "builtin", "note": op.note} for op in lowerings()]
    if args.json:
        flags.print_json("ops", {"ops": rows})
        return
    builtins = sum(row["kind"] == "builtin" for row in rows)
    print(table(("op", "kind", "note"), [list(row.values()) for row in rows]))
    print(f"\n{builtins} builtin and {len(rows) - builtins} custom TFLite ops. @tosakit.custom_op adds your own.")
