"""A model run by its own framework: what `verify` and `bench` compare with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray


class Reference(Protocol):
    """Arrays come and go flat, in the order of the imported module's signature."""

    name: str

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]: ...

    def reset(self) -> None:
        """Restore the initial state."""

    def layers(self, arrays: Sequence[NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Run once and return the inner tensors with these tap keys. One that cannot be had is left out."""
