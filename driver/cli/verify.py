"""Compile a model, and check its outputs against its own framework's. The exit status is 1 if they disagree."""

from __future__ import annotations

import argparse

from tosakit.cli import EXIT_MISMATCH, flags, input_flags, pipeline_flags, report, report_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--executable",
        metavar="FILE",
        help="check this .vmfb, C library or JavaScript folder, and compile nothing",
    )
    parser.add_argument("--layers", action="store_true", help="compare every source op, and name the first to diverge")
    parser.add_argument(
        "--reference",
        choices=["reference", "optimized", "xnnpack"],
        help="which of LiteRT's kernels to compare with (default: the first of these that runs the model)",
    )
    pipeline_flags.add_tolerance(parser)
    report_flags.add_output(parser)
    input_flags.add_inputs(parser, "(default: seeded random data)")
    input_flags.add_dataset(parser, help="check every item")
    flags.add_recipe(parser)


def run(args: argparse.Namespace) -> int:
    from tosakit.analysis.verify import verify_source

    report_flags.check(args)
    supplier, dataset = input_flags.supplier(args), input_flags.dataset(args)
    how = args.reference, args.layers, args.tolerance
    result = verify_source(flags.source(args), flags.recipe(args), supplier, *how, dataset, args.executable)
    for warning in result.warnings:
        report("warning", warning)
    report_flags.show("verify", result, args)
    return 0 if result.ok else EXIT_MISMATCH
