"""The convolutions and pools that IREE gets wrong."""

from __future__ import annotations

import math

from tosakit.compiler import tosa
from tosakit.compiler.backend.iree.legalize.inline import inline_text, type_of
from tosakit.compiler.backend.rules import legalizes
from tosakit.compiler.tosa import Op, Tensor
from tosakit.compiler.tosa.core.types import element_name
from tosakit.compiler.tosa.ops import real


@legalizes("tosa.depthwise_conv2d")
def pointwise_as_product(op: Op) -> Tensor | None:
    """IREE does this too, but pads with a value of the wrong type."""
    x, weight_hwcm, bias, input_zp, weight_zp = op.operands
    attrs, dtype = dict(op.attrs), op.result.dtype
    if weight_hwcm.shape[:2] != (1, 1) or attrs["stride"] != (1, 1) or not any(attrs["pad"]) or dtype.kind == "f":
        return None
    x, weight = (tosa.cast(data, dtype) - zp.numpy().item() for data, zp in ((x, input_zp), (weight_hwcm, weight_zp)))
    padded = tosa.pad(x, [(0, 0), attrs["pad"][:2], attrs["pad"][2:], (0, 0)])
    return (padded[..., None] * weight[0, 0]).reshape(op.result.shape) + bias


@legalizes("tosa.max_pool2d")
def pool_from_infinity(op: Op) -> Tensor | None:
    """MLIR starts from the lowest finite number and pads with it, so that is then the maximum of -inf."""
    (x,), attrs = op.operands, op.attrs
    if x.dtype.kind != "f":
        return None

    def pooled(image: Tensor) -> Tensor:
        padded = tosa.pad(image, [(0, 0), attrs["pad"][:2], attrs["pad"][2:], (0, 0)], -math.inf)
        window, result = "tensor<{}x{}xf32>".format(*attrs["kernel"]), type_of(op.result)
        text = f"""%window = tensor.empty() : {window}
            %empty = tensor.empty() : {result}
            %lowest = tensor.extract %fill[] : tensor<{element_name(x.dtype)}>
            %start = linalg.fill ins(%lowest : {element_name(x.dtype)}) outs(%empty : {result}) -> {result}
            %y = linalg.pooling_nhwc_max
                {{dilations = dense<1> : vector<2xi64>, strides = dense<{list(attrs["stride"])}> : vector<2xi64>}}
                ins(%x, %window : {type_of(padded)}, {window}) outs(%start : {result}) -> {result}"""
        return inline_text(text, [f"%y : {result}"], x=padded, fill=tosa.const(-math.inf, x.dtype))[0]

    if attrs.get("nan_mode") != "IGNORE":
        return pooled(x)
    has_number = pooled(tosa.cast(~real.is_nan(x), x.dtype)) > 0
    return tosa.select(has_number, pooled(tosa.select(real.is_nan(x), -math.inf, x)), math.nan)
