"""Write the part of a model between named layers as a model of its own. No passes run unless --passes names some."""

from __future__ import annotations

import argparse

from tosakit.cli import flags, input_flags, pipeline_flags, tosa_file
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    for flag, end, default in (("--from", "first", "inputs"), ("--to", "last", "outputs")):
        meaning = f"the {end} layer to keep, or a prefix such as blocks.2; repeatable (default: the model's {default})"
        parser.add_argument(flag, dest=end, metavar="LAYER", action="append", default=[], help=meaning)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="a .mlir, .mlirbc or .tosa")
    meaning = "also write a .npz of what reaches the part when the whole model runs"
    parser.add_argument("--save-inputs", metavar="FILE", help=meaning)
    flags.add_json(parser)
    input_flags.add_inputs(parser, "(default: seeded random data)")
    pipeline_flags.add_pipeline(parser, default="none")


def run(args: argparse.Namespace) -> None:
    from tosakit.inputs.data.array_files import check_output_name, write_outputs
    from tosakit.pipeline.extract import between, values_of
    from tosakit.runtime.samples import random_inputs

    source, supplier = flags.source(args), input_flags.supplier(args)
    if supplier and not args.save_inputs and not args.verify_each:
        raise UsageError("--input is for --save-inputs or --verify-each; add one of them")
    for path in filter(None, (args.output, args.save_inputs)):
        flags.check_output(path, args.model, *(file for given in args.input for file in input_flags.paths_in(given)))
    whole = pipeline_flags.optimized(source.load(), args)
    part = between(whole, args.first, args.last)
    module = part.as_module()
    (signature,), outer = module.signatures, whole.signatures[0]
    if args.save_inputs:
        check_output_name(args.save_inputs, signature.inputs)
        values = values_of(whole, part.inputs, supplier(outer.inputs) if supplier else random_inputs(outer))
    module.save(args.output)
    tosa_file.warn_if_literal(args.output, had_passes=pipeline_flags.has_passes(args))
    if args.save_inputs:
        write_outputs(args.save_inputs, signature.inputs, values)
    if args.json:
        flags.print_json("extract", {"output": args.output, "ops": len(part.ops), "signature": signature.to_dict()})
        return
    print(f"Wrote {printable(args.output)}: {len(part.ops)} op{'s' * (len(part.ops) != 1)}")
    for side, specs in (("takes", signature.inputs), ("returns", signature.outputs)):
        print(*(f"  {side} {printable(spec)}\n" for spec in specs), sep="", end="")
