"""The state that a model's cache becomes, read off the cache that it makes for itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import cache_utils

from tosakit.compiler.frameworks.torch.models import Tensors
from tosakit.runtime.base.errors import UnsupportedError

POSITION, SOURCE_LENGTH = "position", "source_length"
PARTS = ("keys", "values")
_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
SLOTS_AT_ONCE = 16  # that the attention kernel reads


@dataclass
class Layout:
    """Keys and values are float32 `[sequences * heads, slots, size]`.

    A token has the slot of its position, modulo the slots if that is one of `rings`.
    """

    template: Any
    sequences: int
    state: Tensors = field(default_factory=dict)
    counters: dict[str, str] = field(default_factory=dict)  # what says how many slots are filled
    rings: set[int] = field(default_factory=set)
    is_recurrent: bool = False

    @classmethod
    def of(
        cls, cache: Any, sequences: int, context: int, most: int, windows: dict[int, int], *, padded: bool
    ) -> Layout:
        """For up to `most` tokens at a time. Those that only fill up a `padded` block need slots too.

        A cache may describe a window that the layer's mask does not have, so rings need the `windows` of the masks.
        """
        described = {index: getattr(x, "sliding_window", 0) for index, x in enumerate(self_attention(cache).layers)}
        rings = all(windows.get(index) == window for index, window in described.items() if window)
        layout = cls(cache, sequences, {POSITION: torch.zeros(1, dtype=torch.int32)})
        whole = _rounded_up(context + most - 1) if padded else context
        for index, layer in enumerate(self_attention(cache).layers):
            if type(layer).__name__ not in _KNOWN_LAYERS:
                raise UnsupportedError(
                    f"layer {index} of the model keeps a {type(layer).__name__}, which context= cannot hold; "
                    "leave context out, and give example inputs"
                )
            window = (rings and described[index]) or context
            slots = ring if (ring := _rounded_up(window + most - 1)) < context else whole
            layout.rings |= {slots} - {whole}
            layout._add_attention(layer, "", index, slots, POSITION)
            layout._add_linear(layer, index)
        if isinstance(cache, cache_utils.EncoderDecoderCache):
            layout.state[SOURCE_LENGTH] = torch.zeros(1, dtype=torch.int32)
            for index, layer in enumerate(cache.cross_attention_cache.layers):
                layout._add_attention(layer, "source_", index, None, SOURCE_LENGTH)
        return layout

    @property
    def of_source(self) -> list[str]:
        return [name for name, counter in self.counters.items() if counter == SOURCE_LENGTH]

    @property
    def of_text(self) -> list[str]:
        """All that the tokens so far have left, but for their number."""
        return [name for name in self.state if name not in (POSITION, SOURCE_LENGTH, *self.of_source)]

    def resize_source(self, slots: int) -> None:
        for name in self.of_source:
            self.state[name] = _zeros(len(self.state[name]), slots, self.state[name].shape[2])

    def _add_attention(self, layer: Any, prefix: str, index: int, slots: int | None, counter: str) -> None:
        for part in PARTS:
            if (x := getattr(layer, part, None)) is not None and x.ndim == 4:
                name = f"{prefix}{part}_{index}"
                self.state[name] = _zeros(self.sequences * x.shape[1], slots or x.shape[2], x.shape[3])
                self.counters[name] = counter

    def _add_linear(self, layer: Any, index: int) -> None:
        for kind in ("conv_states", "recurrent_states"):
            for number, x in getattr(layer, kind, {}).items():
                if x is not None:
                    self.state[f"{kind}_{index}_{number}"] = _zeros(self.sequences, *x.shape[1:], dtype=x.dtype)
                    self.is_recurrent |= kind == "recurrent_states"


def self_attention(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _rounded_up(slots: int) -> int:
    return -(-slots // SLOTS_AT_ONCE) * SLOTS_AT_ONCE
