"""The tables of rewrites for what a back end lacks."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.rewriting import Pattern

Function = TypeVar("Function", bound=Callable[[Op], Tensor | Sequence[Tensor] | None])


class Rules:
    """The rules that the modules of one package register. Each returns an op's replacement, or None to leave it."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._registered: list[Pattern] = []

    def __call__(self, *names: str) -> Callable[[Function], Function]:
        """A name is an op's, as "tosa.gather", or a `tosa.custom`'s operator, as "tosakit.top_k"."""

        def register(function: Function) -> Function:
            self._registered.append(Pattern(function, names))
            return function

        return register

    @cached_property
    def patterns(self) -> list[Pattern]:
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return self._registered


expands = Rules("tosakit.compiler.backend.expansions")  # for every back end, before our kernels take their ops
legalizes = Rules("tosakit.compiler.backend.iree.legalize")  # for the ops that are left to IREE
