"""Where the builder finds the rules of `tosa.lengths`, which stand on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(function: Function) -> Function:
    """Stands in for the builder's function of the same name, where a size varies."""
    RULES[function.__name__] = function
    return function
