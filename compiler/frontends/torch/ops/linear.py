"""Matrix products and attention."""

from __future__ import annotations

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.torch.registry import Call, lowers
from tosakit.compiler.lowerings.linear import attend, product
from tosakit.compiler.tosa import Tensor
from tosakit.runtime.base.errors import UnsupportedError


@lowers("matmul", "mm", "bmm", "mv", "dot")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return product(a, b)


@lowers("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = product(x, weight.transpose(1, 0) if weight.rank == 2 else weight)
    return y if bias is None else (y if bias.rank <= 1 else y.reshape(call.shape)) + bias


@lowers("addmm", "baddbmm", "addmv")
def addmm(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    y = product(a, b)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (bias if beta == 1 else bias * beta)


@lowers("addbmm")
def addbmm(call: Call, bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    """The sum over the batch is part of one longer product."""
    return addmm(call, bias, a.transpose(1, 0, 2).reshape(a.shape[1], -1), b.reshape(-1, b.shape[2]), **factors)


@lowers("bilinear")
def bilinear(call: Call, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pairs = tosa.expand_dims(a, -1) * tosa.expand_dims(b, -2)
    return linear(call, pairs.reshape(*a.shape[:-1], -1), weight.reshape(weight.shape[0], -1), bias)


@lowers("transformers::grouped_mm_fallback")
def product_by_expert(call: Call, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows meets its own matrix. The runs vary, so every matrix multiplies every row."""
    y, positions = tosa.full(call.shape, 0, call.dtype), np.arange(rows.shape[0])[:, None]
    for expert in reversed(range(weights.shape[0])):
        y = tosa.select(ends[expert] > positions, product(rows, weights[expert]).reshape(call.shape), y)
    return y


@lowers("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise UnsupportedError("its dropout draws random numbers; call model.eval()")
    return attend(query, key, value, mask, scale, is_causal)
