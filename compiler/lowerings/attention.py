"""Attention over a cache of keys and values, in the form that the CPU back end runs as one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.graph import Tensor


def attend_to_cache(
    query: Tensor, new: Sequence[Tensor], cache: Sequence[Tensor], positions: Tensor, scale: float, window: int
) -> list[Tensor]:
    """Write the `new` keys and values at `positions`, and attend to the last `window` up to each of those.

    All are `[heads, tokens, size]`. Returns the result, then the cache. The query heads that share a head of the cache
    become rows of one product, so the cache is never repeated.
    """
    heads, context, size = cache[0].shape
    rows = tosa.broadcast_to(positions, (heads, positions.size))
    keys, values = (tosa.scatter(old, rows, part) for old, part in zip(cache, new, strict=True))
    scores = (query.reshape(heads, -1, size) @ keys.transpose(0, 2, 1)) * scale
    at, slots = positions.reshape(1, 1, -1, 1), np.arange(context)
    visible = at >= slots if window >= context else (at >= slots) & (at < slots + window)
    weights = tosa.softmax(tosa.select(visible, scores.reshape(heads, -1, positions.size, context), -math.inf))
    return [(weights.reshape(heads, -1, context) @ values).reshape(query.shape), keys, values]
