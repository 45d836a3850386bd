"""A model that is exported already, in memory or in a .pt2."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch import examples, guards, trees
from tosakit.compiler.frameworks.torch.models import Shapes, Tensors
from tosakit.compiler.frameworks.torch.program import Program, first_line, fixed_value
from tosakit.runtime.base.errors import UsageError

_STOPS_GRADIENTS = re.compile(r"aten\.detach\.|set_grad_enabled")


@dataclass(frozen=True)
class Export:
    """A program, with what is kept out of it when it comes from a file."""

    program: ExportedProgram
    nest_inputs: Callable[[Sequence[Any]], Any]  # from a value for each input to (args, kwargs)
    nest_outputs: Callable[[Sequence[Any]], Any]
    argument_names: Sequence[str]
    guards: Sequence[str]
    examples: Any
    text: Mapping[str, str] = field(default_factory=dict)  # what the program's names stand for

    @classmethod
    def of(cls, program: ExportedProgram) -> Export:
        nest_inputs, nest_outputs = (partial(pytree.tree_unflatten, treespec=spec) for spec in program.call_spec)
        names = program.module_call_graph[0].signature.forward_arg_names or []
        return cls(program, nest_inputs, nest_outputs, names, program._guards_code, program.example_inputs)


class ExportedModel:
    """A dynamic size becomes that of the examples, or else the one it was exported with."""

    def __init__(self, export: Export, example_inputs: Any, input_shapes: Shapes) -> None:
        self._export, exported = export, export.program
        specs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
        self._nodes = {export.text.get(x.name, x.name): x for x, spec in specs if spec.kind.name == "USER_INPUT"}
        self._tensors = {name: x for name, x in self._nodes.items() if isinstance(x.meta.get("val"), torch.Tensor)}
        tensors = self._saved_examples() if example_inputs is None else self._matched(example_inputs)
        self.inputs = examples.prepare(tensors, input_shapes)
        self._check_inputs()
        self._check_guards()
        self.stops_gradients = any(_STOPS_GRADIENTS.search(str(node.target)) for node in exported.graph.nodes)

    @cached_property
    def program(self) -> Program:
        return Program.of(self._export.program, self.inputs, self._output_names(), text=self._export.text)

    @cached_property
    def parameters(self) -> Tensors:
        return {x.name: x.value for x in self.program.arguments if x.kind == "parameter"}

    @cached_property
    def memory(self) -> Tensors:
        return {x.name: x.value for x in self.program.arguments if x.name in self.program.updated and x.kind != "input"}

    def __call__(self, inputs: Sequence[torch.Tensor], state: Tensors) -> list[torch.Tensor]:
        results = self.program.graph(*self.program.bind(inputs, self.memory | state))
        count = len(self.program.outputs)
        self.memory.update(zip(self.program.updated, results[count:], strict=True))
        return list(results[:count])

    def _saved_examples(self) -> Tensors:
        saved = [leaf for leaf in pytree.tree_leaves(self._export.examples) if isinstance(leaf, torch.Tensor)]
        if len(saved) != len(self._tensors):
            saved = [torch.zeros(_exported_shape(x), dtype=x.meta["val"].dtype) for x in self._tensors.values()]
        return dict(zip(self._tensors, saved, strict=True))

    def _matched(self, example_inputs: Any) -> dict[str, Any]:
        """Positional examples fill the first inputs. torch names the others after their keywords."""
        names = list(self._tensors)
        for args, kwargs in examples.readings(example_inputs):
            positional = [leaf for _, leaf in trees.leaves(args)]
            by_name = {re.sub(r"\W", "_", name).lower(): leaf for name, leaf in trees.named(kwargs, "input").items()}
            if len(positional) <= len(names) and sorted(by_name) == sorted(names[len(positional) :]):
                self._check_fixed_arguments(args, kwargs)
                given = dict(zip(names, positional, strict=False)) | by_name
                return {name: given[name] for name in names}
        raise UsageError(
            f"example_inputs do not fit the exported program, whose inputs are {', '.join(names) or 'none'}"
        )

    def _check_fixed_arguments(self, args: Any, kwargs: dict[str, Any]) -> None:
        given = dict(zip(self._nodes, pytree.tree_leaves(args), strict=False)) | kwargs
        for name, value in given.items():
            if name in self._nodes and name not in self._tensors and isinstance(value, int | float | str):
                fixed = fixed_value(self._nodes[name])
                if value != (fixed := self._export.text.get(fixed, fixed)):
                    raise UsageError(f"the program was exported with {name}={fixed!r}; export it again for {value!r}")

    def _check_inputs(self) -> None:
        for name, node in self._tensors.items():
            if (dtype := self.inputs[name].dtype) != node.meta["val"].dtype:
                raise UsageError(f"input {name!r} was exported as {node.meta['val'].dtype}, and cannot be {dtype}")
        keyed = [((pytree.SequenceKey(0), pytree.GetAttrKey(name)), tensor) for name, tensor in self.inputs.items()]
        try:
            _check_input_constraints_for_graph([*self._tensors.values()], keyed, self._export.program.range_constraints)
        except RuntimeError as error:
            cause = first_line(error).replace("*args.", "").partition(". If you meant")[0]
            raise UsageError(
                f"the exported program does not allow these shapes: {cause}; use dynamic_shapes="
            ) from None

    def conditions(self, shapes: Shapes) -> list[int]:
        """For each guard, 1 at the lengths in `shapes` where it holds."""
        inputs = self._guarded({name: guards.Dense(shapes.get(name, x.shape)) for name, x in self.inputs.items()})
        return [guards.holds(guard, inputs) for guard in self._export.guards]

    def _check_guards(self) -> None:
        """The trace took one side of each branch on a size, and the guards say which."""
        if all(list(self.inputs[name].shape) == _exported_shape(node) for name, node in self._tensors.items()):
            return
        known = self._guarded(self.inputs)
        for guard in self._export.guards:
            if not guards.holds(guard, known):
                condition = re.sub(r"L\['(\w+)'\]", r"\1", str(guard))
                raise UsageError(
                    f"the exported program does not allow these shapes: it holds only where {condition}; "
                    "export it again with inputs of the shapes that you want"
                )

    def _guarded(self, tensors: Mapping[str, Any]) -> dict[trees.Path, Any]:
        """The inputs, by each path that a guard may call them."""
        values = [tensors.get(name, fixed_value(node)) for name, node in self._nodes.items()]
        markers = [torch.tensor(position) for position in range(len(values))]
        known: dict[trees.Path, Any] = {("flat_args", position): value for position, value in enumerate(values)}
        args, kwargs = self._export.nest_inputs(markers)
        named = dict(zip(self._export.argument_names, args, strict=False)) | dict(kwargs)
        for name, value in named.items():
            if variadic := re.fullmatch(r"(\w+)_(\d+)", name):  # torch numbers the items of *args
                known |= {(variadic[1], int(variadic[2]), *path): values[int(i)] for path, i in trees.leaves(value)}
        known |= {path: values[int(i)] for path, i in trees.leaves({"args": args, "kwargs": kwargs} | named)}
        return known

    def _output_names(self) -> list[str]:
        """In the graph's order, by their paths in the structure that the model returns."""
        specs = [spec for spec in self._export.program.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
        markers = [torch.empty(0) if type(spec.arg).__name__ == "TensorArgument" else None for spec in specs]
        names = {id(marker): name for name, marker in trees.named(self._export.nest_outputs(markers), "output").items()}
        return [names.get(id(marker), f"output_{i}") for i, marker in enumerate(markers) if marker is not None]


def _exported_shape(node: torch.fx.Node) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint or 1 for size in node.meta["val"].shape]
