"""Set pipelines, back ends or models side by side: numerics, cost, memory and latency. The first is the baseline."""

from __future__ import annotations

import argparse

from tosakit.cli import EXIT_MISMATCH, flags, input_flags, pipeline_flags, report_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, nargs="+")
    parser.add_argument(
        "--passes",
        metavar="A,B",
        action="append",
        default=[],
        help="a pipeline; repeat it (default: 'default', and 'none' too if nothing else varies)",
    )
    pipeline_flags.add_plugin_flag(parser)
    parser.add_argument(
        "--backend", choices=["tuned", "iree"], action="append", help="a back end; repeat it (default: tuned)"
    )
    parser.add_argument("--target", default="host", help="a CPU or a GPU that this machine can run (default: host)")
    flags.add_threads(parser)
    parser.add_argument("--seconds", type=flags.positive(float), default=3.0, help="how long to measure (default: 3)")
    report_flags.add_output(parser)
    input_flags.add_inputs(parser, "(default: seeded random data)")
    input_flags.add_dataset(parser, help="real inputs, on which to compare answers and find the layers that drift")
    parser.add_argument("--labels", metavar="FILE", help="the classes that the data set's subfolders name, one a line")


def run(args: argparse.Namespace) -> int:
    from tosakit.analysis.compare import compare_sources
    from tosakit.compiler.backend import BuildOptions

    report_flags.check(args)
    sources = [flags.source(args, model) for model in args.model]
    builds = [BuildOptions(args.target, backend, args.threads) for backend in args.backend or ["tuned"]]
    supplier, data = input_flags.supplier(args), input_flags.dataset(args)
    comparison = compare_sources(sources, args.passes, builds, supplier, args.seconds, args.plugin, data)
    report_flags.show("compare", comparison, args)
    return 0 if comparison.ok else EXIT_MISMATCH
