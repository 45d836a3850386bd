"""Compile a model to a .vmfb, which tosakit and IREE's own tools run, or to a C library."""

from __future__ import annotations

import argparse
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tosakit.cli import flags
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import duration, printable, size

if TYPE_CHECKING:
    from tosakit.building.compile import Recipe
    from tosakit.inputs.models.sources import Source
    from tosakit.runtime.abi.signature import Signature

_TUNE_SECONDS = 60.0
_MOST_OPS_NAMED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a .vmfb, or a library's folder (default: named after the model)"
    )
    parser.add_argument("--emit", choices=["vmfb", "c"], default="vmfb", help="(default: vmfb)")
    parser.add_argument("--name", help="what a C library's files and functions start with (default: model)")
    parser.add_argument("--no-self-test", action="store_true", help="write no test program beside a C library")
    parser.add_argument("--small", action="store_true", help="prefer less memory to speed")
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


@dataclass(frozen=True)
class _Written:
    """`fields` go into the JSON, and `notes` to the terminal."""

    output: str
    size: int
    functions: dict[str, Signature]
    fields: dict[str, Any]
    notes: list[str]


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    source, recipe = flags.source(args), flags.recipe(args, args.tune)
    recipe = replace(recipe, options=replace(recipe.options, small=args.small))
    stem = Path(os.path.abspath(args.model)).stem
    if args.emit == "c":
        written = _write_library(args, source, recipe, args.output or f"{stem}_c")
    else:
        written = _write_vmfb(args, source, recipe, args.output or f"{stem}.vmfb")
    seconds = time.perf_counter() - start
    if args.json:
        fields = {"output": written.output, "bytes": written.size, "seconds": seconds, "target": args.target}
        signatures = [signature.to_dict() for signature in written.functions.values()]
        flags.print_json("compile", fields | {"signatures": signatures} | written.fields)
        return
    lines = [f"Wrote {written.output}: {size(written.size)} for {args.target}, in {duration(seconds)}"]
    for function, signature in written.functions.items():
        inputs, outputs = (", ".join(map(str, specs)) for specs in (signature.inputs, signature.outputs))
        lines.append(f"  {function}({inputs}) -> {outputs}")
    print("\n".join(map(printable, [*lines, *written.notes])))


def _write_vmfb(args: argparse.Namespace, source: Source, recipe: Recipe, output: str) -> _Written:
    from tosakit.inputs.models.frontends import BY_SUFFIX, COMPILED
    from tosakit.runtime.executable import manifest_of

    if args.name is not None or args.no_self_test:
        raise UsageError("--name and --no-self-test are for a C library; add --emit c")
    flags.check_output(output, args.model)
    if BY_SUFFIX.get(Path(output).suffix.lower(), COMPILED) != COMPILED:  # it may be another of the user's models
        raise UsageError(f"compile writes a .vmfb, so {output} would be misnamed; `tosakit import` writes TOSA")
    executable = recipe.build(source)
    executable.save(output)
    manifest = manifest_of(executable)
    left = manifest.kernels.left_to_iree if manifest.kernels else []
    notes = [f"Left to IREE's kernels: {op}" for op in left[:_MOST_OPS_NAMED]]
    notes += [f"and {len(left) - _MOST_OPS_NAMED} more, which --json lists"] * (len(left) > _MOST_OPS_NAMED)
    functions = {signature.function: signature for signature in manifest.signatures}
    return _Written(output, os.path.getsize(output), functions, {"left_to_iree": left}, notes)


def _write_library(args: argparse.Namespace, source: Source, recipe: Recipe, folder: str) -> _Written:
    from tosakit.analysis.self_test import self_test
    from tosakit.building.library import write_library

    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is a file, and a C library is written into a folder")
    name = "model" if args.name is None else args.name
    library, files = write_library(
        source, recipe, name, Path(folder), lambda library: None if args.no_self_test else self_test(source, library)
    )
    functions = dict(zip((f"{name}_invoke{suffix}" for suffix in library.suffixes), library.signatures, strict=True))
    fields = {"files": list(map(str, files)), "functions": list(functions), "memory_bytes": library.memory_bytes}
    notes = [f"An instance takes {size(library.memory_bytes)}. Files: {', '.join(file.name for file in files)}"]
    return _Written(folder, os.path.getsize(files[0]), functions, fields | {"threads": library.threads}, notes)
