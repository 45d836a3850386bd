"""Convolutions as matrix products."""

from __future__ import annotations

from tosakit.compiler.lowerings import patches
from tosakit.passes import Op, Tensor, decline, rule
from tosakit.passes.matching import uniform_value


@rule("tosa.conv2d", "tosa.depthwise_conv2d", "tosa.transpose_conv2d")
def conv2d_to_matmul(op: Op) -> Tensor:
    """Turn a 2-D convolution into unfold and a matmul, and a transposed one into a matmul and fold.

        conv2d(x, w, b)            ->  matmul(unfold(x), w') + b
        transpose_conv2d(x, w, b)  ->  fold(matmul(x, w')) + b

    A depthwise convolution becomes a batch of one matmul for each channel. A 1×1 convolution with
    stride 1 needs no unfold, so this also undoes `matmul-to-conv2d`.
    """
    x, _, bias, input_zp, weight_zp = op.operands
    result, attrs = op.result, op.attrs
    if (x.dtype.name, result.dtype.name) not in (("float32", "float32"), ("float16", "float16"), ("int8", "int32")):
        decline(f"TOSA cannot multiply and add up {x.dtype.name} matrices into {result.dtype.name} as this op does")
    if attrs["acc_type"] != result.dtype:
        decline(f"it accumulates in {attrs['acc_type'].name}, and a matmul would do so in {result.dtype.name}")
    if input_zp.constant is None or weight_zp.constant is None:
        decline("the zero points are not constants")
    y = patches.convolve_as(op)
    return y if uniform_value(bias) == 0 else y + bias
