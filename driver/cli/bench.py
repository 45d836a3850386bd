"""Measure a model's latency, in turns with its own framework on as many threads."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tosakit.cli import flags, input_flags, report_flags
from tosakit.runtime.base.errors import UsageError

if TYPE_CHECKING:
    from tosakit.inputs.models.examples import Supplier
    from tosakit.inputs.models.sources import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, compiled=True)
    parser.add_argument("--seconds", type=flags.positive(float), default=2.0, help="how long to measure (default: 2)")
    parser.add_argument(
        "--profile", action="store_true", help="also time each dispatch; --csv and --html show those times"
    )
    report_flags.add_output(parser)
    input_flags.add_inputs(parser, "(default: seeded random data)")
    flags.add_recipe(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.analysis.benchmark import benchmark_entry
    from tosakit.analysis.emulation import emulate
    from tosakit.analysis.node import wasm_at

    if wasm := wasm_at(args.model):
        _in_node(args, wasm)
        return
    source = flags.source(args)
    supplier = input_flags.supplier(args)
    if (recipe := flags.recipe(args)).options.is_for_microcontroller:
        if args.profile:
            raise UsageError("QEMU counts a whole call; leave out --profile, and see `tosakit cost` for the layers")
        report_flags.show("bench", emulate(source, recipe, supplier), args)
        return
    if args.profile or args.csv or args.html:
        _profile(args, source, supplier)
        return
    result = benchmark_entry(source, recipe.entry(source), supplier, args.threads, args.seconds)
    report_flags.show("bench", result, args)


def _in_node(args: argparse.Namespace, wasm: Path) -> None:
    from tosakit.analysis.benchmark import benchmark_in_node

    if args.profile or args.csv or args.html:
        raise UsageError("WebAssembly has no clock for timing each dispatch; leave out --profile, --csv and --html")
    is_shaped = bool(args.input_shape or args.dims or args.sizes or args.pad)
    recipe, supplier = flags.recipe(args), input_flags.supplier(args)
    result = benchmark_in_node(wasm, recipe, args.signature, supplier, args.seconds, is_shaped=is_shaped)
    report_flags.show("bench", result, args)


def _profile(args: argparse.Namespace, source: Source, supplier: Supplier | None) -> None:
    from tosakit.analysis.benchmark import benchmark_entry
    from tosakit.analysis.profile import Build, profile_build, with_latencies
    from tosakit.inputs.models.examples import calls_for

    report_flags.check(args)
    recipe = flags.recipe(args)
    build = Build.of(source.load(), recipe)
    profile = profile_build(source.name, build, *calls_for(source, build.executable, supplier, 1))
    result = benchmark_entry(source, build.executable, supplier, args.threads, args.seconds)
    if args.json:
        report_flags.write_page(with_latencies(profile, result), args)
        flags.print_json("bench", result.to_dict() | {"profile": profile.to_dict()})
    else:
        report_flags.show("bench", with_latencies(profile, result), args)
