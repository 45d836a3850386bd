"""Legalize a model for an accelerator, and split it into as few parts as can be.

DIR gets a .tosa for each of the accelerator's parts, a .mlirbc for each of the host's, partition.json, which says how
they connect, and partitioned.mlirbc, which is the whole and runs on this machine.
"""

from __future__ import annotations

import argparse
import os

from tosakit.cli import device_flags, flags, input_flags, pipeline_flags, report_flags
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    device_flags.add_device(parser, "the accelerator", required=True)
    parser.add_argument("-o", "--output", metavar="DIR", help="the folder to write (default: only show the parts)")
    flags.add_json(parser)
    report_flags.add_page(parser, "also draw the graph, coloured by part, on a web page")
    input_flags.add_dataset(parser, help="what to measure the effect of inexact layers on, in place of noise")
    pipeline_flags.add_pipeline(parser, default="none")


def run(args: argparse.Namespace) -> None:
    from tosakit.building.partition import partition_module, replaceable
    from tosakit.report import graph

    report_flags.check(args)
    source, dataset = flags.source(args), input_flags.dataset(args)
    device, steps, rewrite = device_flags.pipeline(args)
    if args.output and any(os.path.samefile(args.model, file) for file in replaceable(args.output)):
        raise UsageError(f"the model is among the files to replace in {args.output}; choose another folder with -o")
    result = partition_module(source.load(), device, steps, rewrite, dataset)
    if args.output:
        result.export(args.output)
    if args.html:
        graph.save(graph.by_tag("Parts", result), args.html, source.name, f"partitioned for {device.name}")
    if args.json:
        flags.print_json("partition", result.to_dict())
        return
    print(result.summary())
    if args.output:
        print(f"\nWrote {printable(args.output)}")
