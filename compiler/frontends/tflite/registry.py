"""The table of lowerings: one plain function per TFLite op, found in the modules of `ops/`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias, TypeVar

from tosakit.compiler.frontends.tflite import ops
from tosakit.compiler.frontends.tflite.node import Node
from tosakit.compiler.frontends.tflite.values import Value

Lower = Callable[[Node], Value | Sequence[Value]]
Function = TypeVar("Function", bound=Lower)
Types = Literal["numeric", "moved", "any"]


@dataclass(frozen=True)
class Lowering:
    name: str
    is_custom: bool
    function: Lower
    ignores: Collection[str]
    types: Types
    note: str


Lowerings: TypeAlias = dict[tuple[str, bool], Lowering]  # by name, and by whether the op is custom

_BUILT_IN: Lowerings = {}


def lowering(
    *names: str, custom: bool = False, ignores: Collection[str] = (), types: Types = "numeric", note: str = ""
) -> Callable[[Function], Function]:
    """Register a function that takes a `Node` and returns the op's result, or a list of them.

    An option that is set, not read by the function and not in `ignores` is refused. `note` is for
    the table of ops. `types` says what the function can be given:

    - "numeric": bools, floats, signed integers and uint8;
    - "moved": it only moves elements, so also the wider unsigned types, and each part of a complex tensor;
    - "any": whatever the file holds, as `node.values`.
    """

    def register(function: Function) -> Function:
        for name in names:
            _BUILT_IN[name, custom] = Lowering(name, custom, function, ignores, types, note)
        return function

    return register


@cache
def built_in() -> Lowerings:
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return dict(_BUILT_IN)
