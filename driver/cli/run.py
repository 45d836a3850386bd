"""Run a model, or a .vmfb, once on your inputs."""

from __future__ import annotations

import argparse
import functools
from typing import TYPE_CHECKING, Any

from tosakit.cli import flags, input_flags
from tosakit.runtime.base.terminal import printable, table

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tosakit.runtime.abi.signature import TensorSpec

_SHOWN_IN_FULL = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, compiled=True)
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs as a .npz, or a single one as a .npy")
    parser.add_argument("--labels", metavar="FILE", help="show the five best classes; the file has one label a line")
    flags.add_json(parser)
    input_flags.add_inputs(parser)
    flags.add_recipe(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.inputs.array_files import check_output_name, write_outputs
    from tosakit.inputs.labels import best_guesses, read_labels
    from tosakit.runtime.executable import results_of

    source = flags.source(args)
    read_inputs = input_flags.supplier(args) or functools.partial(input_flags.read_inputs, args)
    if args.output:
        files = [part for given in args.input for part in input_flags.paths_in(given)]
        flags.check_output(args.output, args.model, *files)
    labels = read_labels(args.labels) if args.labels else None
    entry = flags.recipe(args).entry(source)
    if args.output:
        check_output_name(args.output, entry.outputs)
    outputs = results_of(entry, read_inputs(entry.inputs))
    guesses = best_guesses(labels, entry.outputs, outputs) if labels else []
    if args.output:
        write_outputs(args.output, entry.outputs, outputs)
    pairs = list(zip(entry.outputs, outputs, strict=True))
    if args.json:
        rows = [spec.to_dict() | {"values": None if args.output else array.tolist()} for spec, array in pairs]
        flags.print_json("run", {"outputs": rows, "top": [vars(guess) for guess in guesses]})
    elif guesses:
        print(table(["Class", "Score", "Label"], [(g.index, f"{g.score:.4g}", g.label) for g in guesses], ">>"))
    else:
        print("\n".join(_summary(spec, array) for spec, array in pairs))


def _summary(spec: TensorSpec, array: NDArray[Any]) -> str:
    import numpy as np

    heading = printable(spec) + (f", scale {spec.scale:.6g}, zero point {spec.zero_point}" if spec.scale else "")
    if array.size <= _SHOWN_IN_FULL:
        return f"{heading}\n  {np.array2string(array, max_line_width=120, precision=6, prefix='  ')}"
    peak = [int(index) for index in np.unravel_index(array.argmax(), array.shape)]
    return (
        f"{heading}\n  min {array.min():.6g}, mean {array.mean(dtype=np.float64):.6g}, max {array.max():.6g} at {peak}"
    )
