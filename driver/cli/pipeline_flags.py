"""A pipeline as the command line describes it. Adding the flags imports nothing heavy."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from typing import TYPE_CHECKING, Any

from tosakit.cli import input_flags
from tosakit.runtime.base.errors import MismatchError, UsageError

if TYPE_CHECKING:
    from tosakit.compiler.tosa.core.module import Module
    from tosakit.passes.engine.catalog import Catalog


def add_plugin_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a Python file of your own passes; repeatable"
    )


def add_tolerance(parser: argparse._ActionsContainer) -> None:
    meaning = "the error allowed, as a share of the largest value (default: 1e-4 for float32, 0 for integers)"
    parser.add_argument("--tolerance", metavar="SHARE", type=float, help=meaning)


def add_pipeline(parser: argparse.ArgumentParser, default: str = "default") -> None:
    """Add it last: `--verify-each` shares the command's own `--tolerance` and `--dataset`, where it has them."""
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
    own = list(parser._actions)
    if all(action.dest != "tolerance" for action in own):
        add_tolerance(flags)
    input_flags.add_dataset(parser, help="the inputs for --verify-each")
    parser.set_defaults(for_verify_each=[action for action in parser._actions if action not in own])
    flags.add_argument("--stats", action="store_true", help="show each pass's hits, time and change in op counts")
    flags.add_argument(
        "--explain", action="append", default=[], metavar="RULE", help="say where this rule declined, and why"
    )
    flags.add_argument("--dump-ir", metavar="DIR", help="write the IR after each pass, without weights, into DIR")
    flags.add_argument("--diff", action="store_true", help="show what each pass changed in the IR")
    flags.add_argument("--graph", metavar="FILE", help="draw the graph before and after each pass, on a .html page")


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

    _refuse_idle_flags(args)
    watched = args.verify_each or args.stats or args.explain or args.dump_ir is not None or args.diff or args.graph
    return not watched and not args.plugin and is_builtin(args.passes)


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    for action in () if args.verify_each else args.for_verify_each:
        if getattr(args, action.dest) != action.default:
            raise UsageError(f"in this command, {action.option_strings[0]} is only for --verify-each; add that too")


def has_passes(args: argparse.Namespace) -> bool:
    from tosakit.pipeline.spec import resolve

    return bool(resolve(args.passes, load_plugins(args)))


def optimized(module: Module, args: argparse.Namespace) -> Module:
    """A new module, with what the flags ask to see on stderr. `--verify-each` uses any inputs that are given."""
    from tosakit.pipeline.optimize import run_steps
    from tosakit.pipeline.spec import resolve
    from tosakit.pipeline.view import Viewer, explained_passes, unused_plugins
    from tosakit.runtime.sizes import open_inputs, sizes_of_first

    _refuse_idle_flags(args)
    if args.graph and not args.graph.lower().endswith((".html", ".htm")):  # or it might overwrite a model
        raise UsageError(f"--graph writes a page, so {args.graph!r} must end in .html")
    catalog = load_plugins(args)
    steps = resolve(args.passes, catalog)
    explained = explained_passes(args.explain, steps)
    for warning in unused_plugins(catalog, steps):
        warnings.warn(warning, stacklevel=2)
    result = module.clone()
    viewer = Viewer(
        result, sys.stderr, explained=explained, dump_ir=args.dump_ir, diff=args.diff, graph=bool(args.graph)
    )
    checks: dict[str, Any] = {}
    if args.verify_each:
        specs = open_inputs(sizes_of_first(module.signatures))
        inputs = input_flags.read_inputs(args, specs) if getattr(args, "input", None) else True
        checks = {"verify_each": inputs, "tolerance": args.tolerance, "dataset": input_flags.dataset(args)}
    try:
        for report in run_steps(result, steps, **checks, explain=lambda step: str(step) in explained):
            viewer.show(report)
    finally:
        if args.stats:
            viewer.show_statistics()
        if args.graph and isinstance(sys.exception(), MismatchError | None):
            viewer.write_graphs(args.graph, os.path.basename(args.model))  # of most use where the numbers changed
    return result
