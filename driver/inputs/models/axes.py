"""`dims`: the names that a user gives to the axes of a model's inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tosakit.runtime.base.errors import UsageError

Dims: TypeAlias = Mapping[str, Sequence[Any] | Mapping[int, Any]]

_LINEAR = re.compile(r"(?:([1-9]\d*)\*)?([^\W\d]\w*)([+-]\d+)?")


@dataclass(frozen=True)
class Axis:
    """Of the size `factor * name + offset`. One without a name is fixed."""

    name: str
    factor: int
    offset: int

    @classmethod
    def of(cls, given: Any, size: int) -> Axis:
        if given is None or given == "_":
            return cls("", 0, size)
        if isinstance(given, int) and given > 0:
            return cls("", 0, given)
        text = getattr(given, "__name__", given)  # a torch.export.Dim
        if not isinstance(text, str) or not (found := _LINEAR.fullmatch(text.replace(" ", ""))):
            raise UsageError(f"{given!r} cannot describe an axis; use a size, or a name as in 'batch' or '2*n + 1'")
        return cls(found[2], int(found[1] or 1), int(found[3] or 0))

    def size(self, sizes: Mapping[str, int]) -> int:
        return self.factor * sizes.get(self.name, 0) + self.offset


def axes_of(name: str, given: Any, shapes: Mapping[str, Sequence[int]]) -> list[Axis]:
    """`shapes` are those that the model has if nothing is said."""
    if name not in shapes:
        raise UsageError(f"the model has no input {name!r}; it has {', '.join(map(repr, shapes)) or 'none'}")
    rank = len(shapes[name])
    if isinstance(given, Mapping) and given.keys() <= set(range(rank)):
        given = [given.get(axis) for axis in range(rank)]
    if not isinstance(given, list | tuple) or len(given) != rank:
        raise UsageError(f"the input {name!r} has {rank} axes; give a name, a size or '_' for each")
    return list(map(Axis.of, given, shapes[name]))


def shapes_at(axes: Mapping[str, Sequence[Axis]], sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    shapes = {name: tuple(axis.size(sizes) for axis in each) for name, each in axes.items()}
    if empty := [name for name, shape in shapes.items() if min(shape, default=1) < 1]:
        raise UsageError(f"at {described(sizes)}, the input {empty[0]!r} would be {list(shapes[empty[0]])}")
    return shapes


def described(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
