"""Count a model's FLOPs, bytes and memory without running it."""

from __future__ import annotations

import argparse

from tosakit.cli import device_flags, flags, pipeline_flags, report_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--by",
        choices=["source", "layer", "op", "dispatch"],
        default="source",
        help="a row for each of the framework's ops (default), layer, TOSA op, or launch of the compiled program",
    )
    for kind in ("weight", "activation"):
        meaning = f"count each {kind} as N bytes, such as 2 or 0.5; a name gives formulas"
        parser.add_argument(f"--{kind}-bytes", metavar="N", type=_width, help=meaning)
    device_flags.add_device(parser, "estimate the time on an accelerator")
    flags.add_build(parser)
    flags.add_float_abi(parser)
    report_flags.add_output(parser)
    pipeline_flags.add_pipeline(parser, default="none, but 'default' with --by dispatch or a Cortex-M")
    parser.set_defaults(passes=None)


def run(args: argparse.Namespace) -> None:
    from tosakit.analysis.cost import count, default_passes, require_plain_count
    from tosakit.analysis.device_cost import device_cost
    from tosakit.compiler.backend import BuildOptions

    report_flags.check(args)
    build = BuildOptions(args.target, args.backend, args.threads, float_abi=args.float_abi)
    args.passes = default_passes(args.by, build) if args.passes is None else args.passes
    widths = (args.weight_bytes, args.activation_bytes)
    pipeline_flags.load_plugins(args)
    source = flags.source(args)
    if args.device:
        require_plain_count(widths, {} if args.sizes else dict(args.dims), build)
        report_flags.show("cost", device_cost(source, args.by, *device_flags.pipeline(args)), args)
        return
    cost = count(
        source,
        args.by,
        lambda module: pipeline_flags.optimized(module, args),
        widths,
        {} if args.sizes else dict(args.dims),
        build,
    )
    report_flags.show("cost", cost, args)


def _width(text: str) -> float | str:
    return text if text.isidentifier() and text.lower() not in ("nan", "inf") else flags.positive(float)(text)
