"""Implementations of ops that cannot overlook an attribute."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from tosakit.runtime.base.errors import UnsupportedError

Result = TypeVar("Result")


class Strict(Generic[Result]):
    """A function of an op's operands. Its keyword-only parameters are the attributes that it reads, and maybe `dtype`.

    An attribute with a dialect's prefix is a note, which does not change the op's meaning.
    """

    def __init__(self, name: str, function: Callable[..., Result]) -> None:
        self._name, self._function = name, function
        parameters = inspect.signature(function).parameters.values()
        self._keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}

    def unread(self, attrs: Mapping[str, Any]) -> list[str]:
        return [key for key in attrs if key not in self._keywords and key != "dtype" and "." not in key]

    def __call__(self, *operands: Any, **attrs: Any) -> Result:
        if unread := self.unread(attrs):
            raise UnsupportedError(f"{self._name} with the attribute {unread[0]} is not supported; leave that out")
        return self._function(*operands, **{key: attrs[key] for key in attrs.keys() & self._keywords})
