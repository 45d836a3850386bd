"""A copy of a model's state, from which its calls can go on later."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tosakit.runtime.abi.manifest import StateVariable
from tosakit.runtime.base.errors import UsageError


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What `Executable.snapshot` returns. Users pickle it, so its module, name and fields stay."""

    model: str
    arrays: dict[str, NDArray[Any]] = field(repr=False)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def take(model: str, variables: Sequence[StateVariable], state: Mapping[str, NDArray[Any]]) -> Snapshot:
    def in_use(variable: StateVariable) -> NDArray[Any]:
        array = state[variable.name]
        if not variable.counter:
            return array
        return array[(slice(None),) * variable.axis + (slice(max(int(state[variable.counter].max()), 0)),)]

    return Snapshot(model, {variable.name: in_use(variable).copy() for variable in variables})


def check(snapshot: object, model: str) -> None:
    if not isinstance(snapshot, Snapshot):
        raise UsageError(f"restore takes what snapshot() returned, not {type(snapshot).__name__}")
    if snapshot.model != model:
        raise UsageError("the snapshot is of another model; restore it in the executable that it was taken from")


def put(snapshot: Snapshot, state: Mapping[str, NDArray[Any]]) -> None:
    for name, array in snapshot.arrays.items():
        corner: Any = (*map(slice, array.shape), ...)
        state[name][corner] = array
