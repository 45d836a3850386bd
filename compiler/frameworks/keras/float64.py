"""A traced function with every float32 widened, for TensorFlow to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tosakit.compiler.frameworks.keras import framework
from tosakit.compiler.frameworks.keras.tracing import is_stateful
from tosakit.runtime.base.errors import UnsupportedError

_SUFFIX = "_in_float64"


def in_float64(function: Any) -> Callable[..., Any]:
    """It takes the same tensors. Some of TensorFlow's ops have no such form."""
    tf, _ = framework.load()
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2_as_graph

    if is_stateful(function):
        raise UnsupportedError("a model with state cannot be run in float64")
    try:
        with framework.quiet():
            frozen, graph = convert_variables_to_constants_v2_as_graph(function, lower_control_flow=False)
            _widen(graph)
            whole = tf.compat.v1.wrap_function(lambda: tf.compat.v1.import_graph_def(graph, name=""), [])
            wide = whole.prune([x.name for x in frozen.inputs], [y.name for y in frozen.outputs])
    except Exception as error:  # TensorFlow raises every kind
        raise UnsupportedError(f"TensorFlow cannot run the model in float64: {framework.gist(error)}") from error
    return lambda *tensors: wide(*(tf.cast(x, tf.float64) if x.dtype == tf.float32 else x for x in tensors))


def _widen(graph: Any) -> None:
    tf, _ = framework.load()
    pairs = (tf.float32, tf.float64), (tf.complex64, tf.complex128)
    wider, functions = {a.as_datatype_enum: b.as_datatype_enum for a, b in pairs}, graph.library.function
    for function in functions:  # TensorFlow knows a function by its name, and has the narrow one already
        function.signature.name += _SUFFIX
    for argument in (x for each in functions for x in (*each.signature.input_arg, *each.signature.output_arg)):
        argument.type = wider.get(argument.type, argument.type)
        del argument.handle_data[:]
    for node in (*graph.node, *(node for each in functions for node in each.node_def)):
        node.ClearField("experimental_type")
        for value in node.attr.values():
            for named in [value.func] if value.HasField("func") else value.list.func:
                named.name += _SUFFIX
            if value.type in wider:
                value.type = wider[value.type]
            elif value.list.type:
                value.list.type[:] = [wider.get(kind, kind) for kind in value.list.type]
            elif value.tensor.dtype in wider:
                array = tf.make_ndarray(value.tensor)
                value.tensor.CopyFrom(tf.make_tensor_proto(array.astype(np.promote_types(array.dtype, np.float64))))
