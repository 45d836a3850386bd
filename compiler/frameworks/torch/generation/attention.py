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
Masks = dict[torch.Tensor, torch.Tensor]  # for a mask that is added to scores, where it hides nothing

_HIDDEN = torch.finfo(torch.float32).min
_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SUMS = (torch.add, torch.Tensor.add, torch.Tensor.__add__)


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
    """Whether it is given a tensor beside the mask. Such a one counts on keys being in their places."""
    return any(isinstance(options.get(name), torch.Tensor) for name in list(inspect.signature(own).parameters)[5:])


@contextmanager
def attending(step: Step) -> Iterator[None]:
    visible: Masks = {}
    masks = patch.dict(AttentionMaskInterface._global_mapping, eager=partial(_mask, step, visible))
    with masks, attention_through(partial(_attend, step, visible)):
        yield


def _attend(
    step: Step, visible: Masks, own: Attention, layer: Any, query: torch.Tensor, *args: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """In float32, and with no copy of the cache for each query head."""
    keys, values, mask, *rest = (*args, options.pop("attention_mask")) if "attention_mask" in options else args
    ungrouped = copy.copy(layer)
    ungrouped.num_key_value_groups = 1
    operands = query.float(), step.wide(keys), step.wide(values), None if mask is None else step.wide(mask)
    with _AsOneKernel(visible):
        return own(ungrouped, *operands, *rest, **options)[0].to(query.dtype), None


_IN_ATTEND = {f'{__file__}", line {line}\n' for _, _, line in _attend.__code__.co_lines()}


def is_attention(node: torch.fx.Node) -> bool:
    """Whether it was traced inside `_attend`."""
    frames = node.meta.get("stack_trace") or ""
    return any(place in frames for place in _IN_ATTEND)


class _AsOneKernel(torch.overrides.TorchFunctionMode):
    """The query heads that share a head of the cache become rows of one product, and a mask is read as bools."""

    def __init__(self, visible: Masks) -> None:
        super().__init__()
        self._visible = visible

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and args[0].ndim == args[1].ndim == 4 and args[0].shape[1] > args[1].shape[1]:
            heads, shared = args
            rows = heads.reshape(*shared.shape[:2], -1, heads.shape[3])
            return torch.matmul(rows, shared).reshape(*heads.shape[:3], -1)
        if function in _SUMS and not kwargs and isinstance(args[1], torch.Tensor) and args[1] in self._visible:
            return torch.where(self._visible[args[1]], args[0], _HIDDEN)
        return function(*args, **(kwargs or {}))


def _mask(step: Step, known: Masks, **options: Any) -> torch.Tensor | None:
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
    known[mask := torch.where(visible, 0.0, _HIDDEN)] = visible
    return step.narrowed(mask, dtype)
