"""Warnings about a .tosa that a command has written. It goes to another compiler, which may take it literally."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tosakit.compiler.formats.conformance import Violation
    from tosakit.compiler.tosa.core.module import Module


def warn_if_unprepared(module: Module, path: str, *, had_passes: bool = True) -> None:
    from tosakit.compiler.formats import conformance

    if not path.lower().endswith(".tosa"):
        return
    if outside := conformance.check(module).violations:
        warnings.warn(f"{first_of(outside, 'TOSA 1.0')}; `tosakit check` lists them", stacklevel=1)
    if not had_passes:
        remedy = "for an accelerator use `tosakit import --device`, and otherwise give --passes default"
        warnings.warn(f"no passes ran, so {path} is a literal translation; {remedy}", stacklevel=1)


def first_of(violations: Sequence[Violation], target: str) -> str:
    count, first = sum(violation.count for violation in violations), violations[0]
    ops = "op is" if count == 1 else "ops are"
    return f"{count} {ops} outside {target}, such as {first.op} of {first.origin}, as {first.reason}"
