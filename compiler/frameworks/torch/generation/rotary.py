"""Rotary frequencies that change with the length of the text, as functions of that length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@dataclass(frozen=True)
class Frequencies:
    """The buffer `name` holds `short` for a text of up to `limit` tokens."""

    name: str
    kind: str
    limit: int
    short: torch.Tensor
    config: Any
    layer_type: str | None

    @property
    def rereads(self) -> bool:
        """Whether a text that passes the limit starts over with the long ones, as `generate` has it."""
        return self.kind == "longrope"

    def at(self, length: torch.Tensor) -> torch.Tensor:
        longer = self.limit + 1 if self.rereads else length.reshape(())
        long, _ = ROPE_INIT_FUNCTIONS[self.kind](self.config, seq_len=longer, layer_type=self.layer_type)
        return torch.where(length > self.limit, long, self.short)


def take_over_frequencies(model: torch.nn.Module, context: int) -> list[Frequencies]:
    """Stop the model from changing its frequencies itself. Returns those that change within `context`."""
    found = []
    for path, module in model.named_modules():
        kinds = getattr(module, "rope_type", {})
        for layer_type, kind in list(kinds.items()) if isinstance(kinds, dict) else [(None, kinds)]:
            prefix = f"{layer_type}_" if layer_type else ""
            short = getattr(module, f"{prefix}original_inv_freq", None)
            if kind not in ("dynamic", "longrope") or short is None:
                continue
            config = module.config
            settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
            limit = settings["original_max_position_embeddings"] if kind == "longrope" else module.original_max_seq_len
            module.rope_type = module.rope_type | {layer_type: "default"} if layer_type else "default"
            setattr(module, f"{prefix}inv_freq", short)
            if limit < context:
                found.append(Frequencies(f"{path}.{prefix}inv_freq", kind, limit, short, config, layer_type))
    return found
