"""The cache that a model sees while it is traced: its own classes, on tensors of fixed sizes."""

from __future__ import annotations

import copy
from typing import Any

import torch

from tosakit.compiler.frameworks.torch import operators
from tosakit.compiler.frameworks.torch.generation import calls
from tosakit.compiler.frameworks.torch.generation.layout import PARTS, POSITION, Layout, self_attention
from tosakit.compiler.frameworks.torch.models import Tensors


class Step:
    """One call on `tokens` tokens. If it has a `count`, only that many are real. `state` gets every update."""

    def __init__(self, layout: Layout, state: Tensors, tokens: int, count: torch.Tensor | None) -> None:
        self.layout, self.state, self.tokens, self.count = layout, state, tokens, count
        self.position = state[POSITION]
        self.positions = self.position + torch.arange(tokens, dtype=torch.int32)
        self.seen = self.position.long().reshape(())
        self._slots: dict[int, torch.Tensor] = {}
        self._wide: dict[torch.Tensor, torch.Tensor] = {}

    def cache(self) -> Any:
        cache = _copied(self.layout.template)
        if (own := self_attention(cache)) is not cache:
            cache.is_updated = dict(cache.is_updated)
            own = cache.self_attention_cache = _copied(own)
            cache.cross_attention_cache = _copied(cache.cross_attention_cache)
            for index, layer in enumerate(cache.cross_attention_cache.layers):
                for part in PARTS if f"source_keys_{index}" in self.state else ():
                    setattr(layer, part, self.by_head(f"source_{part}_{index}", getattr(layer, part).dtype))
        for index, layer in enumerate(own.layers):
            mixins = [_Attending] * (f"keys_{index}" in self.state) + [_Linear] * hasattr(layer, "conv_states")
            layer = own.layers[index] = calls.with_mixins(layer, *mixins)
            layer.step, layer.index = self, index
            if isinstance(layer, _Linear):
                layer.take_state()
        return cache

    def keep(self, cache: Any) -> None:
        for layer in self_attention(cache).layers:
            if isinstance(layer, _Linear):
                layer.give_state()
        self.state[POSITION] = self.position + (self.tokens if self.count is None else self.count)

    def real(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        return x if self.count is None else operators.first_rows(x, axis, self.count)

    def write(self, name: str, new: torch.Tensor) -> None:
        slots = self.state[name].shape[1]
        if slots not in self._slots:
            self._slots[slots] = self.positions % slots if slots in self.layout.rings else self.positions
        rows = self.real(new.float().flatten(0, 1), 1)
        self.state[name] = operators.with_rows(self.state[name], self._slots[slots], rows)

    def key_positions(self, slots: int) -> torch.Tensor:
        """Which token each slot holds once this step's are written. It is negative for a ring's unused slot."""
        numbers = torch.arange(slots, dtype=torch.int32)
        last = self.position + (self.tokens - 1)
        return last - (last + (slots - numbers)) % slots if slots in self.layout.rings else numbers

    def by_head(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return self.narrowed(self.state[name].unflatten(0, (self.layout.sequences, -1)), dtype)

    def narrowed(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """For the code of a float16 model. Attention takes the float32 original back, with `wide`."""
        self._wide[narrow := x.to(dtype)] = x
        return narrow

    def wide(self, x: torch.Tensor) -> torch.Tensor:
        return self._wide[x] if x in self._wide else x.float()


def _copied(cache: Any) -> Any:
    cache = copy.copy(cache)
    if "layers" in vars(cache):
        cache.layers = [copy.copy(layer) for layer in cache.layers]
    return cache


class _Attending:
    """Goes before a layer's own class."""

    step: Step
    index: int
    is_compileable = True
    _has_new_keys = False

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        for part, new in zip(PARTS, (keys, values), strict=True):
            self.step.write(f"{part}_{self.index}", new)
        self.keys, self.values = (self.step.by_head(f"{part}_{self.index}", keys.dtype) for part in PARTS)
        self._has_new_keys = True
        return self.keys, self.values

    def get_seq_length(self) -> torch.Tensor:
        return self.step.seen + self.step.tokens if self._has_new_keys else self.step.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return int(self.step.state[f"keys_{self.index}"].shape[1])


class _Linear:
    """For convolutions and recurrences. Their state starts as zeros, so a text is never told that it has just begun."""

    step: Step
    index: int
    conv_states: dict[int, Any]

    def take_state(self) -> None:
        self.cumulative_length_linear = self.step.seen.clone()
        for kind in ("conv_states", "recurrent_states"):
            found = {number: self.step.state.get(f"{kind}_{self.index}_{number}") for number in getattr(self, kind)}
            setattr(self, kind, {number: None if x is None else x.clone() for number, x in found.items()})

    def give_state(self) -> None:
        for kind in ("conv_states", "recurrent_states"):
            kept = getattr(self, kind).items()
            self.step.state |= {f"{kind}_{self.index}_{number}": x for number, x in kept if x is not None}

    def update_conv_state(self, new: torch.Tensor, state_idx: int = 0, **kwargs: Any) -> torch.Tensor:
        """Returns the earlier inputs and the new, and keeps the last real ones."""
        old, count = self.conv_states[state_idx], self.step.count
        both = torch.cat([old, self.step.real(new, new.ndim - 1)], -1)
        kept = torch.arange(old.shape[-1], dtype=torch.int32) + (new.shape[-1] if count is None else count)
        self.conv_states[state_idx] = both.index_select(-1, kept.clamp(0, both.shape[-1] - 1))
        return both
