"""The Keras frontend: a traced model goes through TensorFlow's TFLite converter, and then our TFLite frontend."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tosakit.compiler.frameworks.keras.tracing import Trace, Traceable
from tosakit.compiler.frontends import tflite
from tosakit.compiler.frontends.keras.assertions import name_assertions
from tosakit.compiler.frontends.keras.checking import check
from tosakit.compiler.frontends.keras.converter import for_litert, input_names, to_tflite
from tosakit.compiler.frontends.keras.weights import lift, put_back, values_of
from tosakit.compiler.frontends.options import ImportOptions, Tap
from tosakit.compiler.tosa import Origin
from tosakit.compiler.tosa.core import sizes
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.base.errors import FileError, UnsupportedError, UsageError


def import_model(source: Any, options: ImportOptions) -> Module:
    """`source` is a model, or the path of a .keras file, an .h5 file or a SavedModel folder."""
    model = _traceable(source, options)
    return _import(model, model.trace(open_axes=_open_axes(options)), options)


def import_layers(source: Any, options: ImportOptions) -> tuple[Module, list[Tap]]:
    """The taps are the outputs of Keras's layers, not of the converter's ops."""
    model = _traceable(source, options)
    trace = model.trace(layers=True, open_axes=_open_axes(options))
    taps = [Tap(y.key, Origin(y.layer, y.kind, index)) for index, y in enumerate(trace.layer_outputs)]
    return _import(model, trace, options), taps


def _traceable(source: Any, options: ImportOptions) -> Traceable:
    if options.gradients:
        raise UsageError("gradients=True needs a PyTorch model; a Keras model is imported for inference only")
    return Traceable(source, options.example_inputs, options.input_shapes, options.signature)


def _open_axes(options: ImportOptions) -> dict[str, list[int]]:
    return {name: [axis for axis, n in enumerate(shape) if sizes.varies(n)] for name, shape in options.lengths.items()}


def _import(model: Traceable, trace: Trace, options: ImportOptions) -> Module:
    lifted, weights = lift(trace)
    shapes = [spec.shape for spec in trace.inputs]
    flatbuffer = to_tflite(lifted, shapes)
    pairs = list(zip(input_names(flatbuffer), trace.inputs, strict=False))
    lengths = {name: options.lengths[spec.name] for name, spec in pairs if spec.name in options.lengths}
    try:
        module = tflite.import_model(flatbuffer, ImportOptions(lengths=lengths))
    except (FileError, UnsupportedError) as error:
        raise UnsupportedError(str(error).replace("the .tflite", "the Keras model", 1)) from error.__cause__
    check(model, trace, lambda: for_litert(lifted, shapes, flatbuffer), values_of(weights))
    name_assertions(module)
    function = module.functions[0]
    put_back(function, weights)
    converted, names = function.signature, [*trace.output_names, *(y.key for y in trace.layer_outputs)]
    inputs = tuple(replace(x, name=spec.name) for x, spec in zip(converted.inputs, trace.inputs, strict=True))
    outputs = tuple(replace(y, name=name) for y, name in zip(converted.outputs, names, strict=True))
    function.describe(replace(converted, name=trace.name, inputs=inputs, outputs=outputs))
    return module
