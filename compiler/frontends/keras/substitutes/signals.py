"""Fourier transforms and complex arithmetic. LiteRT has only a real transform of a power of two.

A complex op is left as it is. An op that makes real numbers of one works back through it to real ops.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from tosakit.compiler.frameworks.keras import framework
from tosakit.compiler.lowerings.fourier import SHORTEST_FFT
from tosakit.runtime.base import limits

tf, _ = framework.load()

FOR_LITERT = ContextVar("for_litert", default=False)  # whether LiteRT is to run the result, and not our frontend
_LINEAR = {"Add", "AddV2", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Mean", "Neg", "Pack", "Pad", "Reshape"}
_LINEAR |= {"ReverseV2", "Slice", "Squeeze", "StridedSlice", "Sub", "Sum", "Tile", "Transpose"}


def _parts(z: Any) -> tuple[Any, Any]:
    """The real and the imaginary one."""
    op = z.op
    if (known := tf.get_static_value(z)) is not None:
        return tf.constant(np.real(known)), tf.constant(np.imag(known))
    if op.type in _LINEAR:
        pairs = [_parts(x) if x.dtype.is_complex else (x, x) for x in op.inputs]
        real = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        attributes = {
            key: real if value.type == tf.complex64.as_datatype_enum else value
            for key, value in op.node_def.attr.items()
        }
        a, b = (
            op.graph.create_op(op.type, list(inputs), attrs=attributes).outputs[0]
            for inputs in zip(*pairs, strict=True)
        )
        return a, b
    match op.type:
        case "Complex":
            a, b = op.inputs
            if a.shape != b.shape or not a.shape.is_fully_defined():
                a, b = a + tf.zeros_like(b), b + tf.zeros_like(a)
            return a, b
        case "Cast" if not op.inputs[0].dtype.is_complex:
            return tf.cast(op.inputs[0], tf.float32), tf.zeros_like(op.inputs[0], tf.float32)
        case "Conj":
            a, b = _parts(op.inputs[0])
            return a, -b
        case "Exp":
            a, b = _parts(op.inputs[0])
            return tf.exp(a) * tf.cos(b), tf.exp(a) * tf.sin(b)
        case "Mul":
            (a, b), (c, d) = map(_parts, op.inputs)
            return a * c - b * d, a * d + b * c
        case "RFFT" if (length := _length(op)) is not None:
            return _spectrum(_fitted(op.inputs[0], length))
        case "FFT" | "IFFT" | "FFT2D" | "IFFT2D" if None not in z.shape[-1 - ("2D" in op.type) :]:
            return _complex_transform(*_parts(op.inputs[0]), op.type)
    return tf.math.real(z), tf.math.imag(z)


def _length(op: Any) -> int | None:
    known = tf.get_static_value(op.inputs[1])
    return None if known is None or op.inputs[0].shape[-1] is None else int(known[0])


def _fitted(x: Any, length: int) -> Any:
    """With its last axis cut or padded."""
    return tf.pad(x[..., :length], [[0, 0]] * (x.shape.rank - 1) + [[0, max(length - x.shape[-1], 0)]])


def _spectrum(x: Any) -> tuple[Any, Any]:
    length = x.shape[-1]
    if length > 1 and (length.bit_count() == 1 or (length >= SHORTEST_FFT and not FOR_LITERT.get())):
        z = tf.signal.rfft(x)
        return tf.math.real(z), tf.math.imag(z)
    limits.check_table(length * (length // 2 + 1))
    roots = np.fft.rfft(np.eye(length))
    return tf.tensordot(x, np.float32(roots.real), 1), tf.tensordot(x, np.float32(roots.imag), 1)


def _complex_transform(real: Any, imag: Any, kind: str) -> tuple[Any, Any]:
    """By a real transform of each part. With the parts exchanged before and after, it is the inverse."""
    if kind.startswith("I"):
        imag, real = _complex_transform(imag, real, kind[1:])
        count = math.prod(real.shape[-1 - ("2D" in kind) :])
        return real / count, imag / count
    if kind == "FFT2D":
        for _ in range(2):
            real, imag = map(tf.linalg.matrix_transpose, _complex_transform(real, imag, "FFT"))
        return real, imag
    bins = np.arange(real.shape[-1], dtype=np.int32)
    sources, signs = np.minimum(bins, bins.size - bins), np.float32(np.where(2 * bins > bins.size, -1, 1))
    (a, b), (c, d) = ([tf.gather(part, sources, axis=-1) for part in _spectrum(x)] for x in (real, imag))
    return a - d * signs, b * signs + c


def _inverse_transform(op: Any) -> Any:
    """By way of the Hartley transform, which is its own inverse, and which a forward transform gives."""
    if (length := _length(op)) is None:
        return None
    bins, mirrored = length // 2 + 1, np.arange((length - 1) // 2, 0, -1, dtype=np.int32)

    def hartley(real: Any, imag: Any) -> Any:
        return tf.concat([real - imag, tf.gather(real + imag, mirrored, axis=-1)], -1)

    real, imag = (_fitted(part, bins) for part in _parts(op.inputs[0]))
    # As in TensorFlow, the bins that are their own mirror image count as real.
    imag = tf.where(np.isin(np.arange(bins), mirrored), imag, 0.0)
    return hartley(*_spectrum(hartley(real, imag))) * (1 / length)


def _magnitude(op: Any) -> Any:
    real, imag = _parts(op.inputs[0])
    if real.op.type == "Real" and imag.op.type == "Imag" and real.op.inputs[0] is imag.op.inputs[0]:
        return tf.abs(real.op.inputs[0])
    high, low = tf.maximum(abs(real), abs(imag)), tf.minimum(abs(real), abs(imag))
    return high * tf.sqrt(1 + tf.square(tf.where(high > low, low / high, 1.0)))


def _single(substitute: Callable[[Any], Any], op: Any) -> Any:
    return substitute(op) if op.inputs[0].dtype == tf.complex64 else None


OPS: dict[str, Callable[[Any], Any]] = {
    name: partial(_single, substitute)
    for name, substitute in {
        "Real": lambda op: _parts(op.inputs[0])[0],
        "Imag": lambda op: _parts(op.inputs[0])[1],
        "Angle": lambda op: tf.atan2(*_parts(op.inputs[0])[::-1]),
        "ComplexAbs": _magnitude,
        "IRFFT": _inverse_transform,
    }.items()
}
