"""A model as Python code, and what every form of a model offers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.fx.traceback import annotate_fn

from tosakit.compiler.frameworks.torch import dimensions, examples, trees
from tosakit.compiler.frameworks.torch.effects import require_no_effect
from tosakit.compiler.frameworks.torch.memory import Path, Snapshot, assign, left_as_it_was, name_of, preserved
from tosakit.compiler.frameworks.torch.operators import recurrent_layers_whole
from tosakit.compiler.frameworks.torch.program import Program, refuse_changed_inputs, require_dense_on_cpu, tracing
from tosakit.compiler.frameworks.torch.quantized import as_float32, fake_quantizers_fixed, refuse_legacy
from tosakit.compiler.frameworks.torch.state import Changes, DataAsDetach, carried_tensors
from tosakit.runtime.base.errors import UnsupportedError, UsageError

Shapes = Mapping[str, Sequence[int]]
Tensors = dict[str, torch.Tensor]


class Model(Protocol):
    inputs: Tensors

    @property
    def parameters(self) -> Tensors: ...

    @property
    def memory(self) -> Any:
        """What leads to everything that a call can change."""

    @property
    def program(self) -> Program: ...

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        """Run eagerly, with `state` in place of the stored tensors of those names."""


class _Flattened(torch.nn.Module):
    """Takes and returns flat tensors, which torch.export accepts whatever the model's own types are."""

    def __init__(self, owner: torch.nn.Module | None, call: Any) -> None:
        super().__init__()
        self.model, self.call = owner, call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with DataAsDetach() if torch.compiler.is_exporting() else nullcontext():
            return tuple(self.call(*tensors))


class _TraceAgain(BaseException):
    """The model has state that the trace did not carry. No `except Exception` in torch may catch this."""


class PythonModel:
    """A module, a method of one, or a function."""

    def __init__(self, source: Any, example_inputs: Any, input_shapes: Shapes) -> None:
        owner = source if isinstance(source, torch.nn.Module) else getattr(source, "__self__", None)
        if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise UnsupportedError("TorchScript cannot be imported; give the Python module, or a .pt2 of it")
        if isinstance(source, type):
            raise UsageError(f"{source.__name__} is a class; give an instance of it")
        if not isinstance(owner, torch.nn.Module):
            owner = None
        elif source is owner:
            source = owner = widened(getattr(owner, "_orig_mod", owner))  # what torch.compile wrapped
        else:
            owner = widened(owner)
            source = source.__func__.__get__(owner)
        entry = source.forward if isinstance(source, torch.nn.Module) else source
        if example_inputs is None:
            raise UsageError("a torch model is traced by running it; give example_inputs, such as (torch.randn(1, 4),)")
        annotate_fn({})(entry)  # otherwise torch records source lines only in methods called `forward`
        self._arguments, tensors = examples.bind(entry, example_inputs)
        self._source, self._flattened = source, _Flattened(owner, self._run)
        self._carried: dict[str, list[Path]] = {}
        self._outputs: list[str] = []
        self._unreturned: list[str] = []
        self.memory = {"model()": owner, "call()": source}
        self.paths = {id(module): path for path, module in self._flattened.named_modules()}
        self.inputs = examples.prepare(tensors, input_shapes)
        self.parameters: Tensors = {} if owner is None else dict(owner.named_parameters())
        refuse_legacy(owner)
        self._registered = {} if owner is None else _stored(owner)
        for tensor in self._registered.values():
            require_dense_on_cpu(tensor)

    @cached_property
    def program(self) -> Program:
        initial, seen = Snapshot(self.memory), []

        def watched(*tensors: torch.Tensor) -> list[torch.Tensor]:
            with preserved(self.memory) as before:
                results = self._run(*tensors)
                seen.append(Changes.between(before, Snapshot(self.memory)))
            if seen[0].rebound or seen[0].written:
                with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
                    groups = carried_tensors(initial, seen[0], self._registered)
                for paths in groups:
                    self._carried[trees.distinct(name_of(paths[0]), self._carried | self.inputs)] = paths
                if groups:
                    raise _TraceAgain
            return results

        def carrying(*tensors: torch.Tensor) -> list[torch.Tensor]:
            state = dict(zip(self._carried, tensors[len(self.inputs) :], strict=True))
            with preserved(self.memory):
                return [*self(tensors[: len(self.inputs)], state), *state.values()]

        try:
            with left_as_it_was(initial, self._registered.values()):
                exported, state = self._export(watched, self.inputs), {}
        except _TraceAgain:
            state = {name: initial.tensors[paths[0]].detach().clone() for name, paths in self._carried.items()}
            with left_as_it_was(initial, self._registered.values()):
                exported = self._export(carrying, self.inputs | state)
        program = Program.of(exported, self.inputs | state, self._outputs, root="model", carried=list(state))
        refuse_changed_inputs(self._unreturned)
        if seen[0].others:
            with left_as_it_was(initial, self._registered.values()):
                self._require_no_effect(program, seen[0].others)
        return program

    def _require_no_effect(self, program: Program, changed: Sequence[Path]) -> None:
        kept = {x.name: x.value for x in program.arguments if x.kind != "input" and x.name in program.updated}

        def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
            state = dict(zip(kept, tensors[len(self.inputs) :], strict=True))
            with DataAsDetach():
                return [*self(tensors[: len(self.inputs)], state), *state.values()]

        places = [path for name in kept for path in self._carried.get(name, ())]
        with self._tracing():
            require_no_effect(self.memory, call, [*self.inputs.values(), *kept.values()], places, changed)

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        """`state` gets any update."""
        carried = {name: paths for name, paths in self._carried.items() if name in state}
        for name, paths in carried.items():
            for path in paths:
                assign(self.memory, path, state[name])
        registered = {f"model.{name}": tensor for name, tensor in state.items() if name not in carried}
        if registered:
            results = torch.func.functional_call(self._flattened, registered, tuple(inputs))
            state.update((name.removeprefix("model."), tensor) for name, tensor in registered.items())
        else:
            results = self._run(*inputs)
        if carried:
            after = Snapshot(self.memory).tensors
            state.update((name, after[paths[0]]) for name, paths in carried.items())
        return list(results)

    def _run(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = trees.replace_leaves(self._arguments, iter(tensors).__next__)
        results = trees.named(self._source(*args, **kwargs), "output")
        self._outputs = list(results)
        known = {id(tensor) for tensor in (*tensors, *results.values())}
        if not all(id(leaf) in known for _, leaf in trees.leaves((args, kwargs))):  # such as a cache that has grown
            entry = self._source.forward if isinstance(self._source, torch.nn.Module) else self._source
            self._unreturned = [
                name for name, x in examples.bind(entry, (args, kwargs))[1].items() if id(x) not in known
            ]
        return [torch.as_tensor(result) for result in results.values()]

    def _export(self, call: Any, tensors: Tensors) -> ExportedProgram:
        with self._tracing():
            return dimensions.export(_Flattened(self._flattened.model, call), list(tensors.values()))

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with (
            tracing("trace"),
            torch.inference_mode(False),
            torch.no_grad(),
            recurrent_layers_whole(),
            fake_quantizers_fixed(self._flattened.model),
        ):
            yield


def _stored(module: torch.nn.Module) -> Tensors:
    parameters, buffers = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    return dict(itertools.chain(parameters, buffers))


def widened(module: torch.nn.Module) -> torch.nn.Module:
    """The module, or a copy that has its bfloat16 weights as float32 and shares the others."""
    stored = {id(tensor): tensor for tensor in _stored(module).values()}
    if all(tensor.dtype != torch.bfloat16 for tensor in stored.values()):
        return module
    for key, tensor in stored.items():
        if tensor.dtype in (torch.bfloat16, torch.float16):
            wide, is_parameter = as_float32(tensor.detach()), isinstance(tensor, torch.nn.Parameter)
            stored[key] = torch.nn.Parameter(wide, tensor.requires_grad) if is_parameter else wide
    return copy.deepcopy(module, stored)
