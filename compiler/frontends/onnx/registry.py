"""The table of lowerings, and what each is told about its op."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tosakit.compiler.frontends.onnx import ops
from tosakit.compiler.frontends.onnx.graphs import Operator
from tosakit.compiler.frontends.onnx.values import Item, Value
from tosakit.compiler.tosa.core.types import DType
from tosakit.runtime.base.errors import BuildError, UnsupportedError

if TYPE_CHECKING:
    from tosakit.compiler.frontends.onnx.scopes import Scope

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
class Node:
    """One use of an op."""

    operator: Operator
    inputs: Sequence[Item]
    scope: Scope

    @property
    def opset(self) -> int:
        return self.scope.opsets.get("", 0)

    def dtype(self, position: int = 0) -> DType:
        """ONNX's own, of an input."""
        value = self.inputs[position]
        assert isinstance(value, Value)
        return value.dtype

    def wants(self, position: int) -> bool:
        return any(self.operator.outputs[position : position + 1])

    def bound(self, proven: int, output: int = 0) -> int:
        """The most that a computed size may be: what the user states for the output, or else what is `proven`."""
        name = self.operator.outputs[output]
        if stated := self.scope.context.bounds.get(name):
            return stated[0]
        if proven > MOST_COMPUTED and self.scope.inside:
            raise UnsupportedError("its size must be known at compile time; export the model with a constant there")
        if proven > MOST_COMPUTED:
            raise UnsupportedError(
                f"the size of {name!r} depends on the data; state the most that it may be, as in "
                f"--input-shape {name}=1000, or input_shapes={{{name!r}: [1000]}}"
            )
        return proven

    def apply(self, name: str, *inputs: Any, **attributes: Any) -> Any:
        """The first result of another op, which becomes a source op of its own in this layer. All are `Value`s."""
        return self.scope.apply(self.operator.layer, name, inputs, attributes)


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
