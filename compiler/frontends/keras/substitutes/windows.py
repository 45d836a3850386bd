"""Pools, patches, resizes, counts and running products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()


def _pool_3d(pool_2d: Callable[..., Any], op: Any) -> Any:
    """Over height and width, and then over depth."""
    kernel, strides, padding = op.get_attr("ksize"), op.get_attr("strides"), op.get_attr("padding").decode()
    if op.get_attr("data_format") != b"NDHWC":
        return None
    (batch, depth, *plane), result = op.inputs[0].shape, op.outputs[0].shape
    planes = pool_2d(tf.reshape(op.inputs[0], [-1, *plane]), kernel[2:4], strides[2:4], padding)
    columns = tf.reshape(planes, [batch, depth, -1, plane[-1]])
    return tf.reshape(pool_2d(columns, [kernel[1], 1], [strides[1], 1], padding), result)


def _pinned_length(size: Any) -> int | None:
    """bincount's length is `minimum(maxlength, maximum(minlength, ...))`, which is fixed if the two are equal."""
    if size.op.type != "Minimum" or size.op.inputs[1].op.type != "Maximum":
        return None
    most, least = (tf.get_static_value(y.op.inputs[0]) for y in (size, size.op.inputs[1]))
    return int(most) if most is not None and most == least else None


def _bin_counts(op: Any) -> Any:
    values, size, weights = op.inputs
    count = _pinned_length(size)
    if count is None or weights.shape.num_elements() != 0:
        return None
    hits = tf.one_hot(values, count)
    return tf.cast((tf.reduce_max if op.get_attr("binary_output") else tf.reduce_sum)(hits, -2), weights.dtype)


def _resize(op: Any) -> Any:
    """Each kind of resize blends rows and then columns, so TensorFlow's own op shows its weights on an identity."""
    from tensorflow.python.framework import tensor_util

    x, *settings = op.inputs
    values = [tensor_util.try_evaluate_constant(setting) for setting in settings]
    if any(value is None for value in values):
        return None
    names = [argument.name for argument in op.op_def.input_arg[1:]]
    attributes = {item.name: op.get_attr(item.name) for item in op.op_def.attr if item.name != "T"}
    y = tf.cast(x, tf.float32)
    for axis in (1, 2):
        # The identity's columns are channels. Its other axis has one element, and stays as it is.
        along = {
            name: np.array([value[axis - 1], name != "translation"], value.dtype)
            for name, value in zip(names, values, strict=True)
        }
        image = np.eye(x.shape[axis], dtype=np.float32)[None, :, None]
        with tf.init_scope():
            resized = getattr(tf.raw_ops, op.type)(images=image, **along, **attributes)
        y = _blend(y, resized.numpy()[0, :, 0], axis)
    return y


def _blend(x: Any, weights: Any, axis: int) -> Any:
    """`weights` is `[outputs, inputs]`. An output reads only the inputs that it weighs, so a NaN stays near."""
    taps = np.argsort(weights == 0, axis=1, kind="stable")[:, : max(np.count_nonzero(weights, axis=1).max(), 1)]
    shares = np.take_along_axis(weights, taps, 1)
    taps = np.where(shares == 0, taps[:, :1], taps).astype(np.int32)
    shape = (-1, *[1] * (3 - axis))
    return sum(tf.gather(x, tap, axis=axis) * share.reshape(shape) for tap, share in zip(taps.T, shares.T, strict=True))


def _patches(op: Any) -> Any:
    """Each window's elements, side by side in the channels."""
    x, counts = op.inputs[0], op.outputs[0].shape[1:3]
    for axis, count in zip((2, 1), counts[::-1], strict=True):
        size, stride, rate = (op.get_attr(name)[axis] for name in ("ksizes", "strides", "rates"))
        taps = np.arange(count)[:, None] * stride + np.arange(size) * rate
        missing = max(taps.max() + 1 - x.shape[axis], 0)
        x = tf.pad(x, [[missing // 2, missing - missing // 2] if i == axis else [0, 0] for i in range(x.shape.rank)])
        x = tf.gather(x, taps.astype(np.int32), axis=axis)
    return tf.reshape(tf.transpose(x, (0, 1, 3, 2, 4, 5)), op.outputs[0].shape)


def _running_product(op: Any) -> Any:
    """Each step doubles the run of elements that a position has multiplied."""
    x, axis = op.inputs[0], tf.get_static_value(op.inputs[1])
    if axis is None:
        return None
    axis = int(axis) % x.shape.rank

    def shifted(y: Any, steps: int) -> Any:
        kept = y[(slice(None),) * axis + (slice(steps, None) if op.get_attr("reverse") else slice(-steps),)]
        amounts = [0, steps] if op.get_attr("reverse") else [steps, 0]
        return tf.pad(kept, [amounts if i == axis else [0, 0] for i in range(y.shape.rank)], constant_values=1)

    y = shifted(x, 1) if op.get_attr("exclusive") else x
    for power in range((x.shape[axis] - 1).bit_length()):
        y = y * shifted(y, 1 << power)
    return y


OPS: dict[str, Callable[[Any], Any]] = {
    "MaxPool3D": partial(_pool_3d, tf.nn.max_pool2d),
    "AvgPool3D": partial(_pool_3d, tf.nn.avg_pool2d),
    "DenseBincount": _bin_counts,
    "ExtractImagePatches": _patches,
    "Cumprod": _running_product,
    **dict.fromkeys(["ResizeArea", "ResizeBicubic", "ScaleAndTranslate"], _resize),
}
