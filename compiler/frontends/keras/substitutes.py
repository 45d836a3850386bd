"""TensorFlow ops that the TFLite converter lacks, written with those that it has."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tosakit.compiler.frameworks.keras import framework

tf, _ = framework.load()

# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
_ERFC_SCALE, _ERFC_TERMS = 0.3275911, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0]
_SMALL = 0.1  # below this, a difference of nearly equal terms is less precise than a short series


def _near_zero(x: Any, terms: list[float], elsewhere: Any) -> Any:
    """`terms` are those of an odd series, highest first."""
    return tf.where(abs(x) < _SMALL, x * tf.math.polyval(terms, x * x), elsewhere)


def _erf(x: Any) -> Any:
    tail = tf.math.polyval(_ERFC_TERMS, 1 / (1 + _ERFC_SCALE * abs(x))) * tf.exp(-x * x)
    return _near_zero(x, [0.1128379167, -0.3761263890, 1.1283791671], tf.sign(x) * (1 - tail))


def _asinh(x: Any) -> Any:
    size = tf.maximum(abs(x), _SMALL)
    return _near_zero(x, [3 / 40, -1 / 6, 1.0], tf.sign(x) * (tf.math.log(size) + tf.math.log1p(tf.sqrt(1 + size**-2))))


def _pool_3d(pool_2d: Callable[..., Any], op: Any) -> Any:
    """Over height and width, and then over depth."""
    kernel, strides, padding = op.get_attr("ksize"), op.get_attr("strides"), op.get_attr("padding").decode()
    if op.get_attr("data_format") != b"NDHWC":
        return op.outputs[0]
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
        return op.outputs[0]
    hits = tf.one_hot(values, count)
    return tf.cast((tf.reduce_max if op.get_attr("binary_output") else tf.reduce_sum)(hits, -2), weights.dtype)


def _in_float32(op: Any, types: list[str]) -> list[Any]:
    """For mixed precision, as the converter has few float16 ops. `types` names the attributes that say float16."""
    wide = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    inputs = [tf.cast(x, tf.float32) if x.dtype == tf.float16 else x for x in op.inputs]
    results = op.graph.create_op(op.type, inputs, attrs=dict(op.node_def.attr) | dict.fromkeys(types, wide)).outputs
    return [tf.cast(y, like.dtype) for y, like in zip(results, op.outputs, strict=True)]


_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "Erf": _erf,
    "Erfc": lambda x: 1 - _erf(x),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
    "Asin": lambda x: tf.atan2(x, tf.sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: tf.atan2(tf.sqrt((1 - x) * (1 + x)), x),
    "Atan": lambda x: tf.atan2(x, tf.ones_like(x)),
    "Sinh": lambda x: tf.tanh(x) * (tf.exp(x) + tf.exp(-x)) / 2,
    "Cosh": lambda x: (tf.exp(x) + tf.exp(-x)) / 2,
    "Asinh": _asinh,
    "Acosh": lambda x: 2 * tf.math.log(tf.sqrt((x + 1) / 2) + tf.sqrt((x - 1) / 2)),
    "Atanh": lambda x: _near_zero(x, [1 / 5, 1 / 3, 1.0], tf.math.log((1 + x) / (1 - x)) / 2),
}
_OPS: dict[str, Callable[[Any], Any]] = {
    "MaxPool3D": partial(_pool_3d, tf.nn.max_pool2d),
    "AvgPool3D": partial(_pool_3d, tf.nn.avg_pool2d),
    "DenseBincount": _bin_counts,
}


@contextmanager
def substituting(names: Collection[str]) -> Iterator[None]:
    """While a model is traced, replace what can be replaced of the ops with these names."""
    from tensorflow.python.framework import op_callbacks

    def replace(name: str, inputs: Any, attributes: Any, outputs: Any, **_: Any) -> list[Any] | None:
        if not outputs or not tf.is_symbolic_tensor(outputs[0]):
            return None
        op, dtype = outputs[0].op, outputs[0].dtype
        if name in _FUNCTIONS and name in names and dtype in (tf.float16, tf.float32):
            return [tf.cast(_FUNCTIONS[name](tf.cast(op.inputs[0], tf.float32)), dtype)]
        # The converter reports a float16 op by the name of whatever it has rewritten that op to, so all are widened.
        halves = [key for key in ("T", "Tparams") if key in op.node_def.attr and op.get_attr(key) == tf.float16]
        if halves and name != "Bitcast":
            return _in_float32(op, halves)
        return [_OPS[name](op)] if name in _OPS and name in names else None

    op_callbacks.add_op_callback(replace)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(replace)
