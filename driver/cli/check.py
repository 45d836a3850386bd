"""Say which TOSA 1.0 profiles and extensions a model needs, and list each op outside TOSA 1.0, by layer.

The exit status is 2 if there is such an op. tosakit itself may still compile the model.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from tosakit.cli import flags, pipeline_flags
from tosakit.runtime.base import terminal
from tosakit.runtime.base.errors import UnsupportedError

if TYPE_CHECKING:
    from tosakit.compiler.formats.conformance import Violation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_json(parser)
    pipeline_flags.add_pipeline(parser, default="none")


def run(args: argparse.Namespace) -> None:
    from tosakit.compiler.formats import conformance
    from tosakit.compiler.tosa.origin import short_name

    result = conformance.check(pipeline_flags.optimized(flags.source(args).load(), args))
    violations = list(map(_fields, result.violations))
    if args.json:
        target = {"specification": conformance.SPECIFICATION, "level": conformance.LEVEL}
        needs = {"profiles": result.profiles, "extensions": result.extensions}
        flags.print_json("check", {**target, **needs, "conforms": not violations, "violations": violations})
    else:
        verdict = "does not conform" if violations else "conforms"
        print(f"TOSA {conformance.SPECIFICATION}, level {conformance.LEVEL}: {verdict}")
        print(f"profiles:   {', '.join(result.profiles) or 'either'}")
        print(f"extensions: {', '.join(result.extensions) or 'none'}")
        if violations:
            header = ["layer", "source op", "TOSA op", "count", "why"]
            rows = [list((row | {"layer": short_name(row["layer"])}).values()) for row in violations]
            print("\n" + terminal.table(header, rows, "<<<><"))
    if count := sum(violation.count for violation in result.violations):
        raise UnsupportedError(
            f"{count} {'op is' if count == 1 else 'ops are'} outside TOSA {conformance.SPECIFICATION}"
        )


def _fields(violation: Violation) -> dict[str, Any]:
    origin = violation.origin
    place = {"layer": origin.layer or (origin.file and f"{origin.file}:{origin.line}"), "source_op": origin.op}
    return {**place, "op": violation.op, "count": violation.count, "reason": violation.reason}
