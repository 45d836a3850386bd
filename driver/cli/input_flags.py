"""The flags that give a model its inputs."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.terminal import printable

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tosakit.inputs.data.datasets import DataSet
    from tosakit.inputs.models.examples import Supplier
    from tosakit.runtime.abi.signature import TensorSpec


def add_inputs(parser: argparse.ArgumentParser, otherwise: str = "") -> None:
    _group(parser).add_argument(
        "--input",
        metavar="[NAME=]FILE",
        action="append",
        default=[],
        help=f"a .npy, a .npz, an image, a WAV or raw bytes (.bin); repeat it for each input {otherwise}",
    )
    add_scaling(parser)


def add_dataset(parser: argparse.ArgumentParser, flag: str = "--dataset", help: str = "a call for each item") -> None:
    """A flag that `dataset` reads. Adding it again changes nothing."""
    if not _has(parser, "dataset"):
        kinds = (
            "a folder of images, WAVs or arrays, a stacked .npy or .npz, a WAV, or raw frames (.bin, or - for stdin)"
        )
        _group(parser).add_argument(flag, dest="dataset", metavar="PATH", help=f"{help}: {kinds}")
    add_scaling(parser)


def add_scaling(parser: argparse.ArgumentParser) -> None:
    """How what is in a file becomes what the model takes. Adding these again changes nothing."""
    if _has(parser, "normalize"):
        return
    flags = _group(parser)
    flags.add_argument(
        "--normalize",
        choices=["signed", "unit", "imagenet", "none"],
        help="scale pixels to -1..1, to 0..1, by ImageNet's statistics, or not at all (default: as the model says)",
    )
    flags.add_argument("--quantize", action="store_true", help="quantize float arrays given for quantized inputs")
    flags.add_argument(
        "--sample-rate", metavar="HZ", type=int, help="the rate of recordings (default: the model's own, or else 16000)"
    )


def _group(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    existing = (group for group in parser._action_groups if group.title == "inputs")
    return next(existing, None) or parser.add_argument_group("inputs")


def _has(parser: argparse.ArgumentParser, dest: str) -> bool:
    return any(action.dest == dest for action in parser._actions)


def dataset(args: argparse.Namespace, *, labelled: bool = True) -> DataSet | None:
    """The same one however often it is asked for, since stdin can be read only once."""
    from tosakit.inputs.data.datasets import DataSet

    if getattr(args, "dataset", None) is None:
        return None
    if "opened_dataset" not in args:
        if getattr(args, "input", None):
            raise UsageError("--input gives one call's inputs, and a data set those of many; give only one of them")
        labels = getattr(args, "labels", None) if labelled else None
        data = sys.stdin.buffer if args.dataset == "-" else args.dataset
        scaling = {name: getattr(args, name) for name in ("normalize", "quantize", "sample_rate")}
        args.opened_dataset = DataSet(data, **scaling, labels=labels, say=_say)
    opened: DataSet = args.opened_dataset
    return opened


def supplier(args: argparse.Namespace) -> Supplier | None:
    """What reads the files once the model's inputs are known. A missing one is refused now, before compiling."""
    for argument in args.input:
        if not any(map(os.path.exists, paths_in(argument))):
            raise FileError(f"cannot read the input {argument}: there is no such file")
    return functools.partial(read_inputs, args) if args.input else None


def paths_in(argument: str) -> list[str]:
    """Each file that `[NAME=]FILE` might mean, as either part may hold an equals sign."""
    parts = argument.split("=")
    return ["=".join(parts[start:]) for start in range(len(parts))]


def read_inputs(args: argparse.Namespace, specs: Sequence[TensorSpec]) -> list[NDArray[Any]]:
    from tosakit.inputs.data.array_files import InputReader

    return InputReader(specs, args.normalize, args.quantize, _say, args.sample_rate).read(args.input)


def _say(note: str) -> None:
    print(printable(note), file=sys.stderr)
