"""Pooling and resizing. Neither rescales: LiteRT's kernels work on the stored numbers."""

from __future__ import annotations

from typing import Any

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.arithmetic import resampling
from tosakit.compiler.frontends.tflite.model import UINT8_OFFSET
from tosakit.compiler.frontends.tflite.node import Node, check_shape
from tosakit.compiler.frontends.tflite.ops.convolution import window_padding
from tosakit.compiler.frontends.tflite.quantized import activate
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import sizes
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import FileError, UnsupportedError


def _window(node: Node) -> dict[str, Any]:
    options = node.options
    kernel, stride = (options.filter_height, options.filter_width), (options.stride_h, options.stride_w)
    return {"kernel": kernel, "stride": stride, "pad": window_padding(node)}


@lowering("MAX_POOL_2D")
def max_pool_2d(node: Node) -> Tensor:
    return activate(node, tosa.max_pool2d(node.input(0, 4), **_window(node)))


@lowering("AVERAGE_POOL_2D")
def average_pool_2d(node: Node) -> Tensor:
    x = node.input(0, 4)
    origin = -UINT8_OFFSET if x.info.type == "uint8" else 0  # ties round away from the stored zero, not the real one
    return activate(node, tosa.avg_pool2d(x, input_zp=origin, output_zp=origin, **_window(node)))


@lowering("L2_POOL_2D")
def l2_pool_2d(node: Node) -> Tensor:
    x = node.input(0, 4)
    return activate(node, tosa.sqrt(tosa.avg_pool2d(x * x, **_window(node))))


def _axes(node: Node) -> list[resampling.Axis]:
    x, counts = node.input(0, 4), node.ints(1, "size")
    if len(counts) != 2 or min(sizes.bounds(counts)) < 1:
        raise FileError(f"it cannot resize {x} to {counts}")
    check_shape([x.shape[0], *counts, x.shape[3]])
    limits.check_table(max(sizes.bounds(counts)))
    modes = bool(node.options.align_corners), bool(node.options.half_pixel_centers)
    return [resampling.Axis(size, count, *modes) for size, count in zip(x.shape[1:3], counts, strict=True)]


@lowering("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest_neighbor(node: Node) -> Tensor:
    return resampling.nearest(node.input(0, 4), _axes(node))


@lowering("RESIZE_BILINEAR")
def resize_bilinear(node: Node) -> Tensor:
    x, axes = node.input(0, 4), _axes(node)
    if axes[0].align_corners and axes[0].half_pixel:
        raise FileError("align_corners and half_pixel_centers exclude each other")
    if all(axis.size == axis.count for axis in axes):
        return x
    if x.shape[1:3] == (1, 1):
        return tosa.tile(x, (1, axes[0].count, axes[1].count, 1))
    if x.dtype.kind == "f":
        return resampling.bilinear_float(x, axes)
    if x.info.type not in ("uint8", "int8", "int16"):
        raise UnsupportedError(f"images of type {x.info.type} are not supported")
    return (resampling.bilinear_unsigned if x.info.type == "uint8" else resampling.bilinear_signed)(x, axes)
