"""Finding a Python model's state.

`torch.export` sees only the buffers that are written in place. Any other tensor that outlives a call is passed into
the trace and out of it. What is no tensor of one shape cannot be state, and must then have no effect.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tosakit.compiler.frameworks.torch.memory import Path, Sandbox, Snapshot, assign, name_of
from tosakit.runtime.base.errors import UnsupportedError

_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__
_PROBED_CALLS = 3
_REMEDY = "keep state in tensors that exist before the first call and keep their shape and dtype"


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


def require_no_effect(root: Any, call: Callable[..., Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]) -> None:
    """The compiled model sees what is not a tensor as its first call does. Check on a few calls that this is harmless.

    A table that is built on first use passes, and so does a result that is kept to be looked at.
    """
    generator = torch.Generator().manual_seed(0)
    first = [_unlike(x, generator) for x in inputs]
    later = [[x + _unlike(x, generator) if x.is_floating_point() else x for x in inputs] for _ in range(_PROBED_CALLS)]

    def run(forget: bool, calls: Sequence[Sequence[torch.Tensor]]) -> tuple[list[torch.Tensor], list[list[Path]]]:
        results, changed = [], []
        with Sandbox(root).entered(), torch.no_grad(), torch.random.fork_rng([]):
            for tensors in calls:
                before = Snapshot(root)
                results += [y.clone() for y in call(*(x.clone() for x in tensors))]
                changes = Changes.between(before, after := Snapshot(root))
                changed.append(changes.others)
                if forget:
                    before.restore()
                    for path in changes.rebound:
                        assign(root, path, after.tensors[path])
        return results, changed

    try:
        calls = [first, *later]
        compiled, _ = run(True, calls)
    except (RuntimeError, IndexError, ValueError):  # the model is particular about its inputs' values
        calls = [list(inputs)] * (1 + _PROBED_CALLS)
        compiled, _ = run(True, calls)
    eager, changed = run(False, calls)
    if len(eager) != len(compiled) or not all(map(_agree, eager, compiled)):
        raise UnsupportedError(f"the model's results depend on {_listed(changed[0])}, which a call changes; {_REMEDY}")
    if changed[-1]:
        warnings.warn(
            f"each call of the model changes {_listed(changed[-1])}, which stays as it is now in the compiled model. "
            f"That made no difference in {len(calls)} calls; if it does later, {_REMEDY}",
            stacklevel=2,
        )


def _unlike(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.rand(x.shape, generator=generator, dtype=x.dtype) if x.is_floating_point() else (x == 0).to(x.dtype)


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, 1e-6, 0, equal_nan=True)


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join(list(dict.fromkeys(map(name_of, paths)))[:3])
