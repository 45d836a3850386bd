"""The table of legalizations, found in the modules of this package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.rewriting import Pattern

Legalization = Callable[[Op], Tensor | Sequence[Tensor] | None]
Function = TypeVar("Function", bound=Legalization)

EXPANSIONS: list[Pattern] = []
LEGALIZATIONS: list[Pattern] = []


def expands(*names: str) -> Callable[[Function], Function]:
    """As `legalizes`, for what no back end can do as it stands. These run before our kernels take their ops."""
    return _registering(EXPANSIONS, names)


def legalizes(*names: str) -> Callable[[Function], Function]:
    """Register a function that returns the replacement of an op that is left to IREE, or None to leave it.

    A name is an op's, as "tosa.gather", or a `tosa.custom`'s operator, as "tosakit.top_k".
    """
    return _registering(LEGALIZATIONS, names)


def _registering(table: list[Pattern], names: Sequence[str]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.append(Pattern(function, names))
        return function

    return register
