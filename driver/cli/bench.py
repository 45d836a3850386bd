"""Measure a model's latency, in turns with its own framework on as many threads."""

from __future__ import annotations

import argparse
import dataclasses
import functools

from tosakit.cli import flags, input_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, compiled=True)
    parser.add_argument("--seconds", type=flags.positive(float), default=2.0, help="how long to measure (default: 2)")
    flags.add_json(parser)
    input_flags.add_inputs(parser, "(default: seeded random data)")
    flags.add_recipe(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.benchmarking import benchmark_entry

    source = flags.source(args)
    supplier = functools.partial(input_flags.read_inputs, args) if args.input else None
    result = benchmark_entry(source, flags.recipe(args).entry(source), supplier, args.threads, args.seconds)
    if args.json:
        flags.print_json("bench", dataclasses.asdict(result))
    else:
        print(result)
