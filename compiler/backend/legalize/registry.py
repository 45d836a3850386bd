"""The table of legalizations, found in the modules of this package."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from tosakit.compiler.tosa import Op, Tensor

Legalization = Callable[[Op], Tensor | Sequence[Tensor] | None]
Function = TypeVar("Function", bound=Legalization)

LEGALIZATIONS: defaultdict[str, list[Legalization]] = defaultdict(list)


def legalizes(*names: str) -> Callable[[Function], Function]:
    """Register a function that returns an op's replacement, or None to leave it.

    A name is an op's, as "tosa.gather", or a `tosa.custom`'s operator, as "tosakit.top_k".
    """

    def register(function: Function) -> Function:
        for name in names:
            LEGALIZATIONS[name].append(function)
        return function

    return register
