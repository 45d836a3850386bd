"""The float ops into which ONNX Runtime's optimizer fuses others."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.onnx.ops.activations import ACTIVATIONS
from tosakit.compiler.frontends.onnx.ops.indexing import positions
from tosakit.compiler.frontends.onnx.ops.linear import gemm, matmul
from tosakit.compiler.frontends.onnx.ops.normalization import rms_norm
from tosakit.compiler.frontends.onnx.ops.windows import conv
from tosakit.compiler.frontends.onnx.registry import lowers, padded
from tosakit.compiler.frontends.onnx.scopes import Node
from tosakit.compiler.frontends.onnx.shapes import arange
from tosakit.compiler.tosa import Tensor


def _sum(*terms: Tensor | None) -> Tensor:
    return reduce(tosa.add, (term for term in terms if term is not None))


@lowers("com.microsoft::FusedConv")
def fused_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = _sum(conv(node, x, weight, bias, **attributes), residual)
    return (tosa.clamp if activation == "Clip" else ACTIVATIONS[activation])(y, *activation_params) if activation else y


@lowers("com.microsoft::FusedGemm")
def fused_gemm(node: Node, *inputs: Tensor, activation: str, **attributes: Any) -> Tensor:
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return ACTIVATIONS[activation](gemm(node, *inputs, **attributes), **parameters)


@lowers("com.microsoft::FusedMatMul")
def fused_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    def turned(x: Tensor, is_swapped: int, has_rows_first: int) -> Tensor:
        x = tosa.move_axis(x, 0, -2) if has_rows_first else x
        return tosa.move_axis(x, -1, -2) if is_swapped and x.rank > 1 else x

    y = matmul(turned(a, trans_a, trans_batch_a), turned(b, trans_b, trans_batch_b))
    return y if alpha == 1 else y * alpha


@lowers("com.microsoft::Gelu", "com.microsoft::BiasGelu", "com.microsoft::FastGelu")
def gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return tosa.gelu(_sum(x, bias), approximate=node.operator.kind == "FastGelu")


@lowers("com.microsoft::QuickGelu")
def quick_gelu(node: Node, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return ACTIVATIONS["Swish"](x, alpha)


@lowers("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization")
def skip_layer_norm(
    node: Node, x: Tensor, skip: Tensor, weight: Tensor, *rest: Any, epsilon: float = 1e-12
) -> list[Tensor | None]:
    """The statistics, which are the second and third outputs, are for training."""
    if "Simplified" in node.operator.kind:
        total = _sum(x, *rest, skip)
        return [rms_norm(node, total, weight, epsilon=epsilon), None, None, total]
    shift, bias = padded(rest, 2)
    total = _sum(x, bias, skip)
    return [tosa.layer_norm(total, -1, weight, shift, epsilon), None, None, total]


@lowers("com.microsoft::EmbedLayerNormalization", like=2)
def embed_layer_norm(
    node: Node, ids: Tensor, *rest: Any, epsilon: float = 1e-12, mask_index_type: int = 1
) -> list[Tensor]:
    segments, words, places, kinds, weight, bias, mask, at = padded(rest, 8)
    lookups = [(words, ids), (places, arange(ids.shape[1]) if at is None else at), (kinds, segments)]
    total = _sum(*(tosa.take(table, positions(rows, table.shape[0])) for table, rows in lookups if rows is not None))
    counts = (
        tosa.full(ids.shape[:1], 0, np.int32)
        if mask is None
        else tosa.reduce_sum(tosa.cast(tosa.equal(mask, 1), np.int32), 1)
    )
    return [tosa.layer_norm(total, -1, weight, bias, epsilon), counts, total]
