"""Finding and replacing the tensors in nested arguments and results.

torch's pytrees know only registered types. This walk also enters plain objects, such as the
key-value caches of Hugging Face models.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

Path = tuple[str | int, ...]


def leaves(tree: Any, path: Path = (), parents: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Each tensor or NumPy array, with the keys that lead to it."""
    if isinstance(tree, torch.Tensor | np.ndarray):
        yield path, tree
    elif id(tree) not in parents:
        for key, child in _children(tree):
            yield from leaves(child, (*path, key), (*parents, id(tree)))


def replace_leaves(tree: Any, replacement: Callable[[], Any], parents: tuple[int, ...] = ()) -> Any:
    """A copy of `tree` that takes its tensors from `replacement`, in the order of `leaves`."""
    if isinstance(tree, torch.Tensor | np.ndarray):
        return replacement()
    if id(tree) in parents or not (children := _children(tree)):
        return tree
    new = {key: replace_leaves(child, replacement, (*parents, id(tree))) for key, child in children}
    if isinstance(tree, tuple | list):
        return type(tree)(*new.values()) if hasattr(tree, "_fields") else type(tree)(new.values())
    if type(tree) is dict:
        return new
    result = copy.copy(tree)
    for key, child in new.items():
        if isinstance(tree, Mapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # also for frozen dataclasses
    return result


def named(tree: Any, stem: str) -> dict[str, Any]:
    """The leaves by distinct dotted names, such as `logits`, `output_1` or `past_key_values.layers.0.keys`."""
    result: dict[str, Any] = {}
    for path, leaf in leaves(tree):
        first = stem if not path else f"{stem}_{path[0]}" if isinstance(path[0], int) else path[0]
        result[distinct(".".join(map(str, (first, *path[1:]))), result)] = leaf
    return result


def distinct(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name += "_"
    return name


def _children(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, tuple | list):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if callable(tree) or isinstance(tree, ModuleType | enum.Enum):
        return []
    names = getattr(tree, "__dict__", None) or getattr(tree, "__dataclass_fields__", ())
    return [(name, getattr(tree, name)) for name in names if not name.startswith("_")]
