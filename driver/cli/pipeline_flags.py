"""A pipeline as the command line describes it. Adding the flags imports nothing heavy."""

from __future__ import annotations

import argparse
import sys
import warnings
from typing import TYPE_CHECKING

from tosakit.cli import input_flags

if TYPE_CHECKING:
    from tosakit.compiler.tosa.module import Module
    from tosakit.passes.engine.catalog import Catalog


def add_plugin_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a Python file of your own passes; repeatable"
    )


def add_pipeline(parser: argparse.ArgumentParser, default: str = "default") -> None:
    flags = parser.add_argument_group("passes")
    flags.add_argument(
        "--passes",
        default=default,
        metavar="A,B",
        help=f"the passes to run: 'default', 'none', or names from `tosakit passes` (default: {default})",
    )
    add_plugin_flag(flags)
    flags.add_argument(
        "--verify-each", action="store_true", help="run the model after each pass, and stop at one that changes it"
    )
    flags.add_argument("--stats", action="store_true", help="show each pass's hits, time and change in op counts")
    flags.add_argument(
        "--explain", action="append", default=[], metavar="RULE", help="say where this rule declined, and why"
    )
    flags.add_argument("--dump-ir", metavar="DIR", help="write the IR after each pass, without weights, into DIR")
    flags.add_argument("--diff", action="store_true", help="show what each pass changed in the IR")


def load_plugins(args: argparse.Namespace) -> Catalog:
    """Run the `--plugin` files, once however often it is called."""
    from tosakit.passes.engine.catalog import Catalog

    if "catalog" not in args:
        args.catalog = Catalog(args.plugin)
    catalog: Catalog = args.catalog
    return catalog


def is_plain(args: argparse.Namespace) -> bool:
    """Whether a cached result will do: the passes are all built in, and nobody is watching them."""
    from tosakit.pipeline.optimize import is_builtin

    watched = args.verify_each or args.stats or args.explain or args.dump_ir is not None or args.diff
    return not watched and not args.plugin and is_builtin(args.passes)


def optimized(module: Module, args: argparse.Namespace) -> Module:
    """A new module, with what the flags ask to see on stderr. `--verify-each` uses `--input`, or random data."""
    from tosakit.pipeline.optimize import run_steps
    from tosakit.pipeline.spec import resolve
    from tosakit.pipeline.view import Viewer, explained_passes, unused_plugins

    catalog = load_plugins(args)
    steps = resolve(args.passes, catalog)
    explained = explained_passes(args.explain, steps)
    for warning in unused_plugins(catalog, steps):
        warnings.warn(warning, stacklevel=2)
    result = module.clone()
    viewer = Viewer(result, sys.stderr, explained=explained, dump_ir=args.dump_ir, diff=args.diff)
    verify_each = args.verify_each
    if verify_each and getattr(args, "input", None):
        verify_each = input_flags.read_inputs(args, module.signatures[0].inputs)
    try:
        for report in run_steps(result, steps, verify_each=verify_each, explain=lambda step: str(step) in explained):
            viewer.show(report)
    finally:
        if args.stats:
            viewer.show_statistics()
    return result
