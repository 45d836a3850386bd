"""Tracing a model, in inference mode."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tosakit.compiler.frameworks.keras import calling, framework, loading
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.base.errors import Error, UnsupportedError, UsageError

_WRITES = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}


@dataclass(frozen=True)
class LayerOutput:
    """One result of one call of a layer. `key` is unique in the model."""

    key: str
    layer: str
    kind: str


@dataclass(frozen=True)
class Trace:
    """`function` takes the inputs, and returns a list of the outputs and then of the layers' outputs."""

    name: str
    function: Any
    inputs: tuple[TensorSpec, ...]
    output_names: list[str]
    layer_outputs: list[LayerOutput]


def operations(function: Any) -> Iterator[Any]:
    """The ops of a concrete function, and of all that it calls."""
    graphs = [function.graph, *(inner.graph for inner in function.graph._functions.values() if inner.graph)]
    return (op for graph in graphs for op in graph.get_operations())


def is_stateful(function: Any) -> bool:
    return any(op.type in _WRITES for op in operations(function))


class Traceable:
    """A model with its inputs settled. It keeps the model's variables alive for the traces."""

    def __init__(
        self, source: Any, example_inputs: Any, input_shapes: Mapping[str, Sequence[int]], signature: str | None
    ) -> None:
        self._model = loading.load_model(Path(source)) if isinstance(source, str | os.PathLike) else source
        self._convention = calling.convention_of(self._model, example_inputs, input_shapes, signature)
        self._inputs = calling.static_inputs(self._convention.inputs, input_shapes)

    @property
    def has_layers(self) -> bool:
        return hasattr(self._model, "layers")

    def trace(self, *, layers: bool = False, open_axes: Mapping[str, Collection[int]] | None = None) -> Trace:
        """The function takes any size along the `open_axes` of each input."""
        tf, _ = framework.load()
        if layers and not self.has_layers:
            raise UnsupportedError("only a Keras model has layers to compare; give the model or its .keras file")
        names: list[str] = []
        recorded: dict[LayerOutput, Any] = {}

        def flat(*tensors: Any) -> list[Any]:
            recorded.clear()  # a trace that creates variables runs twice
            with _recording(self._model, recorded) if layers else ExitStack():
                outputs = self._convention.call(*tensors)
            names[:] = outputs
            return [tf.convert_to_tensor(y) for y in (*outputs.values(), *recorded.values())]

        specs = []
        for position, spec in enumerate(self._inputs):
            opened = (open_axes or {}).get(spec.name, ())
            shape = [None if axis in opened else size for axis, size in enumerate(spec.shape)]
            specs.append(tf.TensorSpec(shape, spec.dtype, f"input_{position}"))
        try:
            with framework.quiet():
                function = tf.function(flat).get_concrete_function(*specs)
        except Error:
            raise
        except Exception as error:  # the model's own code runs here
            inputs = ", ".join(map(str, self._inputs))
            raise UsageError(f"the model cannot be traced on {inputs}: {framework.gist(error)}") from error
        if not names:
            raise UnsupportedError("the model returns no tensor")
        return Trace(self._convention.name, function, tuple(self._inputs), names, list(recorded))


def _layers(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for layer in model.layers:
        if getattr(layer, "layers", None):
            yield from _layers(layer, f"{prefix}{layer.name}/")
        else:
            yield f"{prefix}{layer.name}", layer


@contextmanager
def _recording(model: Any, recorded: dict[LayerOutput, Any]) -> Iterator[None]:
    """Note what each layer returns, in the order of the calls. Those inside a loop or a branch are out of reach."""
    tf, keras = framework.load()
    graph, counts = tf.compat.v1.get_default_graph(), Counter[str]()

    def watched(path: str, layer: Any) -> Any:
        original = layer.call

        def call(*args: Any, **kwargs: Any) -> Any:
            outputs = original(*args, **kwargs)
            for y in keras.tree.flatten(outputs):
                if getattr(y, "graph", None) is graph:
                    recorded[LayerOutput(f"{path}:{counts[path]}", path, type(layer).__name__)] = y
                    counts[path] += 1
            return outputs

        return call

    with ExitStack() as stack:
        for path, layer in {id(layer): (path, layer) for path, layer in _layers(model)}.values():
            attributes = vars(layer)
            if "call" in attributes:
                stack.callback(attributes.update, call=layer.call)
            else:
                stack.callback(attributes.pop, "call")
            attributes["call"] = watched(path, layer)
        yield
