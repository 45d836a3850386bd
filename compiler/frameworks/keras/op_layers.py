"""Keras 2's layers that each call one of TensorFlow's functions. The file gives only a name and plain arguments.

Importing this loads TensorFlow.
"""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from tosakit.compiler.frameworks.keras import framework
from tosakit.runtime.base.errors import UnsupportedError

tf, keras = framework.load()

INPUT = "__input__"  # the class of what stands for a tensor among the arguments
# Functions that only compute. Elsewhere in TensorFlow, some read files, load libraries or call Python.
_COMPUTING = re.compile(
    r"""
    (compat\.v1\.)? (
        (__operators__ | bitwise | image | linalg | math | nn | signal) \. [a-z][a-z0-9_]*
        | argsort | batch_to_space(_nd)? | bitcast | boolean_mask | broadcast_to | cast | clip_by_(norm|value) | concat
        | convert_to_tensor | depth_to_space | einsum | ensure_shape | expand_dims | extract_image_patches | eye | fill
        | gather(_nd)? | identity | linspace | meshgrid | norm | one_hot | (ones|zeros)(_like)? | pad | range | rank
        | realdiv | repeat | reshape | reverse(_sequence)? | roll | scatter_nd | searchsorted | sequence_mask | shape
        | size | slice | sort | space_to_(batch(_nd)?|depth) | split | squeeze | stack | stop_gradient | strided_slice
        | tensor_scatter_nd_(add|max|min|sub|update) | tensordot | tile | transpose | truncate(div|mod) | unstack
        | where
    )
    """,
    re.VERBOSE,
)


def function_named(name: str) -> Callable[..., Any]:
    if name == "__operators__.add":  # which takes no plain number on its left
        return lambda x, y: tf.raw_ops.AddV2(x=x, y=y)
    found = (
        functools.reduce(lambda x, key: getattr(x, key, None), name.split("."), tf)
        if _COMPUTING.fullmatch(name)
        else None
    )
    if not inspect.isfunction(found):
        raise UnsupportedError(f"it calls tf.{name}, which is not known to do nothing but compute")
    return found


class TFOpLambda(keras.layers.Layer):  # type: ignore[name-defined]
    """`arguments` are the first and the named ones, as JSON."""

    def __init__(self, function: str, arguments: str, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self._function, self._arguments = function_named(function), arguments

    def call(self, inputs: Any) -> Any:
        tensors = inputs if isinstance(inputs, list) else [inputs]
        first, named = json.loads(self._arguments, object_hook=functools.partial(_argument, tensors))
        return self._function(first, **{key: value for key, value in named.items() if key != "name"})


def _argument(tensors: Sequence[Any], fields: dict[str, Any]) -> Any:
    match fields:
        case {"class_name": "__tuple__", "items": items}:
            return tuple(items)
        case {"class_name": "TensorShape", "items": items}:
            return tf.TensorShape(items)
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": kind, "position": position} if kind == INPUT:
            return tensors[position]
        case {"start": start, "stop": stop, "step": step}:
            return slice(start, stop, step)
    return fields
