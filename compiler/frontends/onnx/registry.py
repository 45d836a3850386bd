"""The table of lowerings, and the ways in which one refuses its op."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

from tosakit.compiler.frontends.onnx import ops
from tosakit.runtime.base.errors import BuildError, UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])
Takes = Literal["numbers", "elements", "values"]
MOST_COMPUTED = 1 << 20  # a looser bound on a computed size says only that nothing is known of it


class MisfitError(UnsupportedError):
    """An op is given shapes or attributes with which ONNX Runtime would fail too."""


class MissingOpError(UnsupportedError):
    """An op that has no lowering was reached."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise BuildError(complaint)


def padded(inputs: Sequence[Any], count: int) -> list[Any]:
    """With None for the optional inputs that are left out at the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def refuse_any(**features: object) -> None:
    """For inputs and attributes that a lowering takes only if they are left out or off."""
    for name, given in features.items():
        if given is not None and given != 0:
            raise UnsupportedError(f"its {name} is not supported; export or optimize the model without that")


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    takes: Takes = "numbers"
    like: int = 0
    draws: bool = False

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


_LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str, takes: Takes = "numbers", like: int = 0, draws: bool = False) -> Callable[[Function], Function]:
    """Register a function for ops, named as `Conv` or `com.microsoft::FusedConv`.

    It gets the `Node`, the inputs by position, and the attributes by their names in snake case. An attribute that it
    has no parameter for is refused. An input is a `Value`'s `numbers` or `elements`, or the item itself, as it `takes`.

    It returns a result or a list of them: items, or tensors that take the type of the input `like` if they can.
    With NotImplemented, the op's definition in ONNX is used instead. An op that `draws` random numbers is never moved.
    """

    def register(function: Function) -> Function:
        _LOWERINGS.update(dict.fromkeys(names, Lowering(function, takes, like, draws)))
        return function

    return register


@cache
def built_in() -> Mapping[str, Lowering]:
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return _LOWERINGS
