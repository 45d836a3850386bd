"""Blockwise quantization: a scale and a zero point for each block of a tensor, held in tensors of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tosakit.compiler.frontends.tflite.model import Quantization
from tosakit.compiler.tosa.core.types import Array, Shape


def blockwise(details: Any, shape: Shape, parameter: Callable[[int], Array], offset: int) -> Quantization | None:
    """None if they do not fit `shape`. `parameter` reads a tensor, and `offset` comes off the zero points.

    The first form of the schema gives only a block's length along the last axis. The second gives its shape.
    """
    has_shape = details.blockShape is not None and len(details.blockShape) > 0
    block = [int(size) for size in details.blockShape] if has_shape else [1] * (len(shape) - 1) + [details.blockSize]
    if len(block) != len(shape) or min(*block, *shape) < 1:
        return None
    counts = [-(-size // length) for size, length in zip(shape, block, strict=True)]
    has_zero_points = details.zeroPoints >= (0 if has_shape else 1)
    parts = [
        parameter(details.scales),
        parameter(details.zeroPoints) if has_zero_points else np.zeros([1] * len(shape)),
    ]
    if not has_shape:
        parts = [part.reshape(counts) if part.size == np.prod(counts) else part for part in parts]
    for part in parts:
        fits = part.ndim == len(shape) and all(found in (1, n) for found, n in zip(part.shape, counts, strict=True))
        if not fits or part.dtype.kind not in "iuf" or not np.isfinite(part).all():
            return None
    scales, zero_points = (_in_whole_blocks(part.astype(np.float32), shape, block) for part in parts)
    return Quantization(scales, zero_points - offset, blocks="shaped" if has_shape else "along rows")


def _in_whole_blocks(part: Array, shape: Shape, block: list[int]) -> Array:
    """A last block that is cut short makes all of them smaller, so that they divide the axis."""
    for axis, (size, length) in enumerate(zip(shape, block, strict=True)):
        if part.shape[axis] > 1 and size % length:
            part = part.take(np.arange(0, size, np.gcd(size, length)) // length, axis)
    return part
