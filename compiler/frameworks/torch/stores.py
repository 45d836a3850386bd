"""The places in which a Python object keeps others, each as a mapping or a sequence that can be written."""

from __future__ import annotations

import functools
import pickle
import random
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

SEQUENCES = (list, deque, bytearray, array)
_CONTAINER_PACKAGES = {"types", "argparse", "collections", "queue", "_thread"}
_OPAQUE_PACKAGES = (sys.stdlib_module_names - _CONTAINER_PACKAGES) | {"torch", "numpy", "sympy", "tosakit", "iree"}
_CODE = (FunctionType, ModuleType, type)  # which is followed only where a function names it
_RANDOM_MODULES = ("random", "numpy", "numpy.random")


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals, attributes and modules that it names, or that a function inside it does."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


class _Variables(MutableMapping[str, Any]):
    """A closure's cells, and the globals with these names."""

    def __init__(self, cells: dict[str, Any], variables: dict[str, Any], names: Iterable[str]) -> None:
        self._cells, self._globals, self._names = cells, variables, names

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
        return (name for name in list(self._names()) if isinstance(self._owner, type) or hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


class _Whole(MutableMapping[str, Any]):
    """What can only be read and written in one piece."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._read, self._write = read, write

    def __iter__(self) -> Iterator[str]:
        yield "contents()"

    def __len__(self) -> int:
        return 1

    def __getitem__(self, name: str) -> Any:
        return self._read()

    def __setitem__(self, name: str, value: Any) -> None:
        self._write(value)

    def __delitem__(self, name: str) -> None:
        raise KeyError(name)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_opaque(module: Any) -> bool:
    return _package(module) in _OPAQUE_PACKAGES


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _is_users(module: Any) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    return not _is_opaque(module) and not _is_installed(file)


def _function_stores(function: FunctionType) -> list[Any]:
    code, variables = function.__code__, function.__globals__
    names = () if _is_opaque(variables.get("__name__")) else _names_in(code)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    package = _package(variables.get("__name__"))
    is_users = not _is_installed(code.co_filename)

    def is_followed(value: Any) -> bool:
        """A library keeps its state in its own variables."""
        if isinstance(value, ModuleType):
            return value.__name__ in _RANDOM_MODULES or _package(value.__name__) == package or is_users
        return is_users or not isinstance(value, FunctionType | type) or _package(value.__module__) == package

    followed = [name for name in names if is_followed(variables.get(name))]
    stores = [_Variables(cells, variables, _Public(variables) if is_users and "globals" in names else followed)]
    named = (variables.get(name, sys.modules.get(name)) for name in names)  # it may import one itself
    modules = [x for x in named if isinstance(x, ModuleType) and is_followed(x)]
    for module in modules:
        inner = (vars(module).get(name) for name in names)
        modules += [x for x in inner if isinstance(x, ModuleType) and is_followed(x) and x not in modules]
    watched = (x for x in modules if x.__name__ in _RANDOM_MODULES or not _is_opaque(x.__name__))
    imported = {x.__name__: _Variables({}, vars(x), names) for x in watched}
    defaults = _Attributes(function, lambda: ("__defaults__", "__kwdefaults__"))
    return [*stores, {"modules()": imported}, defaults, vars(function)]


class _Public:
    """The names in a namespace, as they are at each look, without Python's own."""

    def __init__(self, variables: Any) -> None:
        self._variables = variables

    def __iter__(self) -> Iterator[str]:
        return (name for name in list(self._variables) if name[:2] != "__" or name == "__call__")


def _class_stores(kind: type) -> list[Any]:
    """Of a library's class, only what a call can come to: its other methods lead to the whole library."""
    if _is_users(kind.__module__):
        return [_Attributes(kind, lambda: _Public(vars(kind))), {"bases()": kind.__bases__}]
    names, bases = ["forward", "__call__"], [base for base in kind.__mro__ if not _is_opaque(base.__module__)]
    for name in names:
        for method in (vars(base).get(name) for base in bases):
            while method is not None:
                code = getattr(method, "__code__", None) if isinstance(method, FunctionType) else None
                names += [other for other in (_names_in(code) if code else ()) if other not in names]
                method = getattr(method, "__wrapped__", None) if callable(method) else None
    return [_Attributes(base, functools.partial(filter, vars(base).__contains__, names)) for base in bases]


def _generator_store(value: Any) -> _Whole | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Whole(lambda: pickle.dumps(value.getstate()), lambda state: value.setstate(pickle.loads(state)))
    if isinstance(value, np.random.RandomState):
        return _Whole(lambda: pickle.dumps(value.get_state(False)), lambda state: value.set_state(pickle.loads(state)))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Whole(lambda: pickle.dumps(bits.state), lambda state: setattr(bits, "state", pickle.loads(state)))
    return None


def _refill(members: set[Any], others: frozenset[Any]) -> None:
    members.intersection_update(others)
    members.update(others)


def stores_of(value: Any) -> list[Any]:
    """None for a value that is taken as a whole. A key that ends in `()` is a step that users would not name."""
    kind = type(value)
    if isinstance(value, (dict, tuple, _Variables, *SEQUENCES)):
        return [value, vars(value)] if _is_users(kind.__module__) and hasattr(value, "__dict__") else [value]
    if isinstance(value, set):
        return [_Whole(lambda: frozenset(value), functools.partial(_refill, value))]
    if isinstance(value, ContextVar):
        return [_Whole(value.get, value.set)] if value in copy_context() else []
    if isinstance(value, FunctionType):
        return _function_stores(value)
    if isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
        return [{"self": value.__self__, "method()": getattr(value, "__func__", None)}]
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [{"function()": value.__wrapped__}]
    if isinstance(value, property):
        return [{"getter()": value.fget, "setter()": value.fset}]
    if isinstance(value, functools.partial):
        return [{"function()": value.func, "args": value.args}, value.keywords]
    if isinstance(value, type):
        return _class_stores(value)
    if isinstance(value, ModuleType):
        is_data = (name for name in _Public(vars(value)) if not isinstance(vars(value)[name], _CODE))
        return [_Variables({}, vars(value), list(is_data))] if _is_users(value.__name__) else []
    if isinstance(value, torch.nn.Module):
        return [value._parameters, value._buffers, value._modules, vars(value), {"class()": kind}]
    if isinstance(value, torch.Tensor) or _is_opaque(kind.__module__):
        return [store] if (store := _generator_store(value)) else []
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    stores = [vars(value)] if hasattr(value, "__dict__") else []
    stores += [_Attributes(value, lambda: slots)] if slots else []
    return [*stores, {"class()": kind}] if stores else []


def contents(store: Any) -> dict[Any, Any]:
    if isinstance(store, dict):
        return dict(dict.items(store))  # a subclass may compute or import what it lists
    return dict(enumerate(store) if isinstance(store, (tuple, *SEQUENCES)) else store.items())
