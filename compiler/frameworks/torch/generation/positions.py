"""Looking up a step's positions, in models that take the cache's length for a Python number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tosakit.compiler.frameworks.torch.generation.cache import Step

_ADDITIONS = ("add", "__add__", "__radd__")


class PositionLookups(torch.overrides.TorchFunctionMode):
    """A range or a slice from `seen + a` to `seen + b` has a known size, though its ends are tensors.

    The tokens that fill up a block may lie beyond the last position's embedding, so their lookups are clamped. The
    real ones are checked apart.
    """

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._is_padded = step.count is not None
        self._offsets = WeakIdKeyDictionary({step.seen: 0})

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.embedding:
            args = self._clamped(args[0], len(args[1])), *args[1:]
        elif function is torch.arange and len(args) == 2 and (count := self._distance(*args)):
            return torch.arange(count, **kwargs) + args[0].to(kwargs.get("dtype") or args[0].dtype)
        elif function is torch.Tensor.__getitem__:
            args = self._without_moving_slices(*args)
        result = function(*args, **kwargs)
        is_sum = getattr(function, "__name__", "") in _ADDITIONS and not kwargs and self._is_tracked(args[0])
        if is_sum and type(args[1]) is int and args[1] >= 0:  # a negative end of a slice would count from the back
            self._offsets[result] = self._offsets[args[0]] + args[1]
        return result

    def _without_moving_slices(self, x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(isinstance(part, slice) for part in parts):
            return x, index
        for axis, part in enumerate(parts):
            if part.step is None and (count := self._distance(part.start, part.stop)):
                x = x.index_select(axis, self._clamped(torch.arange(count) + part.start, x.shape[axis]))
                parts[axis] = slice(None)
        return x, tuple(parts)

    def _distance(self, start: Any, stop: Any) -> int:
        """Zero unless it is known and positive."""
        if not (self._is_tracked(start) and self._is_tracked(stop)):
            return 0
        return max(int(self._offsets[stop] - self._offsets[start]), 0)

    def _is_tracked(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x in self._offsets

    def _clamped(self, positions: torch.Tensor, size: int) -> torch.Tensor:
        return positions.clamp(0, size - 1) if self._is_padded else positions
