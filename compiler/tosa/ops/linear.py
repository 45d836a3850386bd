"""Matrix products and convolutions. Integer ones return their accumulator: int32, or INT48 for int16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.emit import as_tensor, const, emit, full, scalar_operand
from tosakit.compiler.tosa.core.graph import Tensor, TensorLike
from tosakit.compiler.tosa.core.sizes import assume_equal, broadcast_shapes
from tosakit.compiler.tosa.core.types import INT48, DType
from tosakit.compiler.tosa.ops import layout
from tosakit.compiler.tosa.ops.elementwise import pair
from tosakit.compiler.tosa.ops.window import Padding, Sizes, fit_window, per_axis
from tosakit.runtime.base.errors import BuildError


def _accumulator(x: Tensor) -> DType:
    return {"int8": np.dtype(np.int32), "int16": INT48}.get(x.dtype.name, x.dtype)


def matmul(a: TensorLike, b: TensorLike, *, a_zp: int = 0, b_zp: int = 0) -> Tensor:
    """`a @ b` with NumPy's rules for rank and broadcasting. TOSA's own takes exactly three axes."""
    a, b = pair("matmul", a, b)
    if not a.rank or not b.rank or not assume_equal(a.shape[-1], b.shape[max(b.rank - 2, 0)]):
        raise BuildError(f"tosa.matmul cannot multiply {a} by {b}")
    rows, depth, columns = a.shape[-2:-1], b.shape[max(b.rank - 2, 0)], b.shape[-1:] if b.rank > 1 else ()
    try:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise BuildError(f"tosa.matmul cannot broadcast the batches of {a} and {b}") from None
    m, n = math.prod(rows), math.prod(columns)
    if not a.size or not b.size:
        return full((*batch, *rows, *columns), 0, _accumulator(a))
    if math.prod(b.shape[:-2]) == 1:  # one matrix for the whole batch: stack the rows instead of copying it
        left, right = a.reshape(1, -1, a.shape[-1]), b.reshape(1, depth, n)
    else:
        left, right = _batched(a, batch, m, a.shape[-1]), _batched(b, batch, depth, n)
    operands = [left, right, scalar_operand(a_zp, a.dtype), scalar_operand(b_zp, b.dtype)]
    return emit("matmul", operands, (*left.shape[:2], n), _accumulator(a)).reshape(*batch, *rows, *columns)


def _batched(x: Tensor, batch: Sequence[int], rows: int, columns: int) -> Tensor:
    if math.prod(x.shape[:-2]) != math.prod(batch):
        x = layout.broadcast_to(x, (*batch, rows, columns))
    return x.reshape(-1, rows, columns)


def _convolution(
    name: str, x: Tensor, weight: Tensor, bias: Tensor, sizes: Sequence[int], zps: tuple[int, int], **attrs: Any
) -> Tensor:
    if (x.dtype.kind == "f" or weight.dtype.kind == "f") and x.dtype != weight.dtype:
        raise BuildError(f"tosa.{name} cannot combine the input {x} with the weights {weight}; cast one of them")
    operands = [x, weight, bias, scalar_operand(zps[0], x.dtype), scalar_operand(zps[1], weight.dtype)]
    return emit(name, operands, (x.shape[0], *sizes, bias.size), _accumulator(x), acc_type=_accumulator(x), **attrs)


def _bias(name: str, x: Tensor, bias: TensorLike | None, channels: int) -> Tensor:
    dtype = _accumulator(x)
    bias = full([channels], 0, dtype) if bias is None else as_tensor(bias, dtype)
    if bias.size not in (1, channels) or bias.dtype != dtype:
        raise BuildError(f"tosa.{name} needs a bias of {channels} {dtype.name} values, not {bias}")
    bias = bias if bias.constant is None else const(bias.constant, dtype)
    return layout.broadcast_to(bias.reshape(-1), [channels])


def _require_ranks(name: str, x: Tensor, weight: Tensor, rank: int, channel_axis: int, groups: int = 1) -> None:
    if x.rank != rank or weight.rank != rank or x.shape[-1] != weight.shape[channel_axis] * groups:
        raise BuildError(f"tosa.{name} cannot apply the weights {weight} to the input {x}")


@follows_lengths
def conv2d(
    x_nhwc: Tensor,
    weight_ohwi: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Sizes = 1,
    dilation: Sizes = 1,
    pad: Padding = 0,
    groups: int = 1,
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Tensor:
    """`pad` is "same", one number, or (top, bottom, left, right). Groups become depthwise or separate ops."""
    weight = as_tensor(weight_ohwi, x_nhwc.dtype if x_nhwc.dtype.kind == "f" else np.int8)
    _require_ranks("conv2d", x_nhwc, weight, 4, -1, groups)
    bias = _bias("conv2d", x_nhwc, bias, weight.shape[0])
    if groups == 1:
        x, sizes, attrs = fit_window("conv2d", x_nhwc, weight.shape[1:3], stride, dilation, pad, input_zp)
        return _convolution("conv2d", x, weight, bias, sizes, (input_zp, weight_zp), **attrs)
    if weight.shape[0] % groups:
        raise BuildError(f"tosa.conv2d cannot split the weights {weight} into {groups} groups")
    options: dict[str, Any] = {"stride": stride, "dilation": dilation, "pad": pad}
    options |= {"input_zp": input_zp, "weight_zp": weight_zp}
    if weight.shape[3] == 1:
        weight_hwcm = weight.transpose(1, 2, 0, 3).reshape(*weight.shape[1:3], groups, -1)
        return depthwise_conv2d(x_nhwc, weight_hwcm, bias, **options)
    parts = zip(*(layout.split(t, groups, axis) for t, axis in ((x_nhwc, 3), (weight, 0), (bias, 0))), strict=True)
    return layout.concat([conv2d(*part, **options) for part in parts], 3)


@follows_lengths
def depthwise_conv2d(
    x_nhwc: Tensor,
    weight_hwcm: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Sizes = 1,
    dilation: Sizes = 1,
    pad: Padding = 0,
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Tensor:
    weight = as_tensor(weight_hwcm, x_nhwc.dtype if x_nhwc.dtype.kind == "f" else np.int8)
    _require_ranks("depthwise_conv2d", x_nhwc, weight, 4, 2)
    bias = _bias("depthwise_conv2d", x_nhwc, bias, weight.shape[2] * weight.shape[3])
    x, sizes, attrs = fit_window("depthwise_conv2d", x_nhwc, weight.shape[:2], stride, dilation, pad, input_zp)
    return _convolution("depthwise_conv2d", x, weight, bias, sizes, (input_zp, weight_zp), **attrs)


@follows_lengths
def conv3d(
    x_ndhwc: Tensor,
    weight_odhwi: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Sizes = 1,
    dilation: Sizes = 1,
    pad: Padding = 0,
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Tensor:
    weight = as_tensor(weight_odhwi, x_ndhwc.dtype if x_ndhwc.dtype.kind == "f" else np.int8)
    _require_ranks("conv3d", x_ndhwc, weight, 5, -1)
    bias = _bias("conv3d", x_ndhwc, bias, weight.shape[0])
    x, sizes, attrs = fit_window("conv3d", x_ndhwc, weight.shape[1:4], stride, dilation, pad, input_zp)
    return _convolution("conv3d", x, weight, bias, sizes, (input_zp, weight_zp), **attrs)


@follows_lengths
def transpose_conv2d(
    x_nhwc: Tensor,
    weight_ohwi: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Sizes = 1,
    out_pad: Sequence[int] = (0, 0, 0, 0),
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Tensor:
    """The full output, `(size - 1) * stride + kernel`, grown by `out_pad` on each side; negative amounts crop."""
    weight = as_tensor(weight_ohwi, x_nhwc.dtype if x_nhwc.dtype.kind == "f" else np.int8)
    _require_ranks("transpose_conv2d", x_nhwc, weight, 4, -1)
    bias = _bias("transpose_conv2d", x_nhwc, bias, weight.shape[0])
    strides, kernel = np.array(per_axis(stride, 2)), np.array(weight.shape[1:3])
    wanted = np.reshape(out_pad, (2, 2))
    legal = np.maximum(wanted, 1 - kernel[:, None])  # TOSA crops less than one kernel
    full_sizes = (np.array(x_nhwc.shape[1:3]) - 1) * strides + kernel
    if strides.min() < 1 or (full_sizes + wanted.sum(1)).min() < 1:
        raise BuildError(f"tosa.transpose_conv2d of {x_nhwc} with stride {stride} and {list(out_pad)} has no output")
    sizes = (full_sizes + legal.sum(1)).tolist()
    attrs = {"stride": strides, "out_pad": legal.ravel()}
    y = _convolution("transpose_conv2d", x_nhwc, weight, bias, sizes, (input_zp, weight_zp), **attrs)
    return layout.pad(y, [(0, 0), *(wanted - legal).tolist(), (0, 0)])
