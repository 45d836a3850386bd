"""Write a model as TOSA in fewer bits, and list the layers that stay float."""

from __future__ import annotations

import argparse
import os
from dataclasses import asdict

from tosakit.cli import flags, input_flags
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable, size, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="a .mlirbc, .mlir or .tosa")
    parser.add_argument(
        "--scheme",
        choices=["int8", "int16", "int8-dynamic", "int4-dynamic", "int8-weights", "int4-weights", "float16-weights"],
        default="int8",
        help="integer arithmetic with 8- or 16-bit activations, or only smaller weights (default: int8)",
    )
    parser.add_argument("--integer-io", action="store_true", help="take and return integers, in place of floats")
    parser.add_argument(
        "--keep-float",
        metavar="LAYER",
        action="append",
        default=[],
        help="a layer or a source op to leave alone, which may hold *; repeat it for more",
    )
    flags.add_json(parser)
    input_flags.add_dataset(parser, "--calibration", help="real inputs, which int8 and int16 need and int4 can use")


def run(args: argparse.Namespace) -> None:
    from tosakit.building.quantize import quantize_source
    from tosakit.compiler.tosa.core.origin import short_name

    flags.check_output(args.output, args.model, *filter(None, [args.dataset]))
    if not args.output.lower().endswith((".mlirbc", ".mlir", ".tosa")):
        raise UsageError(f"cannot write TOSA as {args.output}; end the name with .mlirbc, .mlir or .tosa")
    source, data = flags.source(args), input_flags.dataset(args)
    module, floats = quantize_source(source, args.scheme, data, args.integer_io, args.keep_float)
    module.save(args.output)
    written = os.path.getsize(args.output)
    if args.json:
        signatures = [signature.to_dict() for signature in module.signatures]
        fields = {"output": args.output, "bytes": written, "scheme": args.scheme, "signatures": signatures}
        flags.print_json("quantize", fields | {"float_layers": list(map(asdict, floats))})
        return
    if floats:
        print(
            table(["stays float", "op", "because"], [(short_name(x.layer), x.op, x.reason) for x in floats]), end="\n\n"
        )
    print(f"Wrote {printable(args.output)}: {size(written)}")
