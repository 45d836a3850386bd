"""A Keras model or a SavedModel run by TensorFlow, as a graph, like `model.predict`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosakit.compiler.frameworks.keras import framework
from tosakit.compiler.frameworks.keras.tracing import Trace, Traceable
from tosakit.runtime.base.errors import UnsupportedError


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
        self._variables = list(self._trace.function.variables) if self._trace.is_stateful else []
        self._initial = self._state = self._read_state()

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        outputs, self._state = self._run(self._trace, arrays, self._state)
        return outputs

    def reset(self) -> None:
        self._state = self._initial

    def layers(self, arrays: Sequence[NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        """The run starts from the initial state, and leaves the current one alone."""
        trace = self._model.trace(layers=True)
        outputs = self._run(trace, arrays, self._initial)[0][len(trace.output_names) :]
        return {tap.key: y for tap, y in zip(trace.layer_outputs, outputs, strict=True) if tap.key in keys}

    def _run(self, trace: Trace, arrays: Sequence[Any], state: list[Any]) -> tuple[list[NDArray[Any]], list[Any]]:
        callers_state = self._read_state()
        self._write_state(state)
        try:
            return [np.asarray(y) for y in trace.function(*map(self._tf.constant, arrays))], self._read_state()
        except self._tf.errors.OpError as error:
            cause = error.message.strip().rpartition("\n\n")[2]
            raise UnsupportedError(f"Keras cannot run the model: {framework.gist(ValueError(cause))}") from None
        finally:
            self._write_state(callers_state)

    def _read_state(self) -> list[Any]:
        return [variable.read_value() for variable in self._variables]

    def _write_state(self, state: list[Any]) -> None:
        for variable, value in zip(self._variables, state, strict=True):
            variable.assign(value)
