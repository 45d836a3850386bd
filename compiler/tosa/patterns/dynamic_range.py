"""Layers that quantize their float input as they run, by its range in that call, as LiteRT does.

With one scale for each output channel, such a layer is an int8 product between two float steps. Weights in blocks, or
with zero points, are a float product of the rounded input, which `match` finds for a kernel that can do better.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.tosa.core.graph import Tensor, before_reshapes, made_by
from tosakit.compiler.tosa.core.rewriting import operator_of
from tosakit.compiler.tosa.ops.window import Padding, Sizes, fit_window
from tosakit.compiler.tosa.patterns.compact import Weights

LEAST_SCALE = 1e-35  # its reciprocal is finite, so a row of zeros stays zeros
STEP = 1 / 127  # of a symmetric grid, against its largest magnitude


@dataclass(frozen=True)
class Rows:
    """The real numbers `(values - zero_point) * scale`. The last two are floats, with one element for each row."""

    values: Tensor
    scale: Tensor
    zero_point: Tensor | None = None

    def tensor(self) -> Tensor:
        steps = tosa.cast(self.values, self.scale.dtype)
        return (steps if self.zero_point is None else steps - self.zero_point) * self.scale


def quantize_rows(x: Tensor, *, symmetric: bool = False) -> Rows:
    """Each row of the last axis gets the int8 grid that just holds it and zero."""
    if symmetric:
        scale = tosa.clamp(tosa.reduce_max(abs(x), -1, keepdims=True) * STEP, LEAST_SCALE)
        return Rows(tosa.cast(x / scale, np.int8), scale)
    low = tosa.clamp(tosa.reduce_min(x, -1, keepdims=True), high=0)
    high = tosa.clamp(tosa.reduce_max(x, -1, keepdims=True), low=0)
    scale = tosa.clamp((high - low) * (1 / 255), LEAST_SCALE)
    steps = tosa.reciprocal(scale)
    zero_point = tosa.cast(tosa.cast(-128 - low * steps, np.int8), x.dtype)
    return Rows(tosa.cast(x * steps + zero_point, np.int8), scale, zero_point)


def match(x: Tensor) -> Rows | None:
    """The rows that `Rows.tensor` made `x` of, in the shape that they have before any reshape."""
    if not (product := made_by(x := before_reshapes(x), "tosa.mul")):
        return None
    (steps, scale), zero_point = product.operands[:2], None
    if difference := made_by(steps, "tosa.sub"):
        steps, zero_point = difference.operands
    cast = made_by(steps, "tosa.cast")
    if not cast or cast.operands[0].dtype != np.int8 or steps.shape != x.shape or not x.rank:
        return None
    if any(part is not None and part.shape != (*x.shape[:-1], 1) for part in (scale, zero_point)):
        return None
    return Rows(cast.operands[0], scale, zero_point)


def source_of(rows: Rows) -> Tensor | None:
    """The floats that a symmetric `quantize_rows` made these of, once the back end has made its quotient one op."""
    cast, clamp = made_by(rows.values, "tosa.cast"), made_by(rows.scale, "tosa.clamp")
    quotient, product = cast and cast.operands[0].producer, clamp and made_by(clamp.operands[0], "tosa.mul")
    peak = product and made_by(product.operands[0], "tosa.reduce_max")
    sizes = peak and made_by(before_reshapes(peak.operands[0]), "tosa.abs")  # passes move a reshape past it
    if not (clamp and quotient and product and peak and sizes) or operator_of(quotient.mlir) != "tosakit.divide":
        return None
    x, step = quotient.operands[0], product.operands[1].constant
    numbers = clamp.attrs["min_val"], clamp.attrs["max_val"], *(() if step is None else step.flat)
    is_same = np.array_equal(np.array(numbers, np.float32), np.array([LEAST_SCALE, np.inf, STEP], np.float32))
    keeps_nans = "IGNORE" not in (op.attrs.get("nan_mode") for op in (clamp, peak))
    is_of_x = before_reshapes(sizes.operands[0]) == before_reshapes(x) and peak.operands[0].shape == x.shape
    is_by_row = is_of_x and peak.attrs["axis"] == x.rank - 1 and quotient.operands[1] == rows.scale
    return x if is_same and keeps_nans and is_by_row and rows.zero_point is None and x.dtype == np.float32 else None


def matmul(x: Tensor, weights_kn: Weights, *, symmetric: bool = False) -> Tensor:
    rows = x.reshape(1, -1, x.shape[-1])
    y = _layer(tosa.matmul, rows, quantize_rows(rows, symmetric=symmetric), weights_kn, summed=(0,))
    return y.reshape(*x.shape[:-1], -1)


def conv2d(x_nhwc: Tensor, weights_ohwi: Weights, **options: Any) -> Tensor:
    """Each image is one row. `options` are `symmetric`, and the window and groups of `tosa.conv2d`."""
    return _convolution(tosa.conv2d, x_nhwc, weights_ohwi, weights_ohwi.shape[1:3], (1, 2, 3), **options)


def depthwise_conv2d(x_nhwc: Tensor, weights_hwcm: Weights, **options: Any) -> Tensor:
    return _convolution(tosa.depthwise_conv2d, x_nhwc, weights_hwcm, weights_hwcm.shape[:2], (0, 1), **options)


def _convolution(
    build: Callable[..., Tensor],
    x: Tensor,
    weights: Weights,
    kernel: Sequence[int],
    summed: tuple[int, ...],
    *,
    symmetric: bool = False,
    stride: Sizes = 1,
    dilation: Sizes = 1,
    pad: Padding = 0,
    **groups: int,
) -> Tensor:
    rows = quantize_rows(x.reshape(x.shape[0], -1), symmetric=symmetric)
    if rows.zero_point is not None and _is_per_channel(weights, summed):
        # TOSA pads with a constant, and this zero point is not one. Zeros in the input become it.
        amounts = np.reshape(fit_window("conv2d", x, kernel, stride, dilation, pad)[2]["pad"], (2, 2))
        if amounts.any():
            x, pad = tosa.pad(x, [(0, 0), *amounts.tolist(), (0, 0)]), 0
            steps, zero_point = (part.reshape(-1, 1, 1, 1) for part in (tosa.reciprocal(rows.scale), rows.zero_point))
            rows = Rows(tosa.cast(x * steps + zero_point, np.int8), rows.scale, rows.zero_point)

    def product(image: Tensor, weight: Tensor) -> Tensor:
        return build(image, weight, stride=stride, dilation=dilation, pad=pad, **groups)

    return _layer(product, x, rows, weights, summed)


def _is_per_channel(weights: Weights, summed: tuple[int, ...]) -> bool:
    is_symmetric = weights.zero_point is None or not weights.zero_point.any()
    return weights.bits <= 8 and is_symmetric and all(weights.block[axis] == weights.shape[axis] for axis in summed)


def _layer(
    product: Callable[[Tensor, Tensor], Tensor], x: Tensor, rows: Rows, weights: Weights, summed: tuple[int, ...]
) -> Tensor:
    if not _is_per_channel(weights, summed):
        return product(rows.tensor().reshape(x.shape), weights.tensor(x.dtype))
    total = product(rows.values.reshape(x.shape), weights.integers())
    per_row = rows.scale.shape + (1,) * (total.rank - rows.scale.rank)
    sums = weights.values.sum(summed, np.int32, keepdims=True)
    if rows.zero_point is not None:
        total = total - tosa.cast(rows.zero_point.reshape(per_row), np.int32) * sums.ravel()
    y = tosa.cast(total, x.dtype) * rows.scale.reshape(per_row)
    if weights.scale is None:
        return y
    return y * Weights(np.ones(sums.shape, np.int8), weights.scale).expanded(x.dtype).ravel()
