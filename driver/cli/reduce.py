"""Shrink a model on which a pass, a back end or your own command fails to a few ops, and save them with their inputs.

Without --command, it looks for the first of these: a pass that raises an error or changes the numbers, a back end that
cannot compile the model, and the two back ends disagreeing.
"""

from __future__ import annotations

import argparse
import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from tosakit.cli import flags, input_flags, pipeline_flags
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable, printable_lines, table

if TYPE_CHECKING:
    from tosakit.compiler.tosa.core.module import Module
    from tosakit.pipeline.failures import Failure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    meaning = "a .mlir, .mlirbc or .tosa; the inputs go beside it, as a .npz"
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help=meaning)
    meaning = "the passes to run (default: 'default', or 'none' with --command)"
    parser.add_argument("--passes", metavar="A,B", help=meaning)
    pipeline_flags.add_plugin_flag(parser)
    pipeline_flags.add_tolerance(parser)
    flags.add_build(parser)
    flags.add_json(parser)
    own = parser.add_argument_group("your own command")
    meaning = "one that fails; {model} is a file of the output's kind, and {input} its inputs. No shell is used"
    own.add_argument("--command", dest="line", metavar="'TOOL {model}'", help=meaning)
    own.add_argument("--expect", metavar="TEXT", help="it fails if it prints this (default: if its status is not 0)")
    meaning = "it fails if it takes longer"
    own.add_argument("--timeout", metavar="SECONDS", type=flags.positive(float), help=meaning)
    input_flags.add_inputs(parser, "(default: seeded random data)")
    input_flags.add_dataset(parser, help="look for the failure on each item")


def run(args: argparse.Namespace) -> None:
    from tosakit.compiler.backend.iree import invocation
    from tosakit.compiler.formats.saving import SUFFIXES
    from tosakit.pipeline.extract import computing_ops
    from tosakit.pipeline.failures import inputs_beside, save_case
    from tosakit.pipeline.reduce import reduce

    source, output = flags.source(args), Path(args.output)
    if args.line is None and (args.expect or args.timeout):
        raise UsageError("--expect and --timeout describe the failure of a --command; give one")
    if output.suffix.lower() not in SUFFIXES:
        raise UsageError(f"cannot write {output}: the name must end in {' or '.join(SUFFIXES)}")
    read = [args.model, args.dataset or "", *(file for given in args.input for file in input_flags.paths_in(given))]
    for path in (output, inputs_beside(output)):
        flags.check_output(str(path), *read)
    if args.dataset:
        flags.check_outside(str(inputs_beside(output)), args.dataset)
    with invocation.trials():
        failure, passes = _failure(args, source.load())
        reduced = reduce(failure)
    save_case(reduced.module, reduced.inputs, output)
    ops = [(op.name, ", ".join(map(repr, op.results)), str(op.origin)) for op in computing_ops(reduced.module)]
    if args.json:
        files = {"output": args.output, "inputs": str(inputs_beside(output)), "passes": passes}
        counts = {"ops_before": reduced.ops_before, "trials": reduced.trials}
        rows = [dict(zip(("op", "result", "source"), row, strict=True)) for row in ops]
        flags.print_json("reduce", files | counts | {"failure": reduced.message, "ops": rows})
        return
    print(f"Wrote {printable(output)} and {printable(inputs_beside(output))}: {len(ops)} of {reduced.ops_before} ops")
    print(table(("op", "result", "source"), ops))
    print(printable_lines(reduced.message if args.line else f"With --passes {passes}, {reduced.message}"))


def _failure(args: argparse.Namespace, module: Module) -> tuple[Failure, str]:
    """The first that the model shows, and the passes that it takes to see it in the saved model."""
    from tosakit.compiler.backend import BuildOptions
    from tosakit.pipeline import failures
    from tosakit.pipeline.check import Baseline
    from tosakit.pipeline.extract import first_function
    from tosakit.pipeline.spec import resolve
    from tosakit.pipeline.view import unused_plugins

    passes = args.passes or ("default" if args.line is None else "none")
    steps = resolve(passes, pipeline_flags.load_plugins(args))
    for warning in unused_plugins(pipeline_flags.load_plugins(args), steps):
        warnings.warn(warning, stacklevel=2)
    options = {"target": args.target, "backend": args.backend, "threads": args.threads}
    BuildOptions(**options)
    module, supplier = first_function(module), input_flags.supplier(args)
    inputs = supplier(module.signatures[0].inputs) if supplier else None
    baseline = functools.partial(Baseline, inputs=inputs, dataset=input_flags.dataset(args), tolerance=args.tolerance)
    if args.line is not None:
        test = failures.of_command(args.line, Path(args.output).name, args.expect, args.timeout)
        nothing = f"the command does not {f'print {args.expect!r}' if args.expect else 'fail'} on the whole model"
    elif failure := failures.failure_of(functools.partial(failures.of_passes, steps), baseline(module)):
        return failure, passes
    else:
        test = functools.partial(failures.of_back_end, options | {"winograd": True})
        nothing = "the passes keep the numbers, and the back end does not fail; try real inputs, or a --command"
    if failure := failures.failure_of(test, baseline(failures.after_passes(module, steps))):
        return failure, "none"
    raise UsageError(f"there is nothing to shrink: {nothing}")
