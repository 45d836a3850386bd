"""Write a model as TOSA. No passes run unless --passes names some."""

from __future__ import annotations

import argparse
import os

from tosakit.cli import flags, pipeline_flags
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="a .mlir, .mlirbc or .tosa (default: text on stdout)")
    parser.add_argument("--generic", action="store_true", help="write text in the form that tools on any LLVM read")
    flags.add_json(parser)
    pipeline_flags.add_pipeline(parser, default="none")


def run(args: argparse.Namespace) -> None:
    source = flags.source(args)
    if args.output:
        flags.check_output(args.output, args.model)
    elif args.json:
        raise UsageError("--json and the module cannot share stdout; name a file with -o")
    pipeline_flags.load_plugins(args)
    module = pipeline_flags.optimized(source.load(), args)
    if not args.output:
        print(module.mlir.operation.get_asm(print_generic_op_form=args.generic))
        return
    module.save(args.output, generic=args.generic)
    written = os.path.getsize(args.output)
    if args.json:
        signatures = [signature.to_dict() for signature in module.signatures]
        flags.print_json("import", {"output": args.output, "bytes": written, "signatures": signatures})
    else:
        print(f"Wrote {printable(args.output)}: {size(written)}")
