"""The flags that give a model its inputs."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tosakit.runtime.base.errors import FileError
from tosakit.runtime.base.terminal import printable

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tosakit.inputs.examples import Supplier
    from tosakit.runtime.abi.signature import TensorSpec


def add_inputs(parser: argparse.ArgumentParser, otherwise: str = "") -> None:
    flags = parser.add_argument_group("inputs")
    flags.add_argument(
        "--input",
        metavar="[NAME=]FILE",
        action="append",
        default=[],
        help=f"a .npy, a .npz, an image or raw bytes (.bin); repeat it for each input {otherwise}",
    )
    flags.add_argument(
        "--normalize",
        choices=["signed", "unit", "imagenet", "none"],
        help="scale an image's pixels to -1..1 (default for floats), to 0..1, by ImageNet's statistics, or not at all",
    )
    flags.add_argument("--quantize", action="store_true", help="quantize float arrays given for quantized inputs")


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
    from tosakit.inputs.array_files import InputReader

    reader = InputReader(specs, args.normalize, args.quantize, lambda note: print(printable(note), file=sys.stderr))
    return reader.read(args.input)
