"""The places in which a Python object keeps others, each as a mapping or a sequence that can be written."""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OPAQUE_PACKAGES = (sys.stdlib_module_names - {"types", "argparse"}) | {"torch", "numpy", "sympy", "tosakit", "iree"}


class _Variables(MutableMapping[str, Any]):
    """A function's closure and, unless it belongs to an installed package, the globals that it names."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__
        self._names = () if code.co_filename.startswith(_INSTALLED) else code.co_names

    def __iter__(self) -> Iterator[str]:
        for name, cell in self._cells.items():
            with suppress(ValueError):  # not assigned yet
                _ = cell.cell_contents
                yield name
        yield from (name for name in self._names if name in self._globals and name not in self._cells)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return self._cells[name].cell_contents if name in self._cells else self._globals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        else:
            del self._globals[name]


class _Attributes(MutableMapping[str, Any]):
    """Those of a class, or those that an object keeps outside its `__dict__`."""

    def __init__(self, owner: Any, names: Callable[[], Iterable[str]]) -> None:
        self._owner, self._names = owner, names

    def __iter__(self) -> Iterator[str]:
        return (name for name in list(self._names()) if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


def _is_opaque(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not _is_opaque(kind) and not file.startswith(_INSTALLED)


def stores_of(value: Any) -> list[Any]:
    """None for a value that is taken as a whole. A key that ends in `()` is a step that users would not name."""
    kind = type(value)
    if isinstance(value, dict | list | tuple | deque):
        return [value]
    if isinstance(value, FunctionType):
        return [_Variables(value), _Attributes(value, lambda: ("__defaults__", "__kwdefaults__")), vars(value)]
    if isinstance(value, MethodType):
        return [{"self": value.__self__, "method()": value.__func__}]
    if isinstance(value, functools.partial):
        return [{"function()": value.func, "args": value.args}, value.keywords]
    if isinstance(value, type):
        own = _Attributes(value, lambda: (name for name in vars(value) if name[:2] != "__" or name == "__call__"))
        return [own, {"bases()": value.__bases__}] if _is_users(value) else []
    shared = [{"class()": kind}] if _is_users(kind) else []
    if isinstance(value, torch.nn.Module):
        return [value._parameters, value._buffers, value._modules, vars(value), *shared]
    if isinstance(value, torch.Tensor | ModuleType) or _is_opaque(kind):
        return []
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    stores = [vars(value)] if hasattr(value, "__dict__") else []
    stores += [_Attributes(value, lambda: slots)] if slots else []
    return [*stores, *shared] if stores else []


def contents(store: Any) -> dict[Any, Any]:
    return dict(enumerate(store) if isinstance(store, list | tuple | deque) else store.items())
