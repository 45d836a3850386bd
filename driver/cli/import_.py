"""Write a model as TOSA. No passes run unless --passes or --device names some."""

from __future__ import annotations

import argparse
import os
import warnings
from typing import TYPE_CHECKING, Any

from tosakit.cli import device_flags, flags, input_flags, pipeline_flags, tosa_file
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable, size

if TYPE_CHECKING:
    from tosakit.compiler.tosa.core.module import Module
    from tosakit.inputs.models.sources import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="a .mlir, .mlirbc or .tosa (default: text on stdout)")
    parser.add_argument("--generic", action="store_true", help="write text in the form that tools on any LLVM read")
    flags.add_json(parser)
    device_flags.add_device(parser, "legalize for an accelerator")
    input_flags.add_dataset(parser, help="what --verify-each and --device compare the numbers on, in place of noise")
    pipeline_flags.add_pipeline(parser, default="none")


def run(args: argparse.Namespace) -> None:
    source = flags.source(args)
    if args.output:
        flags.check_output(args.output, args.model)
    elif args.json:
        raise UsageError("--json and the module cannot share stdout; name a file with -o")
    pipeline_flags.load_plugins(args)
    module, numerics = _legalized(source, args) if args.device else (pipeline_flags.optimized(source.load(), args), {})
    if not args.output:
        print(module.mlir.operation.get_asm(print_generic_op_form=args.generic))
        return
    module.save(args.output, generic=args.generic)
    if not args.device:
        tosa_file.warn_if_literal(args.output, had_passes=pipeline_flags.has_passes(args))
    written = os.path.getsize(args.output)
    if args.json:
        signatures = [signature.to_dict() for signature in module.signatures]
        flags.print_json("import", {"output": args.output, "bytes": written, "signatures": signatures, **numerics})
    else:
        print(f"Wrote {printable(args.output)}: {size(written)}")


def _legalized(source: Source, args: argparse.Namespace) -> tuple[Module, dict[str, Any]]:
    from tosakit.building import legalize
    from tosakit.compiler.cost import support
    from tosakit.compiler.formats.conformance import first_of

    device, steps, rewrite = device_flags.pipeline(args)
    exact = source.load()
    module, inexact = legalize.legalize(exact, steps, legalize.outside(device), rewrite)
    drift = legalize.measure_drift(exact, module, input_flags.dataset(args)) if inexact else []
    if inexact:
        warnings.warn(f"the numbers change for {device.name}:\n{legalize.numerics_text(inexact, drift)}", stacklevel=1)
    if outside := support.violations(module, device):
        remedy = "`tosakit check --device` lists them, and `tosakit partition` leaves them to the host"
        warnings.warn(f"{first_of(outside, device.name)}; {remedy}", stacklevel=1)
    return module, legalize.numerics_record(inexact, drift)
