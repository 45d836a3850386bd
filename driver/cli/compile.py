"""Compile a model to a .vmfb, which tosakit and IREE's own tools run, to a C library, or for JavaScript."""

from __future__ import annotations

import argparse
import os
import re
import time
from dataclasses import replace
from pathlib import Path

from tosakit.cli import flags
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import duration, printable, size

_TUNE_SECONDS = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a .vmfb, or a library's folder (default: named after the model)"
    )
    parser.add_argument("--emit", choices=["vmfb", "c", "js"], default="vmfb", help="(default: vmfb)")
    parser.add_argument("--name", help="what a library's files and functions start with (default: model)")
    parser.add_argument("--no-self-test", action="store_true", help="write no test program beside a C library")
    parser.add_argument("--small", action="store_true", help="prefer less memory to speed")
    for memory in ("RAM", "flash"):
        meaning = f"refuse a model that needs more of a Cortex-M's {memory}, as in 20000, 64K or 1M"
        parser.add_argument(f"--{memory.lower()}", metavar="BYTES", type=_bytes, help=meaning)
    meaning = "have a C library call a function of yours for each part of this device, or each such custom op"
    parser.add_argument("--callback", metavar="DEVICE", action="append", default=[], help=meaning)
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
    from tosakit.exporting.export import write

    start = time.perf_counter()
    source, recipe = flags.source(args), flags.recipe(args, args.tune)
    recipe = replace(recipe, options=replace(recipe.options, small=args.small, ram=args.ram, flash=args.flash))
    stem = Path(os.path.abspath(args.model)).stem
    output = args.output or (f"{stem}.vmfb" if args.emit == "vmfb" else f"{stem}_{args.emit}")
    if args.emit == "vmfb":
        _check_vmfb(args, output)
    name = "model" if args.name is None else args.name
    written = write(
        source, recipe, Path(output), args.emit, name, self_test=not args.no_self_test, callbacks=args.callback
    )
    seconds, count = time.perf_counter() - start, os.path.getsize(written.files[0])
    if args.json:
        fields = {"output": output, "bytes": count, "seconds": seconds, "target": args.target}
        fields["signatures"] = [signature.to_dict() for signature in written.functions.values()]
        flags.print_json("compile", fields | {"files": list(map(str, written.files))} | written.facts)
        return
    lines = [f"Wrote {output}: {size(count)} for {written.facts.get('target', args.target)}, in {duration(seconds)}"]
    for function, signature in written.functions.items():
        inputs, outputs = (", ".join(map(str, specs)) for specs in (signature.inputs, signature.outputs))
        lines.append(f"  {function}({inputs}) -> {outputs}")
    print("\n".join(map(printable, [*lines, *written.notes])))


def _bytes(text: str) -> int:
    """K and M are powers of two, as in data sheets and linker scripts."""
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(?:([km])i?)?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 20000, 64K or 1M")
    return int(float(found[1]) * {None: 1, "k": 1 << 10, "m": 1 << 20}[found[2]])


def _check_vmfb(args: argparse.Namespace, output: str) -> None:
    from tosakit.inputs.models.frontends import BY_SUFFIX, COMPILED

    if args.name is not None or args.no_self_test:
        raise UsageError("--name and --no-self-test are for a library; add --emit c or js")
    flags.check_output(output, args.model)
    if BY_SUFFIX.get(Path(output).suffix.lower(), COMPILED) != COMPILED:  # it may be another of the user's models
        raise UsageError(f"compile writes a .vmfb, so {output} would be misnamed; `tosakit import` writes TOSA")
