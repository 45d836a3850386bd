"""A PyTorch model, run eagerly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

from tosakit.compiler.frameworks.torch import Program, open_model, trace
from tosakit.compiler.frameworks.torch.examples import to_tensor
from tosakit.compiler.frameworks.torch.gradients import backpropagate
from tosakit.compiler.frameworks.torch.program import first_line, tap_keys
from tosakit.runtime.base.errors import UsageError


class TorchReference:
    """The model's own code on its own weights. Buffers are copied, so a stateful model is left as it was."""

    name = "PyTorch"

    def __init__(
        self,
        source: Any,
        example_inputs: Any = None,
        *,
        gradients: bool = False,
        threads: int = 1,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._model = open_model(source, example_inputs, input_shapes)
        self._gradients = gradients
        self._threads = threads
        self.reset()

    def reset(self) -> None:
        self._buffers = {name: buffer.detach().clone() for name, buffer in self._model.buffers.items()}

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        with self._running():
            tensors = _tensors(arrays)
            results = self._differentiate(tensors) if self._gradients else self._model(tensors, self._buffers)
        return [self._to_array(result) for result in results]

    def layers(self, arrays: Sequence[NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        interpreter = torch.fx.Interpreter(self._program.graph, garbage_collect_values=False)
        with self._running():
            results = interpreter.run(*self._program.bind(_tensors(arrays), self._buffers))
        self._buffers.update(zip(self._program.updated, results[len(self._program.outputs) :], strict=True))
        found = {key: leaf for node, value in interpreter.env.items() for key, leaf in tap_keys(node, value)}
        return {key: found[key].detach().numpy() for key in keys if isinstance(found.get(key), torch.Tensor)}

    @cached_property
    def _program(self) -> Program:
        return trace(self._model, gradients=self._gradients)

    def _differentiate(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        count = len(self._model.inputs)
        parameters = {name: parameter.detach() for name, parameter in self._model.parameters.items()}
        variables = [x.requires_grad_() for x in (*tensors[:count], *parameters.values()) if x.is_floating_point()]
        state = parameters | self._buffers
        with torch.enable_grad():
            outputs = self._model([x.clone() for x in tensors[:count]], state)  # a leaf cannot be written to
            gradients = backpropagate(outputs, tensors[count:], variables)
        self._buffers = {name: state[name].detach() for name in self._buffers}
        return [*outputs, *gradients]

    def _to_array(self, result: torch.Tensor) -> NDArray[Any]:
        """A result that is a buffer would change under its reader at the next call."""
        address = result.untyped_storage().data_ptr()
        shared = any(buffer.untyped_storage().data_ptr() == address for buffer in self._buffers.values())
        return (result.detach().clone() if shared else result.detach()).numpy()

    @contextmanager
    def _running(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.no_grad():
                yield
        except (RuntimeError, IndexError, ValueError) as error:
            raise UsageError(f"PyTorch cannot run the model on these inputs: {first_line(error)}") from error
        finally:
            torch.set_num_threads(before)


def _tensors(arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
    return [to_tensor(str(position), array) for position, array in enumerate(arrays)]
