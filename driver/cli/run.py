"""Run a model, or a .vmfb, once on your inputs, or on each item of a data set with the state carried along."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tosakit.cli import flags, input_flags
from tosakit.runtime.abi.metadata import Metadata
from tosakit.runtime.base import progress
from tosakit.runtime.base.errors import UsageError
from tosakit.runtime.base.terminal import printable

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tosakit.inputs.data.datasets import DataSet
    from tosakit.runtime.abi.signature import TensorSpec
    from tosakit.runtime.executable import Entry

Outputs: TypeAlias = "Sequence[NDArray[Any]]"

_SHOWN_IN_FULL = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, compiled=True)
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs as a .npz, or a single one as a .npy")
    parser.add_argument(
        "--labels", metavar="FILE", help="name the best classes or the boxes; one a line (default: the model's own)"
    )
    flags.add_json(parser)
    input_flags.add_inputs(parser)
    input_flags.add_dataset(parser, help="a call for each item, whose results are stacked with -o, or else JSON lines")
    flags.add_recipe(parser)


def run(args: argparse.Namespace) -> None:
    from tosakit.inputs.data.array_files import check_output_name, write_outputs
    from tosakit.inputs.data.labels import read_labels
    from tosakit.runtime.executable import results_of
    from tosakit.runtime.sizes import open_inputs, sizes_of

    open_entry = flags.entry(args)
    read_inputs = input_flags.supplier(args) or functools.partial(input_flags.read_inputs, args)
    dataset = input_flags.dataset(args, labelled=False)  # --labels names the results here, not the folders
    if args.output:
        files = [part for given in args.input for part in input_flags.paths_in(given)]
        flags.check_output(args.output, args.model, *files, *([args.dataset] if dataset else []))
        if dataset:
            flags.check_outside(args.output, args.dataset)
    labels = read_labels(args.labels) if args.labels else None
    entry = open_entry()
    if args.output:
        check_output_name(args.output, entry.outputs)
    if dataset:
        _run_many(args, entry, dataset, labels)
        return
    outputs = results_of(entry, read_inputs(open_inputs(sizes_of(entry))))
    fields = _fields(entry.outputs, outputs, labels, with_values=args.json and not args.output)
    if args.output:
        write_outputs(args.output, entry.outputs, outputs)
    if args.json:
        flags.print_json("run", fields)
        return
    if not labels:
        print("\n".join(map(_summary, entry.outputs, outputs)))
    if fields["top"] or "detections" in fields:
        print(_named(fields.get("detections", fields["top"]), boxes="detections" in fields))


def _run_many(args: argparse.Namespace, entry: Entry, dataset: DataSet, labels: Sequence[str] | None) -> None:
    from tosakit.inputs.data.array_files import write_stacked

    streams = bool(labels) or args.json or not args.output

    def shown() -> Iterator[tuple[str, Outputs]]:
        for name, outputs in _results(entry, dataset):
            if streams:
                fields = _fields(entry.outputs, outputs, labels, with_values=not args.output and not labels)
                flags.print_json("run", {"item": name} | fields, one_line=True)
            yield name, outputs

    with progress.shown_on(None if streams and sys.stdout.isatty() else sys.stderr):
        count = write_stacked(args.output, entry.outputs, shown()) if args.output else sum(1 for _ in shown())
    if not streams:
        print(f"Wrote {printable(args.output)}: the results of {count} item{'s' * (count != 1)}")


def _results(entry: Entry, dataset: DataSet) -> Iterator[tuple[str, Outputs]]:
    """Each item's outputs. Items that were gathered into a batch are taken apart again."""
    from tosakit.runtime.executable import results_of
    from tosakit.runtime.sizes import sizes_of

    for sample in dataset.samples(sizes_of(entry), "Running", last=True):
        outputs = results_of(entry, sample.unpadded)
        if not sample.gathered:
            yield sample.name, outputs
            continue
        batch = len(sample.unpadded[0])
        if any(output.shape[:1] != (batch,) for output in outputs):
            raise UsageError(f"an output has no row for each of a batch's {batch} items; give whole batches as items")
        yield from ((name, [output[at : at + 1] for output in outputs]) for at, name in enumerate(sample.names))


def _fields(
    specs: Sequence[TensorSpec], outputs: Outputs, labels: Sequence[str] | None, *, with_values: bool
) -> dict[str, Any]:
    rows = [
        _described(spec) | {"shape": array.shape, "values": array.tolist() if with_values else None}
        for spec, array in zip(specs, outputs, strict=True)
    ]
    return {"outputs": rows} | _names(specs, outputs, labels)


def _described(spec: TensorSpec) -> dict[str, Any]:
    """Without its labels, which every line of results would repeat."""
    return dataclasses.replace(spec, metadata=Metadata()).to_dict()


def _names(specs: Sequence[TensorSpec], outputs: Outputs, labels: Sequence[str] | None) -> dict[str, Any]:
    """Labels that the user gives must fit. The model's own are shown where they do."""
    from tosakit.inputs.data.detections import detections
    from tosakit.inputs.data.labels import best_guesses, own_guesses, own_labels

    with contextlib.suppress(*([] if labels else [UsageError])):
        if (names := labels or own_labels(specs)) and (found := detections(names, specs, outputs)) is not None:
            return {"top": [], "detections": list(map(vars, found))}
    return {"top": list(map(vars, best_guesses(labels, specs, outputs) if labels else own_guesses(specs, outputs)))}


def _named(rows: Sequence[dict[str, Any]], *, boxes: bool) -> str:
    """In columns of a fixed width, since a device that only runs models has no library for tables."""
    lines = [f"Class      Score  {'Box':<33}Label" if boxes else "Class      Score  Label"]
    for row in rows:
        box = "".join(f"{edge:<7.{3 if abs(edge) < 10 else 1}f} " for edge in row["box"]) + " " if boxes else ""
        lines.append(f"{row['index']:>5}  {row['score']:>9.4g}  {box}{printable(row['label'])}")
    return "\n".join(lines) if rows else "Nothing was detected."


def _summary(spec: TensorSpec, array: NDArray[Any]) -> str:
    import numpy as np

    heading = printable(dataclasses.replace(spec, shape=array.shape))
    heading += f", scale {spec.scale:.6g}, zero point {spec.zero_point}" if spec.scale else ""
    if array.size <= _SHOWN_IN_FULL:
        return f"{heading}\n  {np.array2string(array, max_line_width=120, precision=6, prefix='  ')}"
    peak = [int(index) for index in np.unravel_index(array.argmax(), array.shape)]
    return (
        f"{heading}\n  min {array.min():.6g}, mean {array.mean(dtype=np.float64):.6g}, max {array.max():.6g} at {peak}"
    )
