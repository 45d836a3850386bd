"""TensorFlow ops that the TFLite converter lacks or gets wrong, written with those that it does right.

Importing this loads TensorFlow.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tosakit.compiler.frameworks.keras import framework
from tosakit.compiler.frontends.keras.substitutes import (
    assertions,
    fences,
    functions,
    loops,
    signals,
    slices,
    suppression,
    windows,
)

tf, _ = framework.load()

_INTEGER_ARITHMETIC = ("AddV2", "BitwiseAnd", "Mul", "Sub")  # it has none of these on plain narrow integers
_IN_PATTERNS = {"Erf", "Erfc"}  # the converter knows these inside a GELU


def substitute(op: Any, missing: Collection[str]) -> list[Any] | None:
    """The results to use in place of the op's. `missing` names the ops on which a first conversion failed."""
    if (results := assertions.as_lookup(op)) is not None:
        return results
    if op.type in suppression.OPS:
        return suppression.cut_to_count(op)
    dtype = op.outputs[0].dtype if op.outputs else None
    if (
        op.type in functions.OPS
        and dtype in (tf.float16, tf.float32)
        and (op.type in missing or op.type not in _IN_PATTERNS)
    ):
        return [tf.cast(functions.OPS[op.type](tf.cast(op.inputs[0], tf.float32)), dtype)]
    # The converter reports a narrow op by the name of whatever it has rewritten that op to, so all are widened.
    types = {key: op.get_attr(key) for key in ("T", "Tparams") if key in op.node_def.attr}
    if missing and op.type != "Bitcast" and (halves := [key for key, kind in types.items() if kind == tf.float16]):
        return _widened(op, halves, tf.float16, tf.float32)
    if op.type in _INTEGER_ARITHMETIC and dtype in (tf.int8, tf.uint8, tf.int16):
        return _widened(op, ["T"], dtype, tf.int32)
    return _substituted(op)


def _substituted(op: Any) -> list[Any] | None:
    is_static = all(x.shape.is_fully_defined() for x in op.inputs)
    result = _OPS[op.type](op) if op.type in _OPS and (is_static or op.type not in windows.OPS) else None
    return None if result is None else [result]


def _widened(op: Any, types: list[str], narrow: Any, wide: Any) -> list[Any]:
    """`types` names the attributes that say `narrow`."""
    inputs = [tf.cast(x, wide) if x.dtype == narrow else x for x in op.inputs]
    changed = dict.fromkeys(types, tf.compat.v1.AttrValue(type=wide.as_datatype_enum))
    widened = op.graph.create_op(op.type, inputs, attrs=dict(op.node_def.attr) | changed)
    results = _substituted(widened) or widened.outputs
    return [tf.cast(y, like.dtype) for y, like in zip(results, op.outputs, strict=True)]


def _low_bits(op: Any) -> Any:
    """With such a mask Keras unpacks the rows of an int4 embedding."""
    x, mask = op.inputs[0], tf.get_static_value(op.inputs[1])
    if mask is None or mask.ndim or mask < 0 or (int(mask) + 1).bit_count() != 1 or mask >= 1 << 30:
        return None
    return tf.math.floormod(x, int(mask) + 1)


_OPS = fences.OPS | loops.OPS | signals.OPS | slices.OPS | windows.OPS | {"BitwiseAnd": _low_bits}
