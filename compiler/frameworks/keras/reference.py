"""A Keras model or a SavedModel run by TensorFlow, as a graph, like `model.predict`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tosakit.compiler.frameworks.keras import framework
from tosakit.compiler.frameworks.keras.float64 import in_float64
from tosakit.compiler.frameworks.keras.tracing import Traceable, is_stateful
from tosakit.runtime.base.errors import UnsupportedError

State: TypeAlias = list[tuple[Any, Any]]  # each variable with a value


class KerasReference:
    """A stateful model's state is kept here between calls, so the caller's model is left as it was."""

    def __init__(
        self,
        source: Any,
        example_inputs: Any = None,
        *,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        signature: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._tf, _ = framework.load()
        if threads is not None:
            with suppress(RuntimeError):  # TensorFlow fixes its thread pools at its first op
                self._tf.config.threading.set_intra_op_parallelism_threads(threads)
                self._tf.config.threading.set_inter_op_parallelism_threads(1)
        as_asked = threads in (None, self._tf.config.threading.get_intra_op_parallelism_threads())
        self.name = "Keras" if as_asked else "Keras (on TensorFlow's own threads)"
        self._model = Traceable(source, example_inputs, input_shapes or {}, signature)
        self._trace = self._model.trace()
        self._function = self._trace.function
        self._prepared: Callable[[Any], Any] = lambda function: function
        self._initial = self._state = _state_of(self._trace.function)

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        outputs, self._state = _run(self._function, arrays, self._state)
        return outputs

    def in_float64(self) -> KerasReference:
        """The same model with every float32 widened. It takes the same arrays."""
        wide = copy.copy(self)
        wide._prepared, wide._function = in_float64, in_float64(self._trace.function)
        return wide

    def reset(self) -> None:
        self._state = self._initial

    def layers(self, arrays: Sequence[NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        """The run starts from the initial state, and leaves the current one alone."""
        trace = self._model.trace(layers=True)
        outputs = _run(self._prepared(trace.function), arrays, self._initial)[0][len(trace.output_names) :]
        return {tap.key: y for tap, y in zip(trace.layer_outputs, outputs, strict=True) if tap.key in keys}


def run_calls(function: Any, calls: Iterable[Sequence[NDArray[Any]]]) -> list[list[NDArray[Any]]]:
    """The outputs of each call in turn. The model's state is left as it was."""
    results, state = [], _state_of(function)
    for arrays in calls:
        with framework.quiet():
            outputs, state = _run(function, arrays, state)
        results.append(outputs)
    return results


def _state_of(function: Any) -> State:
    return [(variable, variable.read_value()) for variable in function.variables] if is_stateful(function) else []


def _run(function: Any, arrays: Sequence[Any], state: State) -> tuple[list[NDArray[Any]], State]:
    tf, _ = framework.load()
    callers_state = _swap(state)
    try:
        outputs = [np.asarray(y) for y in function(*map(tf.constant, arrays))]
    except tf.errors.OpError as error:
        cause = error.message.strip().rpartition("\n\n")[2]
        raise UnsupportedError(f"Keras cannot run the model: {framework.gist(ValueError(cause))}") from None
    finally:
        state = _swap(callers_state)
    return outputs, state


def _swap(state: State) -> State:
    """Give the variables these values, and return those that they had."""
    before = [(variable, variable.read_value()) for variable, _ in state]
    for variable, value in state:
        variable.assign(value)
    return before
