"""Compile a model to a .vmfb, which tosakit and IREE's own tools run."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

from tosakit.cli import flags
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import duration, printable, size

_TUNE_SECONDS = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="(default: the model's name with .vmfb, in this folder)")
    parser.add_argument(
        "--tune",
        metavar="SECONDS",
        nargs="?",
        type=flags.positive(float),
        const=_TUNE_SECONDS,
        default=0.0,
        help=f"time candidate schedules for this long (default: {_TUNE_SECONDS:.0f}), and remember the winners",
    )
    flags.add_json(parser)
    flags.add_recipe(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.inputs.frontends import BY_SUFFIX, COMPILED
    from tosakit.runtime.executable import manifest_of

    start = time.perf_counter()
    source = flags.source(args)
    output = args.output or f"{Path(os.path.abspath(args.model)).stem}.vmfb"
    flags.check_output(output, args.model)
    if BY_SUFFIX.get(Path(output).suffix.lower(), COMPILED) != COMPILED:  # it may be another of the user's models
        raise UsageError(f"compile writes a .vmfb, so {output} would be misnamed; `tosakit import` writes TOSA")
    executable = flags.recipe(args, args.tune).build(source)
    executable.save(output)
    seconds, written = time.perf_counter() - start, os.path.getsize(output)
    signatures = manifest_of(executable).signatures
    if args.json:
        fields = {"output": output, "bytes": written, "seconds": seconds, "target": args.target}
        flags.print_json("compile", fields | {"signatures": [signature.to_dict() for signature in signatures]})
        return
    print(f"Wrote {printable(output)}: {size(written)} for {printable(args.target)}, in {duration(seconds)}")
    for signature in signatures:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (signature.inputs, signature.outputs))
        print(printable(f"  {signature.function}({inputs}) -> {outputs}"))
