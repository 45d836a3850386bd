"""`@custom_op`, which gives `ImportOptions.custom_ops` its default.

An import reads only its own options, so whoever holds those can tell whether the user's code has a say in it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from tosakit.runtime.base.errors import UsageError

CustomOps: TypeAlias = Mapping[str, Callable[[Any], Any]]
Function = TypeVar("Function", bound=Callable[[Any], Any])

_declared: dict[str, Callable[[Any], Any]] = {}


def custom_op(name: str) -> Callable[[Function], Function]:
    """Declare a function that lowers the TFLite custom op `name` in later imports, in place of any earlier one.

    It takes a `CustomOp`, and returns a tensor of the builder for each output.
    """
    if not isinstance(name, str):
        raise UsageError('custom_op needs the name of the op, as in @tosakit.custom_op("Swish")')

    def declare(function: Function) -> Function:
        _declared[name] = function
        return function

    return declare


def declared_custom_ops() -> CustomOps:
    """A copy, which later declarations leave alone."""
    return dict(_declared)
