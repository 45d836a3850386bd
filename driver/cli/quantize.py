"""Write a model as TOSA in fewer bits, measure it, and list the layers that needed more."""

from __future__ import annotations

import argparse
import math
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
        help="integers throughout, inputs rounded as the model runs, or only smaller weights (default: int8)",
    )
    parser.add_argument("--integer-io", action="store_true", help="take and return integers, in place of floats")
    parser.add_argument(
        "--keep-float",
        metavar="LAYER",
        action="append",
        default=[],
        help="a layer or a source op to leave alone, which may hold *; repeat it for more",
    )
    parser.add_argument(
        "--min-snr-db",
        metavar="DB",
        type=float,
        help="give layers more bits until every output has this signal-to-noise ratio (default: the scheme's floor)",
    )
    flags.add_json(parser)
    input_flags.add_dataset(
        parser, "--calibration", help="real inputs, which int8 and int16 need and the others can use"
    )


def run(args: argparse.Namespace) -> None:
    from tosakit.building.quantize import quantize_source
    from tosakit.compiler.tosa.core.origin import short_name

    flags.check_output(args.output, args.model, *filter(None, [args.dataset]))
    if not args.output.lower().endswith((".mlirbc", ".mlir", ".tosa")):
        raise UsageError(f"cannot write TOSA as {args.output}; end the name with .mlirbc, .mlir or .tosa")
    source, data = flags.source(args), input_flags.dataset(args)
    result = quantize_source(source, args.scheme, data, args.integer_io, args.keep_float, args.min_snr_db)
    result.module.save(args.output)
    written, snr_db = os.path.getsize(args.output), None if result.snr_db == math.inf else result.snr_db
    if args.json:
        signatures = [signature.to_dict() for signature in result.module.signatures]
        fields = {"output": args.output, "bytes": written, "scheme": args.scheme, "signatures": signatures}
        layers = {"float_layers": list(map(asdict, result.floats)), "repairs": list(map(asdict, result.repairs))}
        flags.print_json("quantize", fields | layers | {"snr_db": snr_db})
        return
    floats = [(short_name(x.layer), x.op, x.reason) for x in result.floats]
    repairs = [(short_name(x.layer), x.op, x.form) for x in result.repairs]
    for headings, rows in ((["stays float", "op", "because"], floats), (["got more bits", "op", "now"], repairs)):
        if rows:
            print(table(headings, rows), end="\n\n")
    if snr_db is not None:
        print(
            f"The worst output has an SNR of {snr_db:.1f} dB on {'the calibration data' if data else 'made-up inputs'}."
        )
    elif result.snr_db is None:
        print("The result was not measured; --calibration gives inputs to measure it on.")
    print(f"Wrote {printable(args.output)}: {size(written)}")
