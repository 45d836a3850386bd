"""Warnings about a .tosa that a command has written. It goes to another compiler, which may take it literally."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tosakit.compiler.tosa.core.module import Module


def warn_if_unprepared(module: Module, path: str, *, had_passes: bool = True) -> None:
    if path.lower().endswith(".tosa") and not had_passes:
        remedy = "for an accelerator use `tosakit import --device`, and otherwise give --passes default"
        warnings.warn(f"no passes ran, so {path} is a literal translation; {remedy}", stacklevel=1)
