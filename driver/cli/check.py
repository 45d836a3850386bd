"""Say which TOSA 1.0 profiles and extensions a model needs, and list each op outside TOSA 1.0, by layer.

With --device, run its passes and list each op that it cannot run instead.
The exit status is 2 if there is such an op. tosakit itself may still compile the model.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from tosakit.cli import device_flags, flags, pipeline_flags
from tosakit.runtime.base import terminal
from tosakit.runtime.base.errors import UnsupportedError

if TYPE_CHECKING:
    from tosakit.compiler.formats.conformance import Violation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_json(parser)
    device_flags.add_device(parser, "check against an accelerator")
    pipeline_flags.add_pipeline(parser, default="none")


def run(args: argparse.Namespace) -> None:
    from tosakit.building import legalize
    from tosakit.compiler.cost import support
    from tosakit.compiler.formats import conformance

    source = flags.source(args)
    record: dict[str, Any] = {"specification": conformance.SPECIFICATION, "level": conformance.LEVEL}
    if args.device:
        device, steps, rewrite = device_flags.pipeline(args)
        module, inexact = legalize.legalize(source.load(), steps, legalize.outside(device), rewrite)
        result = conformance.check(module)
        target, violations = device.name, support.violations(module, device)
        record |= {"device": device.name, "approximations": legalize.numerics_record(inexact, [])["approximations"]}
    else:
        pipeline_flags.load_plugins(args)
        result, inexact = conformance.check(pipeline_flags.optimized(source.load(), args)), []
        target, violations = f"TOSA {conformance.SPECIFICATION}", result.violations
    if args.json:
        needs = {"profiles": result.profiles, "extensions": result.extensions}
        listed = [legalize.place_of(v.origin) | {"op": v.op, "count": v.count, "reason": v.reason} for v in violations]
        flags.print_json("check", {**record, **needs, "conforms": not violations, "violations": listed})
    else:
        level = "" if args.device else f", level {conformance.LEVEL}"
        print(terminal.printable(f"{target}{level}: {'does not conform' if violations else 'conforms'}"))
        print(f"profiles:   {', '.join(result.profiles) or 'either'}")
        print(f"extensions: {', '.join(result.extensions) or 'none'}")
        if violations:
            print("\n" + _table(violations))
        if inexact:
            print("\n" + legalize.numerics_text(inexact, []))
    if count := sum(violation.count for violation in violations):
        raise UnsupportedError(f"{count} {'op is' if count == 1 else 'ops are'} outside {target}")


def _table(violations: list[Violation]) -> str:
    from tosakit.building.legalize import place_of
    from tosakit.compiler.tosa.core.origin import short_name

    rows = [(short_name(place_of(v.origin)["layer"]), v.origin.op, v.op, v.count, v.reason) for v in violations]
    return terminal.table(["layer", "source op", "TOSA op", "count", "why"], rows, "<<<><")
