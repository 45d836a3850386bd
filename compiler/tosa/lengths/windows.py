"""Rules for convolutions, pools and resizing. Each runs at the bound, on data that ends as the true image does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.bounded import Axis, Bounded
from tosakit.compiler.tosa.core.emit import as_tensor
from tosakit.compiler.tosa.core.graph import Tensor
from tosakit.compiler.tosa.core.length_rules import rule
from tosakit.compiler.tosa.core.sizes import VaryingSize
from tosakit.compiler.tosa.lengths.axes import axes_of, axis_of, compacted, data_of, filled, lowest, with_axis, wrap
from tosakit.compiler.tosa.lengths.values import value_of
from tosakit.compiler.tosa.ops.window import Padding, Sizes, per_axis
from tosakit.runtime.base.errors import BuildError


def _amounts(x: Tensor, kernel: Sequence[int], stride: Sizes, dilation: Sizes, pad: Padding) -> list[Sequence[int]]:
    count = len(kernel)
    if isinstance(pad, str):
        axes = zip(x.shape[1:-1], kernel, per_axis(stride, count), per_axis(dilation, count), strict=True)
        return [tosa.same_padding(*axis) for axis in axes]
    amounts = per_axis(pad, 2 * count)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _at_the_bound(
    x: Tensor, kernel: Sequence[int], stride: Sizes, dilation: Sizes, pad: Padding, fill: float | None
) -> tuple[Tensor, list[int], list[Axis]]:
    """The data and the padding for a static op, and the axes of its result.

    `fill` stands in for the padding, and hides the end even where there is none: Winograd's algorithm mixes the
    positions of a whole tile, and the layer before can skip only what is hidden.
    """
    if x.rank != len(kernel) + 2:
        raise BuildError(f"cannot slide a {list(kernel)} window over {x}")
    amounts, axes = [], axes_of(x)
    geometry = kernel, per_axis(stride, len(kernel)), per_axis(dilation, len(kernel))
    for position, ((before, after), taps, step, spacing) in enumerate(
        zip(_amounts(x, kernel, stride, dilation, pad), *geometry, strict=True), 1
    ):
        span = (int(taps) - 1) * spacing + 1
        slack = x.shape[position] + before + after - span
        if not sizes.assume_at_most(0, slack, "a window is larger than the padded input"):
            raise BuildError(f"the window {list(kernel)} is larger than the padded input {x}")
        axes[position] = axis_of(count := slack // step + 1)
        if sizes.varies(before):
            x, before = tosa.pad(x, [(before * (i == position), 0) for i in range(x.rank)], fill or 0), 0
        sizes.mark_mixed(x.shape[position])
        x = compacted(x, [position])
        x = x if fill is None else filled(x, position, fill)
        amounts += [before, (sizes.high(count) - 1) * step + span - before - data_of(x).shape[position]]
    return data_of(x), amounts, axes


def _require_fixed_channels(x: Tensor, *parameters: Any) -> None:
    varying = [size for each in parameters if isinstance(each, Bounded) for size in each.shape]
    if sizes.varies(x.shape[-1], *varying):
        raise VaryingSize(x.shape[-1], *varying)


def _convolution(name: str, kernel_axes: slice) -> Callable[..., Tensor]:
    def convolve(
        x: Tensor, weight: Any, bias: Any = None, *, stride: Sizes = 1, dilation: Sizes = 1, **options: Any
    ) -> Tensor:
        _require_fixed_channels(x, weight, bias)
        kernel, zero = as_tensor(weight).shape[kernel_axes], options.get("input_zp", 0)
        fill = None if set(kernel) == {1} and not np.any(options.get("pad", 0) != np.array(0)) else zero
        data, options["pad"], axes = _at_the_bound(x, kernel, stride, dilation, options.get("pad", 0), fill)
        y = getattr(tosa, name)(data, weight, bias, stride=stride, dilation=dilation, **options)
        return wrap(y, [*axes[:-1], axis_of(y.shape[-1])])

    convolve.__name__ = name
    return convolve


rule(_convolution("conv2d", np.s_[1:3]))
rule(_convolution("conv3d", np.s_[1:4]))
rule(_convolution("depthwise_conv2d", np.s_[:2]))


@rule
def transpose_conv2d(
    x: Tensor, weight: Any, bias: Any = None, *, stride: Sizes = 1, out_pad: Sequence[int] = (0,) * 4, **zps: int
) -> Tensor:
    _require_fixed_channels(x, weight, bias)
    x, amounts, counts = compacted(x, [1, 2]), [], []
    for position, step in enumerate(per_axis(stride, 2), 1):
        before, after = int(out_pad[2 * position - 2]), out_pad[2 * position - 1]
        taps = as_tensor(weight).shape[position]
        counts.append(count := (x.shape[position] - 1) * step + taps + before + after)
        if not sizes.assume_at_most(1, count):
            raise BuildError(f"tosa.transpose_conv2d of {x} with stride {stride} and {list(out_pad)} has no output")
        x = filled(x, position, zps.get("input_zp", 0))
        amounts += [before, sizes.high(count) - (data_of(x).shape[position] - 1) * step - taps - before]
    y = tosa.transpose_conv2d(data_of(x), weight, bias, stride=stride, out_pad=amounts, **zps)
    return wrap(y, [axes_of(x)[0], *map(axis_of, (*counts, y.shape[-1]))])


def _reaches_padding(x: Tensor, kernel: Sequence[int], stride: Sizes, pad: Padding) -> bool:
    """Along an axis that varies."""
    axes = zip(x.shape[1:-1], _amounts(x, kernel, stride, 1, pad), strict=True)
    return any(sizes.varies(size, *pair) and (pair[0] != 0 or sizes.high(pair[1]) > 0) for size, pair in axes)


def _is_global(x: Tensor, kernel: Sequence[int], pad: Padding) -> bool:
    return sizes.varies(*kernel) and tuple(kernel) == x.shape[1:3] and pad != "same" and not np.any(pad)


@rule
def max_pool2d(x: Tensor, kernel: Sizes, *, stride: Sizes = 1, pad: Padding = 0) -> Tensor:
    taps = per_axis(kernel, 2)
    if _is_global(x, taps, pad):
        return tosa.reduce_max(x, (1, 2), keepdims=True)
    data, amounts, axes = _at_the_bound(x, taps, stride, 1, pad, lowest(x.dtype))
    return wrap(tosa.max_pool2d(data, taps, stride=stride, pad=amounts), axes)


@rule
def avg_pool2d(x: Tensor, kernel: Sizes, *, stride: Sizes = 1, pad: Padding = 0, **zps: int) -> Tensor:
    taps = per_axis(kernel, 2)
    if _is_global(x, taps, pad) and x.dtype.kind == "f":
        return tosa.mean(x, (1, 2), keepdims=True)

    def pooled(image: Tensor) -> Tensor:
        data, amounts, axes = _at_the_bound(image, taps, stride, 1, pad, zps.get("input_zp", 0))
        return wrap(tosa.avg_pool2d(data, taps, stride=stride, pad=amounts, **zps), axes)

    if not _reaches_padding(x, taps, stride, pad):
        return pooled(x)
    if x.dtype.kind != "f":  # which would be rounded twice
        raise VaryingSize(*x.shape[1:3])
    return pooled(x) / pooled(tosa.full((1, *x.shape[1:3], 1), 1, x.dtype))


@rule
def resize(x: Tensor, size: Sequence[int], scale: Sequence[int], offset: Sequence[int] = (0, 0), **mode: Any) -> Tensor:
    """The last row and column are repeated, as TOSA does at the edge."""
    for position in (position for position in (1, 2) if sizes.varies(x.shape[position])):
        sizes.mark_mixed(count := x.shape[position])
        sources = tosa.minimum(tosa.arange(sizes.high(count)), value_of(count - 1))
        x = with_axis(x, tosa.take(data_of(compacted(x, [position])), sources, position), position, axis_of(count))
    y = tosa.resize(data_of(x), sizes.bounds(size), list(map(int, scale)), list(map(int, offset)), **mode)
    return wrap(y, [axes_of(x)[0], *map(axis_of, size), axes_of(x)[3]])
