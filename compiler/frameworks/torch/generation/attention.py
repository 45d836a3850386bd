"""A model's own attention and masks, called in the form that the CPU back end runs as one kernel."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, eager_mask

from tosakit.compiler.frameworks.torch.generation.cache import Step
from tosakit.compiler.frameworks.torch.generation.layout import SOURCE_LENGTH

Attention = Callable[..., tuple[torch.Tensor, Any]]


@contextmanager
def attention_through(wrapper: Attention) -> Iterator[None]:
    """Layers that ask the library for their attention get `wrapper`, which is first given their own function."""
    with patch.object(AttentionInterface, "get_interface", lambda self, name, own: partial(wrapper, own)):
        yield


@contextmanager
def windows_noted() -> Iterator[dict[int, int]]:
    """For each layer that goes by its mask alone, so that keys may lie anywhere, the window of that mask."""
    windows: dict[int, int] = {}
    by_mask: dict[torch.Tensor | None, int] = {}

    def mask(**options: Any) -> torch.Tensor | None:
        by_mask[made := eager_mask(**options)] = options.get("local_size") or 0
        return made

    def attend(own: Attention, layer: Any, *args: Any, **options: Any) -> Any:
        if not _takes_a_bias(own, options):
            given = args[3] if len(args) > 3 else options.get("attention_mask")
            windows[getattr(layer, "layer_idx", -1)] = by_mask.get(given, 0)
        return own(layer, *args, **options)

    with patch.dict(AttentionMaskInterface._global_mapping, eager=mask), attention_through(attend):
        yield windows


def _takes_a_bias(own: Attention, options: dict[str, Any]) -> bool:
    """Whether it is given a tensor beside the mask. Such a one counts on heads and keys being in their places."""
    return any(isinstance(options.get(name), torch.Tensor) for name in list(inspect.signature(own).parameters)[5:])


@contextmanager
def attending(step: Step) -> Iterator[None]:
    masks = patch.dict(AttentionMaskInterface._global_mapping, eager=partial(_mask, step))
    with masks, attention_through(partial(_attend, step, {})):
        yield


def _attend(
    step: Step,
    repeated: dict[Any, torch.Tensor],
    own: Attention,
    layer: Any,
    query: torch.Tensor,
    *args: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The query heads that share a head of the cache become rows of one product, so the cache is never repeated."""
    keys, values, mask, *rest = (*args, options.pop("attention_mask")) if "attention_mask" in options else args
    (sequences, heads, tokens, size), shared = query.shape, keys.shape[1]
    has_weights = any(name in own.__code__.co_names for name in (*layer._parameters, *layer._buffers))
    is_by_head = has_weights or _takes_a_bias(own, options) or (mask is not None and mask.shape[1] > 1)
    keys, values, mask = step.wide(keys), step.wide(values), None if mask is None else step.wide(mask)
    if heads == shared or is_by_head or not hasattr(layer, "num_key_value_groups"):
        return own(layer, query.float(), keys, values, mask, *rest, **options)[0].to(query.dtype), None
    groups, ungrouped = heads // shared, copy.copy(layer)
    ungrouped.num_key_value_groups = 1
    if mask is not None and tokens > 1:
        if (mask, groups) not in repeated:
            repeated[mask, groups] = mask.repeat(1, 1, groups, 1)
        mask = repeated[mask, groups]
    rows = query.float().reshape(sequences, shared, groups * tokens, size)
    y = own(ungrouped, rows, keys, values, mask, *rest, **options)[0]
    return y.transpose(1, 2).reshape(sequences, heads, tokens, -1).transpose(1, 2).contiguous().to(query.dtype), None


def _mask(step: Step, **options: Any) -> torch.Tensor | None:
    """The model says which positions see which, and the step says which position a slot holds."""
    dtype = options.pop("dtype", torch.float32)
    hides_source = SOURCE_LENGTH in step.state and options.get("attention_mask") is not None
    if hides_source or not isinstance(options.get("q_offset"), torch.Tensor):
        mask = eager_mask(**options)  # over the source
        return None if mask is None else step.narrowed(mask, dtype)
    keys, first = step.key_positions(options["kv_length"]).view(1, 1, 1, -1), torch.zeros(1, 1, 1, 1, dtype=torch.int64)
    visible = options.get("mask_function", causal_mask_function)(first, first, step.positions.view(1, 1, -1, 1), keys)
    if options["kv_length"] in step.layout.rings:
        visible = visible & (keys >= 0)
    return step.narrowed(torch.where(visible, 0.0, torch.finfo(torch.float32).min), dtype)
