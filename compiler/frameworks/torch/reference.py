"""A PyTorch model, run eagerly."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch import Program, open_model, trace
from tosakit.compiler.frameworks.torch.examples import to_tensor
from tosakit.compiler.frameworks.torch.gradients import backpropagate
from tosakit.compiler.frameworks.torch.memory import Sandbox, unshared
from tosakit.compiler.frameworks.torch.program import first_line, tap_keys
from tosakit.runtime.base.errors import UnsupportedError, UsageError

_NARROW = (torch.float16, torch.bfloat16, torch.float32, torch.complex64)


class TorchReference:
    """The model's own code on its own weights. Its state is copied, so the model is left as it was."""

    name = "PyTorch"

    def __init__(
        self,
        source: Any,
        example_inputs: Any = None,
        *,
        gradients: bool = False,
        threads: int = 1,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        context: int | None = None,
        signature: str | None = None,
    ) -> None:
        self._model = open_model(source, example_inputs, input_shapes, context, signature)
        self._gradients = gradients
        self._threads = threads
        self._is_float64 = False
        self.reset()

    def reset(self) -> None:
        self._sandbox = Sandbox(self._model.memory, _wide_copy if self._is_float64 else unshared)
        self._graph_state: dict[str, torch.Tensor] = {}

    def in_float64(self) -> TorchReference:
        """The same model with every float widened. It takes the same arrays."""
        wide = copy.copy(self)
        wide._is_float64 = True
        wide.reset()
        return wide

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        tensors = [_wide(x) if self._is_float64 else x for x in _tensors(arrays)]
        with self._running(), self._sandbox.entered(), _InFloat64() if self._is_float64 else nullcontext():
            results = self._differentiate(tensors) if self._gradients else self._model(tensors, {})
        # A result that is state would change under its reader at the next call.
        return [(y.detach().clone() if self._sandbox.is_needed else y.detach()).numpy() for y in results]

    def layers(self, arrays: Sequence[NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        interpreter = torch.fx.Interpreter(self._program.graph, garbage_collect_values=False)
        with self._running():
            results = interpreter.run(*self._program.bind(_tensors(arrays), self._graph_state))
        self._graph_state.update(zip(self._program.updated, results[len(self._program.outputs) :], strict=True))
        found = {key: leaf for node, value in interpreter.env.items() for key, leaf in tap_keys(node, value)}
        return {key: found[key].detach().numpy() for key in keys if isinstance(found.get(key), torch.Tensor)}

    @cached_property
    def _program(self) -> Program:
        return trace(self._model, gradients=self._gradients)

    def _differentiate(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        count = len(self._model.inputs)
        parameters = {name: parameter.detach() for name, parameter in self._model.parameters.items()}
        variables = [x.requires_grad_() for x in (*tensors[:count], *parameters.values()) if x.is_floating_point()]
        with torch.enable_grad():
            outputs = self._model([x.clone() for x in tensors[:count]], parameters)  # a leaf cannot be written to
            return [*outputs, *backpropagate(outputs, tensors[count:], variables)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.no_grad():
                yield
        except (RuntimeError, IndexError, ValueError) as error:
            if self._is_float64:
                raise UnsupportedError(f"PyTorch cannot run the model in float64: {first_line(error)}") from error
            raise UsageError(f"PyTorch cannot run the model on these inputs: {first_line(error)}") from error
        finally:
            torch.set_num_threads(before)


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _NARROW:
        return torch.promote_types(value, torch.float64)
    return value.to(_wide(value.dtype)) if isinstance(value, torch.Tensor) and value.dtype in _NARROW else value


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return _wide(unshared(tensor).detach())


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Also widens the tensors that the model makes, and the dtypes that it names."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = torch.Tensor.double if function in (torch.Tensor.float, torch.Tensor.half) else function
        args, kwargs = pytree.tree_map(_wide, (args, kwargs or {}), is_leaf=lambda x: isinstance(x, torch.Size))
        result = function(*args, **kwargs)
        return _wide(result) if isinstance(result, torch.Tensor) else result


def _tensors(arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
    return [to_tensor(str(position), array) for position, array in enumerate(arrays)]
