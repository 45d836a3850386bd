"""Calling a `transformers` model, whatever it names its arguments."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from transformers import Cache, PreTrainedConfig

from tosakit.compiler.frameworks.torch.models import widened
from tosakit.runtime.base.errors import UnsupportedError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def private_copy(model: Any) -> Any:
    """One that shares the weights, and whose attention is plain torch code: a fused kernel may leave out a soft cap."""
    model = widened(model)
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = "eager"
    return model


def with_mixins(original: Any, *mixins: type) -> Any:
    """A shallow copy, whose class has `mixins` before the original's."""
    kind = type(original)
    result: Any = object.__new__(type(kind.__name__, (*mixins, kind), {"__module__": kind.__module__}))
    vars(result).update(vars(original))
    return result


def keywords(model: Any, tokens: torch.Tensor, cache: Any, positions: torch.Tensor | None = None) -> dict[str, Any]:
    """For a call on new `tokens`. An encoder-decoder needs its source besides."""
    known, prefix = inspect.signature(model.forward).parameters, "decoder_" * model.config.is_encoder_decoder
    given = {f"{prefix}input_ids": tokens, "use_cache": True, "return_dict": True}
    if cache is not None:
        given[next((name for name in _CACHE_NAMES if name in known), _CACHE_NAMES[0])] = cache
    if positions is not None and f"{prefix}position_ids" in known:
        given[f"{prefix}position_ids"] = positions
    return given


def blank_like(encoded: Any, *sizes: int) -> Any:
    """An encoder's result with other leading sizes. It keeps its class, whose other fields a model may look for."""
    hidden = encoded[0]
    return type(encoded)(torch.zeros((), dtype=hidden.dtype).expand(*sizes, *hidden.shape[len(sizes) :]))


def hears_whole_windows(config: Any) -> bool:
    """As Whisper does, whose features are filled up with silence, and whose encoder reads no mask."""
    return hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")


def cache_in(result: Any) -> Any:
    for value in result.values():
        if isinstance(value, Cache):
            return value
    raise UnsupportedError(
        "the model returns none of transformers' caches, so context= cannot keep its text; leave context out, and "
        "give example inputs"
    )


def vocabulary(model: Any) -> int:
    """How many tokens the decoder has embeddings for."""
    return len(_embedding(model).weight)


def embedding_layer(model: Any) -> str:
    return next(path for path, module in model.named_modules() if module is _embedding(model))


def _embedding(model: Any) -> Any:
    return (model.get_decoder() if model.config.is_encoder_decoder else model).get_input_embeddings()
