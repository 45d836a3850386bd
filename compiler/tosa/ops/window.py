"""Sliding windows: their geometry, pooling, and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tosakit.compiler.tosa.core.bounded import follows_lengths
from tosakit.compiler.tosa.core.emit import emit, scalar_operand, shape_operand
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.sizes import integer, maximum
from tosakit.compiler.tosa.core.types import INT48
from tosakit.compiler.tosa.ops import layout
from tosakit.runtime.base.errors import BuildError

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["same"] | int | Sequence[int]


def per_axis(value: Sizes, count: int) -> list[int]:
    values = [integer(item) for item in np.ravel(value)]
    if len(values) not in (1, count):
        raise BuildError(f"expected one number or {count}, not {values}")
    return values * (count // len(values))


def same_padding(size: int, kernel: int, stride: int = 1, dilation: int = 1) -> tuple[int, int]:
    """What gives `ceil(size / stride)` outputs. An odd amount puts the extra after."""
    total = maximum((-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
    return total // 2, total - total // 2


def fit_window(
    name: str, x: Tensor, kernel: Sequence[int], stride: Sizes, dilation: Sizes, pad: Padding, fill: int = 0
) -> tuple[Tensor, list[int], dict[str, Any]]:
    """The input, the output's spatial sizes and the attributes for a window over `x`'s inner axes.

    TOSA wants the last window to end exactly at the edge, so what no window reaches is taken off
    the padding, and then off the input.
    """
    count = len(kernel)
    strides, dilations = per_axis(stride, count), per_axis(dilation, count)
    if x.rank != count + 2 or min(*strides, *dilations, *kernel) < 1:
        raise BuildError(
            f"tosa.{name} cannot slide a {list(kernel)} window by {strides}, dilated {dilations}, over {x}"
        )
    if isinstance(pad, str) and pad != "same":
        raise BuildError(f'tosa.{name} takes "same", a number or an amount for each side as its padding, not {pad!r}')
    axes = list(zip(x.shape[1:-1], kernel, strides, dilations, strict=True))
    amounts = np.array([same_padding(*axis) for axis in axes] if isinstance(pad, str) else per_axis(pad, 2 * count))
    amounts = amounts.reshape(count, 2)
    sizes = []
    for amount, (size, taps, step, spacing) in zip(amounts, axes, strict=True):
        room = size + amount.sum() - (taps - 1) * spacing - 1
        if room < 0:
            raise BuildError(f"tosa.{name}: the window {list(kernel)} is larger than the padded input {x}")
        sizes.append(int(room // step) + 1)
        amount[1] -= room % step
    if (np.minimum(amounts, 0).sum(1) + x.shape[1:-1]).min() < 1:  # the windows see nothing but padding
        x, amounts = layout.pad(x, [(0, 0), *amounts.tolist(), (0, 0)], fill), np.zeros_like(amounts)
    x = layout.pad(x, [(0, 0), *np.minimum(amounts, 0).tolist(), (0, 0)])
    return x, sizes, {"pad": np.maximum(amounts, 0).ravel().tolist(), "stride": strides, "dilation": dilations}


def _pool(name: str, x: Tensor, kernel: Sizes, stride: Sizes, pad: Padding, *zps: int, **attrs: Any) -> Tensor:
    taps = per_axis(kernel, 2)
    x, sizes, window = fit_window(name, x, taps, stride, 1, pad)
    if any(amount >= taps[i // 2] for i, amount in enumerate(window["pad"])):
        raise BuildError(f"tosa.{name} needs padding smaller than the window {taps}, not {window['pad']}")
    operands = [x, *(scalar_operand(zp, x.dtype) for zp in zps)]
    attrs |= {"kernel": taps, "stride": window["stride"], "pad": window["pad"]}
    return emit(name, operands, (x.shape[0], *sizes, x.shape[3]), x.dtype, **attrs)


@follows_lengths
def max_pool2d(x_nhwc: Tensor, kernel: Sizes, *, stride: Sizes = 1, pad: Padding = 0) -> Tensor:
    return _pool("max_pool2d", x_nhwc, kernel, stride, pad)


@follows_lengths
def avg_pool2d(
    x_nhwc: Tensor, kernel: Sizes, *, stride: Sizes = 1, pad: Padding = 0, input_zp: int = 0, output_zp: int = 0
) -> Tensor:
    """Padding does not count towards the divisor."""
    accumulator = x_nhwc.dtype if x_nhwc.dtype.kind == "f" else np.dtype(np.int32)
    return _pool("avg_pool2d", x_nhwc, kernel, stride, pad, input_zp, output_zp, acc_type=accumulator)


@follows_lengths
def resize(
    x_nhwc: Tensor,
    size: Sequence[int],
    scale: Sequence[int],
    offset: Sequence[int] = (0, 0),
    *,
    mode: Literal["BILINEAR", "NEAREST_NEIGHBOR"],
) -> Tensor:
    """Output row `y` samples the input at `(y * scale[1] + offset[0]) / scale[0]`; columns use the rest.

    Integer bilinear results are wide, and multiplied by `scale[0] * scale[2]`.
    """
    if x_nhwc.rank != 4 or (len(size), len(scale), len(offset)) != (2, 4, 2) or min(*size, *scale) < 1:
        raise BuildError(f"tosa.resize cannot take {x_nhwc} to {list(size)} with scale {list(scale)}")
    border = [(size[i] - 1) * scale[2 * i + 1] - (x_nhwc.shape[i + 1] - 1) * scale[2 * i] + offset[i] for i in range(2)]
    dtype = x_nhwc.dtype
    if mode == "BILINEAR":
        dtype = {"int8": np.dtype(np.int32), "int16": INT48}.get(dtype.name, dtype)
    operands = [x_nhwc, *map(shape_operand, (scale, offset, border))]
    return emit("resize", operands, (x_nhwc.shape[0], *size, x_nhwc.shape[3]), dtype, mode=mode)
