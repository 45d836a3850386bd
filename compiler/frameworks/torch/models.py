"""The two forms that a model comes in: Python code, and a program that is exported already."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.fx.traceback import annotate_fn
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch import examples, trees
from tosakit.compiler.frameworks.torch.program import Program, first_line, require_dense_on_cpu, tracing
from tosakit.runtime.base.errors import UnsupportedError, UsageError

Shapes = Mapping[str, Sequence[int]]
Tensors = dict[str, torch.Tensor]

_STOPS_GRADIENTS = re.compile(r"aten\.detach\.|set_grad_enabled")


class Model(Protocol):
    inputs: Tensors
    parameters: Tensors
    buffers: Tensors

    @property
    def program(self) -> Program: ...

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        """Run eagerly, with `state` in place of the parameters and buffers of those names. `state` gets any update."""


class _Flattened(torch.nn.Module):
    """Takes and returns flat tensors, which torch.export accepts whatever the model's own types are."""

    def __init__(self, owner: torch.nn.Module | None, function: Any, arguments: examples.Arguments) -> None:
        super().__init__()
        self.model = owner
        self.call = lambda args, kwargs: function(*args, **kwargs)  # a module here would be registered twice
        self.arguments = lambda tensors: trees.replace_leaves(arguments, iter(tensors).__next__)
        self.report = lambda names: None

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = trees.named(self.call(*self.arguments(tensors)), "output")
        self.report(results)
        return tuple(torch.as_tensor(result) for result in results.values())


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
            source = owner = _widened(getattr(owner, "_orig_mod", owner))  # what torch.compile wrapped
        else:
            owner = _widened(owner)
            source = source.__func__.__get__(owner)
        entry = source.forward if isinstance(source, torch.nn.Module) else source
        if example_inputs is None:
            raise UsageError("a torch model is traced by running it; give example_inputs, such as (torch.randn(1, 4),)")
        annotate_fn({})(entry)  # otherwise torch records source lines only in methods called `forward`
        arguments, tensors = examples.bind(entry, example_inputs)
        self._flattened = _Flattened(owner, source, arguments)
        self.paths = {id(module): path for path, module in self._flattened.named_modules()}
        self.inputs = examples.prepare(tensors, input_shapes)
        self.parameters: Tensors = {} if owner is None else dict(owner.named_parameters())
        self.buffers: Tensors = {} if owner is None else dict(owner.named_buffers())
        for tensor in (self.parameters | self.buffers).values():
            require_dense_on_cpu(tensor)

    @cached_property
    def program(self) -> Program:
        outputs: list[str] = []
        flattened = copy.copy(self._flattened)
        flattened.report = outputs.extend
        with tracing("trace"), torch.inference_mode(False), torch.no_grad():
            exported = torch.export.export(flattened, tuple(self.inputs.values()), strict=False)
        return Program.of(exported, self.inputs, outputs, root="model")

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        if not state:
            return list(self._flattened(*inputs))
        prefixed = {f"model.{name}": tensor for name, tensor in state.items()}
        results = torch.func.functional_call(self._flattened, prefixed, tuple(inputs))
        state.update(zip(state, prefixed.values(), strict=True))
        return list(results)


def _widened(module: torch.nn.Module) -> torch.nn.Module:
    """The module, or a copy that has its bfloat16 weights as float32."""
    stored = list(itertools.chain(module.parameters(), module.buffers()))
    if all(tensor.dtype != torch.bfloat16 for tensor in stored):
        return module
    return copy.deepcopy(module).float()


class ExportedModel:
    """An `ExportedProgram`. A dynamic size becomes that of the examples, or else the one it was exported with."""

    def __init__(self, exported: ExportedProgram, example_inputs: Any, input_shapes: Shapes) -> None:
        names = {spec.arg.name for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"}
        nodes = [node for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
        nodes = [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
        tensors = _saved_examples(exported, nodes) if example_inputs is None else _matched(nodes, example_inputs)
        self.inputs = examples.prepare(tensors, input_shapes)
        _check_inputs(exported, nodes, self.inputs)
        self.stops_gradients = any(_STOPS_GRADIENTS.search(str(node.target)) for node in exported.graph.nodes)
        self.program = Program.of(exported, self.inputs, _output_names(exported))
        self.parameters: Tensors = {x.name: x.value for x in self.program.arguments if x.kind == "parameter"}
        self.buffers: Tensors = {x.name: x.value for x in self.program.arguments if x.kind == "buffer"}

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        results = self.program.graph(*self.program.bind(inputs, state))
        count = len(self.program.outputs)
        state.update(zip(self.program.updated, results[count:], strict=True))
        return list(results[:count])


def _saved_examples(exported: ExportedProgram, nodes: Sequence[torch.fx.Node]) -> Tensors:
    saved = [leaf for leaf in pytree.tree_leaves(exported.example_inputs) if isinstance(leaf, torch.Tensor)]
    if len(saved) != len(nodes):
        values = [node.meta["val"] for node in nodes]
        shapes = [[size if isinstance(size, int) else size.node.hint or 1 for size in value.shape] for value in values]
        saved = [torch.zeros(shape, dtype=value.dtype) for shape, value in zip(shapes, values, strict=True)]
    return {node.name: tensor for node, tensor in zip(nodes, saved, strict=True)}


def _matched(nodes: Sequence[torch.fx.Node], example_inputs: Any) -> dict[str, Any]:
    """Positional examples fill the first inputs. torch names the others after their keywords."""
    names = [node.name for node in nodes]
    for args, kwargs in examples.readings(example_inputs):
        positional = [leaf for _, leaf in trees.leaves(args)]
        by_name = {re.sub(r"\W", "_", name).lower(): leaf for name, leaf in trees.named(kwargs, "input").items()}
        if len(positional) <= len(names) and sorted(by_name) == sorted(names[len(positional) :]):
            given = dict(zip(names, positional, strict=False)) | by_name
            return {name: given[name] for name in names}
    raise UsageError(f"example_inputs do not fit the exported program, whose inputs are {', '.join(names) or 'none'}")


def _check_inputs(exported: ExportedProgram, nodes: list[torch.fx.Node], inputs: Tensors) -> None:
    for node in nodes:
        if (dtype := inputs[node.name].dtype) != node.meta["val"].dtype:
            raise UsageError(f"input {node.name!r} was exported as {node.meta['val'].dtype}, and cannot be {dtype}")
    keyed = [((pytree.SequenceKey(0), pytree.GetAttrKey(name)), tensor) for name, tensor in inputs.items()]
    try:
        _check_input_constraints_for_graph(nodes, keyed, exported.range_constraints)
    except RuntimeError as error:
        cause = first_line(error).replace("*args.", "").partition(". If you meant")[0]
        raise UsageError(f"the exported program does not allow these shapes: {cause}; use dynamic_shapes=") from None


def _output_names(exported: ExportedProgram) -> list[str]:
    """In the graph's order, by their paths in the structure that the model returns."""
    specs = [spec for spec in exported.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    markers = [torch.empty(0) if type(spec.arg).__name__ == "TensorArgument" else None for spec in specs]
    paths = trees.named(pytree.tree_unflatten(markers, exported.call_spec.out_spec), "output")
    names = {id(marker): name for name, marker in paths.items()}
    return [names.get(id(marker), f"output_{i}") for i, marker in enumerate(markers) if marker is not None]
