"""Compile a model, and check its outputs against its own framework's. The exit status is 1 if they disagree."""

from __future__ import annotations

import argparse
import dataclasses

from tosakit.cli import EXIT_MISMATCH, flags, input_flags, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--layers", action="store_true", help="compare every source op, and name the first to diverge")
    parser.add_argument(
        "--reference",
        choices=["reference", "optimized", "xnnpack"],
        help="which of LiteRT's kernels to compare with (default: the first of these that runs the model)",
    )
    parser.add_argument(
        "--tolerance",
        metavar="SHARE",
        type=float,
        help="the error allowed, as a share of the largest value (default: 1e-4 for float32, 0 for integers)",
    )
    flags.add_json(parser)
    input_flags.add_inputs(parser, "(default: seeded random data)")
    flags.add_recipe(parser)


def run(args: argparse.Namespace) -> int:
    from tosakit.analysis.verify import verify_source

    supplier = input_flags.supplier(args)
    result = verify_source(
        flags.source(args), flags.recipe(args), supplier, args.reference, args.layers, args.tolerance
    )
    for warning in result.warnings:
        report("warning", warning)
    if args.json:
        first = result.first_divergence
        summary = {"ok": result.ok, "verdict": result.verdict, "first_divergence": first and dataclasses.asdict(first)}
        flags.print_json("verify", summary | dataclasses.asdict(result))
    else:
        print(result)
    return 0 if result.ok else EXIT_MISMATCH
