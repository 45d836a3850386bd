"""Attention and rotary embeddings, as ONNX has them and as ONNX Runtime's optimizer writes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.ops.linear import matmul
from tosakit.compiler.frontends.onnx.ops.quantization import scaled_matmul
from tosakit.compiler.frontends.onnx.registry import lowers, padded, refuse_any
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange, number
from tosakit.compiler.lowerings.linear import attend
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.base.errors import UnsupportedError

_HIDDEN = -10000.0  # what ONNX Runtime adds to a masked score


def _by_head(x: Tensor, heads: int) -> Tensor:
    """To `[batch, heads, tokens, size]`."""
    return x if x.rank == 4 else x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def _merged(y: Tensor) -> Tensor:
    return y.transpose(0, 2, 1, 3).reshape(y.shape[0], y.shape[2], -1)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else tosa.concat([past, new], 2)


def _is_earlier(query: Tensor, key: Tensor) -> Tensor:
    """The causal mask, where the queries are the last of the keys."""
    return arange(query.shape[2])[:, None] + (key.shape[2] - query.shape[2]) >= arange(key.shape[2])


@lowers("Attention")
def attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    **rare: Any,
) -> Any:
    """The plain case, in the form that has a kernel."""
    is_plain = all(given == (0 if name == "softcap" else -1) for name, given in rare.items())
    if not is_plain or counts is not None or node.wants(3) or (is_causal and past_key is not None):
        return NotImplemented
    key, value = _after(past_key, _by_head(key, kv_num_heads)), _after(past_value, _by_head(value, kv_num_heads))
    if mask is not None and (mask.shape[-1] != key.shape[2] or mask.dtype.kind == "i"):
        return NotImplemented
    y = attend(_by_head(query, q_num_heads), key, value, mask, scale, bool(is_causal))
    return [y if query.rank == 4 else _merged(y), key, value]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = _HIDDEN,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    """`mask` has each item's length, or flags for its keys, or flags for each query's keys."""
    if mask is not None:
        if mask.rank > 3 or (mask.rank == 1 and mask.size != query.shape[0]):
            raise UnsupportedError(f"its mask {mask} is of a packed kind; optimize the model with a raw attention mask")
        flags = arange(key.shape[2]) < mask[:, None] if mask.rank == 1 else mask > 0
        hidden = tosa.select(flags, tosa.const(0, query.dtype), mask_filter_value)
        hidden = hidden.reshape(flags.shape[0], 1, -1, flags.shape[-1])
        bias = hidden if bias is None else bias + hidden
    if unidirectional:
        bias = tosa.select(_is_earlier(query, key), tosa.const(0, query.dtype) if bias is None else bias, -math.inf)
    return _merged(attend(query, key, value, bias, scale or None, False))


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> list[Tensor]:
    refuse_any(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    query, key, value = (_by_head(part, num_heads) for part in tosa.split(projected, qkv_hidden_sizes or 3, -1))
    if past is not None:
        key, value = _after(past[0], key), _after(past[1], value)
    present = [tosa.stack([key, value], 0)] if key.shape == value.shape else []
    return [_attend(query, key, value, mask, bias, **options), *present]


@lowers("com.microsoft::Attention")
def packed_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **options: Any,
) -> list[Tensor]:
    return _self_attention(matmul(x, weights, bias), mask, past, attention_bias, **options)


@lowers("com.microsoft::QAttention", takes="elements", like=2)
def quantized_attention(
    node: Node, x: Tensor, weights: Tensor, bias: Tensor, *rest: Any, **options: Any
) -> list[Tensor]:
    x_scale, weight_scale, mask, x_zero, weight_zero, past = padded(rest, 6)
    return _self_attention(
        scaled_matmul(node, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias), mask, past, None, **options
    )


@lowers("com.microsoft::MultiHeadAttention")
def multi_head_attention(node: Node, query: Tensor, *rest: Any, num_heads: int, **options: Any) -> list[Tensor]:
    key, value, bias, mask, attention_bias, past_key, past_value, past_length, beams = padded(rest, 9)
    refuse_any(packed_qkv=key is None or value is None, past_sequence_length=past_length, cache_indirection=beams)
    if bias is not None:  # keys that are already in heads have had theirs
        size = query.shape[2]
        query += bias[:size]
        key, value = (key, value) if key.rank == 4 else (key + bias[size : 2 * size], value + bias[2 * size :])
    key, value = _after(past_key, _by_head(key, num_heads)), _after(past_value, _by_head(value, num_heads))
    return [_attend(_by_head(query, num_heads), key, value, mask, attention_bias, **options), key, value]


def _rotated(x: Tensor, cosines: Tensor, sines: Tensor, positions: Tensor, interleaved: int) -> Tensor:
    """`x` is in heads, and `positions` are `[batch, tokens]`. What the tables do not reach is left as it is."""
    rows, half = checks.positions(positions, cosines.shape[0]), cosines.shape[1]
    cosines, sines, turned = tosa.take(cosines, rows)[:, None], tosa.take(sines, rows)[:, None], x[..., : 2 * half]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else tosa.split(turned, 2, -1)
    pairs = tosa.stack([a * cosines - b * sines, a * sines + b * cosines], -1 if interleaved else -2)
    return tosa.concat([pairs.reshape(turned.shape), x[..., 2 * half :]], -1)


@lowers("com.microsoft::RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token."""
    refuse_any(is_packed_batching=is_packed_batching, scale=scale != 1)
    heads = _by_head(x, num_heads or x.shape[-1] // (2 * cosines.shape[1]))
    if positions.rank < 2:
        positions = positions.reshape(1, 1) + tosa.cast(arange(heads.shape[2]), positions.dtype)
    half = rotary_embedding_dim // 2 or cosines.shape[1]
    y = _rotated(heads, cosines[:, :half], sines[:, :half], positions, interleaved)
    return y if x.rank == 4 else _merged(y)


@lowers("com.microsoft::GroupQueryAttention")
def group_query_attention(
    node: Node,
    query: Tensor,
    *rest: Any,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    **rare: Any,
) -> list[Tensor]:
    """The cache may be longer than the text. `last` has the position of each item's last token."""
    key, value, past_key, past_value, last, total, cosines, sines, positions, bias, *others = padded(rest, 10)
    refuse_any(smooth_softmax=smooth_softmax == 1, causal=not causal, later_inputs=any(x is not None for x in others))
    refuse_any(**{name: given for name, given in rare.items() if given != "NONE" and "epsilon" not in name})
    if key is None:
        size = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = tosa.split(query, [num_heads * size, kv_num_heads * size, kv_num_heads * size], 2)
    query, key, value = _by_head(query, num_heads), _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    batch, _, tokens, size = key.shape
    room = sizes.maximum(number(total, "total length"), 0 if past_key is None else past_key.shape[2])
    start = tosa.clamp(checks.within(last.reshape(-1, 1), 0, room - 1, "a length") - (tokens - 1), 0)
    at, slots = start + arange(tokens), arange(room)
    if do_rotary:
        query, key = (
            _rotated(x, cosines, sines, at if positions is None else positions, rotary_interleaved)
            for x in (query, key)
        )

    def written(past: Tensor | None, new: Tensor) -> Tensor:
        cache = tosa.full((batch, kv_num_heads, room, size), 0, new.dtype)
        if past is not None and past.size:
            cache = tosa.pad(past, [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)])
            cache = tosa.select((slots < start)[:, None, :, None], cache, 0)
        rows = tosa.broadcast_to(at[:, None], new.shape[:3]).reshape(-1, tokens)
        return tosa.scatter(cache.reshape(-1, room, size), rows, new.reshape(-1, tokens, size)).reshape(cache.shape)

    key, value, at = written(past_key, key), written(past_value, value), at[:, None, :, None]
    mask = (slots <= at) & (slots <= last.reshape(-1, 1, 1, 1))
    mask = mask & (slots > at - local_window_size) if local_window_size > 0 else mask
    mask = mask if bias is None else tosa.select(mask, bias, -math.inf)
    return [_merged(attend(query, key, value, mask, scale or None, False)), key, value]
