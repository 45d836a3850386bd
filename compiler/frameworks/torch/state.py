"""Finding a Python model's state.

`torch.export` sees only the buffers that are written in place. Any other tensor that outlives a call is passed into
the trace and out of it. What is no tensor of one shape cannot be state, and must then have no effect, which
`effects.py` proves.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from tosakit.compiler.frameworks.torch.memory import Path, Snapshot, name_of
from tosakit.runtime.base.errors import UnsupportedError

_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__


@dataclass(frozen=True)
class Changes:
    """What one call did to a model."""

    rebound: list[Path]  # to another tensor of the same shape and dtype
    written: list[Path]
    others: list[Path]
    holders: dict[Path, set[Path]]  # for a tensor that was rebound, all the places that hold the new one

    @classmethod
    def between(cls, before: Snapshot, after: Snapshot) -> Changes:
        def kind(snapshot: Snapshot, path: Path) -> Any:
            return (x.shape, x.dtype) if (x := snapshot.tensors.get(path)) is not None else snapshot

        replaced = before.replaced_in(after)
        rebound = [path for path in replaced if kind(before, path) == kind(after, path)]
        holders = {path: set(_holders(after, after.tensors[path])) for path in rebound}
        return cls(rebound, before.written(), [path for path in replaced if path not in holders], holders)


def _holders(snapshot: Snapshot, tensor: torch.Tensor) -> list[Path]:
    return [path for path, other in snapshot.tensors.items() if other is tensor]


def carried_tensors(initial: Snapshot, changes: Changes, registered: Collection[str]) -> list[list[Path]]:
    """For each tensor that has to be passed through the trace, the places that hold it."""
    # In `a, b = x, a`, b changes only from the second call on if both start as one tensor.
    groups = {other: [other] for path in changes.rebound for other in _holders(initial, initial.tensors[path])}
    for path in changes.written:
        paths = _holders(initial, tensor := initial.tensors[path])
        stays_whole = all(changes.holders.get(other, set(paths)) == set(paths) for other in paths)
        if not stays_whole or any(_overlap(tensor, other) for other in initial.tensors.values()):
            raise UnsupportedError(
                f"the model writes in place to {name_of(path)}, which shares its memory with other state; "
                "give each its own tensor, with clone()"
            )
        if any(other in changes.holders or name_of(other) not in registered for other in paths):
            groups = {first: group for first, group in groups.items() if first not in paths} | {paths[0]: paths}
    return list(groups.values())


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def extent(x: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()

    if a is b or not torch._C._is_alias_of(a, b):
        return False
    (first, end), (other_first, other_end) = extent(a), extent(b)
    return first < other_end and other_first < end


class DataAsDetach(torch.overrides.TorchFunctionMode):
    """A trace loses track of `tensor.data`, and of whatever is written to it."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _GET_DATA:
            return args[0].detach()
        if function != _SET_DATA:
            return function(*args, **(kwargs or {}))
        if not torch._C._is_alias_of(*args) or args[0].shape != args[1].shape:  # `x.data *= y` assigns x to itself
            raise UnsupportedError("the model assigns to a tensor's .data, which cannot be traced; use copy_()")
        return None
