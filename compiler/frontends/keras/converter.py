"""TensorFlow's TFLite converter, with no quantization and no TensorFlow ops left over."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from tosakit.compiler.frameworks.keras import framework
from tosakit.compiler.frameworks.keras.replay import replay
from tosakit.compiler.frameworks.keras.tracing import is_stateful, operations
from tosakit.runtime.base.errors import UnsupportedError

_UNCONVERTED = re.compile(r"error: (?:loc\(.*\): )?'tf\.(\w+)' op is neither a custom op nor a flex op")


class MissingOps(UnsupportedError):
    def __init__(self, counts: Counter[str]) -> None:
        ops = ", ".join(f"{name} × {count}" for name, count in counts.items())
        super().__init__(
            f"TensorFlow's TFLite converter has no equivalent for {ops}; rewrite those layers with other ops, "
            "or in float32 if they use another type"
        )
        self.names = set(counts)


def to_tflite(function: Any, shapes: Sequence[Sequence[int]] = ()) -> bytearray:
    """Its first subgraph has the concrete function's inputs and outputs, in their order.

    The first inputs get `shapes`, where the converter would record an open size as 1.
    """
    from tosakit.compiler.frontends.keras.substitutes import substitute  # it loads TensorFlow

    try:
        model = _convert(replay(function, partial(substitute, missing=())))
    except MissingOps as missing:
        model = _convert(replay(function, partial(substitute, missing=missing.names)))
    for tensor, shape in zip(_inputs(model), shapes, strict=False):
        if shape:
            tensor.ShapeAsNumpy()[:] = shape  # a view of the model's own bytes
    return model


def for_litert(function: Any, shapes: Sequence[Sequence[int]], converted: bytearray | None = None) -> bytes:
    """As `to_tflite`, whose result `converted` will do unless it may have a Fourier transform that LiteRT lacks."""
    from tosakit.compiler.frontends.keras.substitutes.signals import FOR_LITERT

    if converted is not None and not any("FFT" in op.type for op in operations(function)):
        return bytes(converted)
    token = FOR_LITERT.set(True)
    try:
        return bytes(to_tflite(function, shapes))
    finally:
        FOR_LITERT.reset(token)


def input_names(model: bytearray) -> list[str]:
    return [tensor.Name().decode() for tensor in _inputs(model)]


def _inputs(model: bytearray) -> list[Any]:
    graph = schema.Model.GetRootAs(model, 0).Subgraphs(0)
    return [graph.Tensors(graph.Inputs(position)) for position in range(graph.InputsLength())]


def _convert(function: Any) -> bytearray:
    tf, _ = framework.load()
    owner = None  # without one the converter freezes the variables, and with one it keeps those that are written
    if is_stateful(function):
        owner = tf.Module()
        owner.state = list(function.variables)
    try:
        with framework.quiet():
            converter = tf.lite.TFLiteConverter.from_concrete_functions([function], owner)
            converter.canonicalizing_inf_as_min_max_float = False
            model = bytearray(converter.convert())
    except Exception as error:  # the converter raises every kind
        if counts := Counter(_UNCONVERTED.findall(str(error))):
            raise MissingOps(counts) from error
        raise UnsupportedError(_explain(error)) from error
    _restore_order(model)
    return model


def _restore_order(model: bytearray) -> None:
    """The converter shuffles a signature's tensors, but their names still end in their positions."""
    root = schema.Model.GetRootAs(model, 0)
    if not root.SignatureDefsLength():
        return
    signature, graph = schema.SignatureDefT.InitFromObj(root.SignatureDefs(0)), root.Subgraphs(0)
    for entries, indices in ((signature.inputs, graph.InputsAsNumpy()), (signature.outputs, graph.OutputsAsNumpy())):
        if entries:
            ordered = sorted(entries, key=lambda entry: int(entry.name.rpartition(b"_")[2]))
            indices[:] = [entry.tensorIndex for entry in ordered]  # a view of the model's own bytes


def _explain(error: Exception) -> str:
    first = re.search(r"error: (.+)", str(error))
    return f"TensorFlow's TFLite converter failed: {framework.gist(ValueError(first[1]) if first else error)}"
