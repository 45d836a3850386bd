"""`--device`, whose passes run after those of `--passes`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from tosakit.cli import pipeline_flags

if TYPE_CHECKING:
    from tosakit.building.legalize import Rewrite
    from tosakit.compiler.cost.device import Device
    from tosakit.passes import Pass


def add_device(parser: argparse.ArgumentParser, purpose: str, *, required: bool = False) -> None:
    choices = "ethos-u55-128, ethos-u85-256 or a TOML file"
    parser.add_argument("--device", metavar="NAME_OR_FILE", required=required, help=f"{purpose}: {choices}")


def pipeline(args: argparse.Namespace) -> tuple[Device, list[Pass], Rewrite]:
    """The device, every pass to run, and what runs them as `--stats`, `--explain` and the like ask."""
    from tosakit.building.legalize import steps_of
    from tosakit.compiler.cost.device import Device
    from tosakit.pipeline.spec import resolve

    device, catalog = Device.load(args.device), pipeline_flags.load_plugins(args)
    steps = [*resolve(args.passes, catalog), *steps_of(device, catalog)]
    return device, steps, lambda module, chosen: pipeline_flags.optimized(module, _with_passes(args, list(chosen)))


def _with_passes(args: argparse.Namespace, steps: list[Pass]) -> argparse.Namespace:
    args.passes = steps
    return args
