"""Matrix products and attention."""

from __future__ import annotations

import math

from tosakit.compiler import tosa
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core import emit


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. Where `b` is one matrix the result is `[1, rows, columns]`, so that a bias can follow directly."""
    if a.dtype.kind != "f":  # TOSA multiplies no matrices of wide integers
        left, right = (a if a.rank > 1 else a[None]), (b if b.rank > 1 else b[:, None])
        return tosa.reduce_sum(left[..., None] * right[..., None, :, :], -2)
    if b.rank != 2 or not b.size:
        return a @ b
    weights = b.constant
    is_dense = weights is not None and (weights.T.flags.c_contiguous or not any(weights.strides))
    if weights is not None and is_dense and not weights.flags.c_contiguous:
        # Folding the transpose would store a second copy, for example of an embedding tied to the output layer.
        as_stored = tosa.const(weights.T[None])
        b = emit.create("transpose", [as_stored], [((1, *b.shape), b.dtype)], perms=(0, 2, 1)).result
    elif weights is None:
        b = b[None]
    return a.reshape(1, -1, a.shape[-1]) @ b


def dense(x: Tensor, weight_oi: Tensor, bias: Tensor | None = None) -> Tensor:
    y = product(x, weight_oi.transpose(1, 0))
    return (y if bias is None else y + bias).reshape(*x.shape[:-1], -1)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, is_causal: bool
) -> Tensor:
    """Scaled dot-product attention over `[..., heads, tokens, size]`. `mask` is bool, or is added to the scores."""
    scores = _by_group(query, _before_repeating(key), transposed=True)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = scores if scale == 1 else scores * scale
    if is_causal:
        scores = scores + _additive(_causal(scores), scores)
    if mask is None:
        return _by_group(tosa.softmax(scores), _before_repeating(value))
    mask = _additive(mask, scores)
    hides_nothing = mask.constant is not None and not mask.constant.any()
    y = _by_group(tosa.softmax(scores if hides_nothing else scores + mask), _before_repeating(value))
    # A query that may look at nothing gives zeros, where the softmax gives NaN.
    visible = _additive(_causal(scores), scores) + mask if is_causal else mask
    blind = tosa.equal(tosa.reduce_max(visible, -1, keepdims=True), -math.inf)
    return y if blind.constant is not None and not blind.constant.any() else tosa.select(blind, 0, y)


def _causal(scores: Tensor) -> Tensor:
    return tosa.arange(scores.shape[-2])[:, None] >= tosa.arange(scores.shape[-1])


def _additive(mask: Tensor, scores: Tensor) -> Tensor:
    if mask.dtype.kind != "b":
        return tosa.cast(mask, scores.dtype)
    return tosa.select(mask, tosa.const(0, scores.dtype), -math.inf)


def _before_repeating(x: Tensor) -> Tensor:
    """Keys or values as they were before each head was repeated for its group of queries, as `repeat_kv` does."""
    view = x.producer if x.rank == 4 else None
    match view.operands[0].producer if view and view.name == "tosa.reshape" else None:
        case Op("tosa.tile", [single, counts]) if single.rank == 5 and counts.numpy().prod() == counts.numpy()[2]:
            batch, heads, one, *rest = single.shape
            if one == 1 and x.shape == (batch, heads * counts.numpy()[2], *rest):
                return single.reshape(batch, heads, *rest)
    return x


def _by_group(a: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    """`a @ b`, where a run of `a`'s heads may share one of `b`'s. They become rows, so a cache is not repeated."""
    b = tosa.move_axis(b, -1, -2) if transposed else b
    if min(a.rank, b.rank) < 3 or a.shape[-3] <= b.shape[-3]:
        return a @ b
    y = a.reshape(*a.shape[:-3], b.shape[-3], -1, a.shape[-1]) @ b
    return y.reshape(*y.shape[:-3], *a.shape[-3:-1], -1)
