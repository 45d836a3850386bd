"""The operands of an ATen op, in their lists and dicts. Torch's pytrees take ten times as long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [leaf for part in value for leaf in leaves_of(part)]
    return leaves_of(list(value.values())) if isinstance(value, dict) else [value]


def mapped(kinds: type | tuple[type, ...], function: Callable[[Any], Any], value: Any) -> Any:
    """With `function` applied to the leaves of these kinds."""
    if isinstance(value, (list, tuple)):
        parts = [mapped(kinds, function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, dict):
        return {key: mapped(kinds, function, part) for key, part in value.items()}
    return function(value) if isinstance(value, kinds) else value
