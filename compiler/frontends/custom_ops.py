"""`@custom_op`, which gives `ImportOptions.custom_ops` its default.

An import reads only its own options, so whoever holds those can tell whether the user's code has a say in it.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base.errors import Error, UnsupportedError, UsageError

CustomOps: TypeAlias = Mapping[str, Callable[[Any], Any]]
Function = TypeVar("Function", bound=Callable[[Any], Any])

_declared: dict[str, Callable[[Any], Any]] = {}


def custom_op(name: str) -> Callable[[Function], Function]:
    """Declare a function that lowers the TFLite or ONNX op `name` in later imports, in place of any earlier one.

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


def call_custom(function: Callable[[Any], Any], op: Any, outputs: int) -> list[Tensor]:
    """The results of a user's lowering, whose mistakes become errors that name it."""
    label = getattr(function, "__name__", repr(function))
    try:
        returned = function(op)
    except Exception as error:
        raise UnsupportedError(f"its lowering {label} failed: {_describe(error)}") from error
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(results) != outputs or not all(isinstance(result, Tensor) for result in results):
        raise UnsupportedError(
            f"its lowering {label} must return a tensor for each of {outputs} outputs, but returns {returned!r}"
        )
    return results


def _describe(error: Exception) -> str:
    """The cause, and the line of the user's function that led to it."""
    cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return f"{cause} ({frames[0].filename}:{frames[0].lineno})" if frames else cause
