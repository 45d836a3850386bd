"""List the TFLite or ONNX ops that tosakit imports. Keras models come in through the TFLite ones."""

from __future__ import annotations

import argparse

from tosakit.cli import flags
from tosakit.cli.pipeline_flags import add_plugin_flag, load_plugins
from tosakit.runtime.base.terminal import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--onnx", action="store_true", help="list ONNX's ops instead of TFLite's")
    add_plugin_flag(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.compiler.frontends.tflite.custom import lowerings
    from tosakit.inputs.models.frontends import ONNX

    load_plugins(args)
    if args.onnx:
        ONNX.require_installed("listing ONNX's ops")
        found = ONNX.entry_point("supported_ops")()
    else:
        found = [(op.name, op.is_custom, op.note) for op in lowerings()]
    rows = [{"name": name, "kind": "custom" if custom else "builtin", "note": note} for name, custom, note in found]
    if args.json:
        flags.print_json("ops", {"ops": rows})
        return
    builtins, kind = sum(row["kind"] == "builtin" for row in rows), "ONNX" if args.onnx else "TFLite"
    print(table(("op", "kind", "note"), [list(row.values()) for row in rows]))
    print(f"\n{builtins} builtin and {len(rows) - builtins} custom {kind} ops. @tosakit.custom_op adds your own.")
