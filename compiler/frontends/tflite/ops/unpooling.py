"""MediaPipe's pooling that says where each maximum was, and the op that puts values back there."""

from __future__ import annotations

import itertools

import numpy as np

from tosakit.compiler import tosa
from tosakit.compiler.frontends.tflite.node import Node, require
from tosakit.compiler.frontends.tflite.ops.convolution import MEDIAPIPE_SAME
from tosakit.compiler.frontends.tflite.quantized import ACTIVATION_RANGES
from tosakit.compiler.frontends.tflite.registry import lowering
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.ops.window import Padding, fit_window
from tosakit.runtime.base import limits
from tosakit.runtime.base.errors import UnsupportedError

_MAX_TAPS = 256  # each is a few ops
_NUDGE = 0.1  # a position in the window is a float, which MediaPipe lifts clear of the integer below


def _window(node: Node) -> tuple[tuple[int, int], tuple[int, int]]:
    """The kernel and the stride. The options are LiteRT's struct for pools."""
    _, stride_w, stride_h, width, height = node.packed_options(5)
    require(min(stride_w, stride_h, width, height) > 0, "its window and strides must be positive")
    if height * width > _MAX_TAPS:
        raise UnsupportedError(f"its window of {height}x{width} is over the limit of {_MAX_TAPS} elements")
    return (height, width), (stride_h, stride_w)


@lowering("MaxPoolingWithArgmax2D", custom=True, note="MediaPipe's")
def max_pooling_with_argmax(node: Node) -> list[Tensor]:
    (kernel, stride), (padding, *_, activation) = _window(node), node.packed_options(6)
    require(activation in ACTIVATION_RANGES, f"its activation {activation} is not a clamp")
    x = node.input(0, 4, kinds="f")
    pad: Padding = "same" if padding == MEDIAPIPE_SAME else 0
    best = tosa.max_pool2d(x, kernel, stride=stride, pad=pad)
    reached, sizes, window = fit_window("max_pool2d", x, kernel, stride, 1, pad)
    padded = tosa.pad(reached, [(0, 0), window["pad"][:2], window["pad"][2:], (0, 0)], -np.inf)
    where = tosa.full(best.shape, _NUDGE, x.dtype)
    for position, corner in reversed(list(enumerate(itertools.product(*map(range, kernel))))):  # the first one wins
        rows, columns = (
            slice(at, at + count * step, step) for at, count, step in zip(corner, sizes, stride, strict=True)
        )
        where = tosa.select(tosa.equal(padded[:, rows, columns], best), position + _NUDGE, where)
    return [tosa.clamp(best, *ACTIVATION_RANGES[activation]), where]


@lowering("MaxUnpooling2D", custom=True, note="MediaPipe's")
def max_unpooling(node: Node) -> Tensor:
    x, where, (kernel, stride) = node.input(0, 4, kinds="f"), node.input(1, 4, kinds="f"), _window(node)
    if kernel != stride:
        raise UnsupportedError(f"its window {list(kernel)} must equal its strides {list(stride)}")
    require(x.shape == where.shape, f"{where} are not positions for {x}")
    batch, height, width, depth = x.shape
    shape = batch, height * kernel[0], width * kernel[1], depth
    limits.check_shape(shape)
    values, positions = (part.reshape(batch * height, 1, width, 1, depth) for part in (x, tosa.floor(where)))
    taps = np.arange(kernel[0] * kernel[1]).reshape(kernel[0], 1, kernel[1], 1)
    return tosa.select(tosa.equal(positions, taps), values, 0).reshape(shape)
