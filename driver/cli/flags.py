"""The flags that several commands share, and what they turn into."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tosakit.cli import pipeline_flags
from tosakit.runtime.base.errors import FileError, UsageError

if TYPE_CHECKING:
    from tosakit.building.compile import Recipe
    from tosakit.inputs.models.sources import Source
    from tosakit.runtime.executable import Entry

SCHEMA_VERSION = 1


def add_model(parser: argparse.ArgumentParser, nargs: str | None = None, *, compiled: bool = False) -> None:
    """MODEL, its shapes and sizes, and `--signature`, which `source` reads."""
    kinds = f"{'.vmfb, ' * compiled}.tflite, .onnx, .keras, .h5, .pt2, .mlir, .mlirbc or .tosa"
    parser.add_argument("model", metavar="MODEL", nargs=nargs, help=f"a {kinds} file, or a SavedModel folder")
    parser.add_argument(
        "--input-shape",
        metavar="NAME=8x224x224x3",
        type=_input_shape,
        action="append",
        default=[],
        help="fix an input's shape; repeat it for several inputs (default: a dynamic batch is 1)",
    )
    parser.add_argument("--signature", metavar="NAME", help="which of the model's signatures (default: the first)")
    sizes = parser.add_argument_group("several sizes")
    meaning = "name an input's axes; a number fixes an axis, and _ keeps it. Without --sizes, `cost` gives formulas"
    sizes.add_argument("--dims", metavar="INPUT=_,seq", type=_dims, action="append", default=[], help=meaning)
    meaning = "the sizes of a named axis to compile; a call picks one by its shapes"
    sizes.add_argument("--sizes", metavar="seq=16,64", type=_sizes, action="append", default=[], help=meaning)
    meaning = "a call may be shorter than a compiled size along this axis"
    sizes.add_argument("--pad", metavar="seq", type=_names, action="extend", default=[], help=meaning)


def add_build(parser: argparse.ArgumentParser) -> None:
    """`--target`, `--backend` and `--threads`."""
    targets = "a CPU such as x86-64-v3, aarch64 or cortex-m4, or vulkan, cuda, rocm or metal (default: host)"
    parser.add_argument("--target", default="host", help=targets)
    parser.add_argument(
        "--backend", choices=["tuned", "iree"], default="tuned", help="tosakit's CPU kernels (default), or IREE's"
    )
    add_threads(parser)


def add_recipe(parser: argparse.ArgumentParser) -> None:
    """Every flag that decides how a model is compiled, which `recipe` reads."""
    add_build(parser)
    add_float_abi(parser)
    parser.add_argument("--no-winograd", action="store_true", help="compute 3x3 convolutions directly")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor fill the compile cache")
    pipeline_flags.add_pipeline(parser)


def add_float_abi(parser: argparse.ArgumentParser) -> None:
    meaning = "of a Cortex-M, as GCC's -mfloat-abi (default: hard, if the core can have an FPU)"
    parser.add_argument("--float-abi", choices=["hard", "softfp", "soft"], help=meaning)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", metavar="N", type=positive(int), help="CPU threads (default: the cores available)")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def source(args: argparse.Namespace, model: str | None = None) -> Source:
    """The model that `add_model`'s flags name. `model` picks one where the command takes several."""
    from tosakit.inputs.models.sources import Source

    if "plugin" in args:  # first, since the import options take in the custom ops that a plugin lowers
        pipeline_flags.load_plugins(args)
    for_formulas = args.command == "cost" and not args.sizes
    shaping: dict[str, Any] = {
        "dims": None if for_formulas else dict(args.dims),
        "sizes": dict(args.sizes),
        "pad": args.pad,
    }
    return Source.of(model or args.model, input_shapes=dict(args.input_shape), signature=args.signature, **shaping)


def recipe(args: argparse.Namespace, tune_seconds: float = 0.0) -> Recipe:
    from tosakit.building.compile import Recipe
    from tosakit.compiler.backend import BuildOptions

    options = BuildOptions(
        args.target, args.backend, args.threads, tune_seconds, not args.no_winograd, float_abi=args.float_abi
    )
    pipeline_flags.load_plugins(args)
    passes = args.passes if pipeline_flags.is_plain(args) else None
    return Recipe(
        lambda module: pipeline_flags.optimized(module, args), passes, options, not args.no_cache, args.dump_ir
    )


def entry(args: argparse.Namespace) -> Callable[[], Entry]:
    """What compiles the model, or opens the .vmfb without loading the compiler. A missing model is refused now."""
    from tosakit.inputs.models.compiled import open_entry

    if not args.model.lower().endswith(".vmfb") or os.path.isdir(args.model):
        model = source(args)
        return lambda: recipe(args).build(model)
    defaults = {"passes": "default", "backend": "tuned"}
    shaping = ("input_shape", "dims", "sizes", "pad", "no_winograd", "plugin")
    watching = ("verify_each", "stats", "explain", "diff", "dump_ir", "graph")
    as_it_is = defaults.items() <= vars(args).items() and not any(vars(args)[key] for key in shaping + watching)
    return lambda: open_entry(args.model, args.signature, args.threads, args.target, as_it_is=as_it_is)


def check_output(path: str, *sources: str | os.PathLike[str]) -> None:
    """Refuse now, and not after a long compilation, an output that cannot be written or that is also an input."""
    if os.path.isdir(path):
        raise FileError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise FileError(f"cannot write {path}: its folder does not exist")
    if os.path.exists(path) and any(os.path.exists(other) and os.path.samefile(path, other) for other in sources):
        raise UsageError(f"the output {path} is also an input; choose another name with -o")


def check_outside(path: str, dataset: str) -> None:
    """Arrays that are written into a data set's folder could replace an item, and would be read as one."""
    if os.path.isdir(dataset) and Path(path).resolve().is_relative_to(Path(dataset).resolve()):
        raise UsageError(f"the output {path} would become an item of the data set {dataset}; write it elsewhere")


def print_json(command: str, fields: Mapping[str, Any], *, one_line: bool = False) -> None:
    """One strict JSON object, headed by its schema's name and version."""
    whole = {"schema": f"tosakit.{command}", "version": SCHEMA_VERSION, **_strict(fields)}
    print(json.dumps(whole, indent=None if one_line else 2), flush=one_line)


def positive(kind: type[int] | type[float]) -> Any:
    """An argparse type for a finite number above zero."""

    def parse(text: str) -> float:
        try:
            if 0 < (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive {'integer' if kind is int else 'number'}")

    return parse


def _input_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[1-9]\d{0,17}([x×,][1-9]\d{0,17})*", sizes, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=8x224x224x3")
    return name, tuple(map(int, re.split("[x×,]", sizes)))


def _dims(text: str) -> tuple[str, list[str | int | None]]:
    name, _, listed = text.rpartition("=")
    axes = _names(listed)
    if not name or not all(axis.isidentifier() or (axis.isdecimal() and int(axis) > 0) for axis in axes):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=batch,seq_len")
    return name, [None if axis == "_" else int(axis) if axis.isdecimal() else axis for axis in axes]


def _sizes(text: str) -> tuple[str, list[int]]:
    name, _, listed = (part.strip() for part in text.rpartition("="))
    if not name.isidentifier() or not all(size.isdecimal() and int(size) > 0 for size in _names(listed)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form seq=16,32,64")
    return name, list(map(int, _names(listed)))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
