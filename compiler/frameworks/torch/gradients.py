"""Extending a program with its backward graph, which torch's autograd supplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch import trees
from tosakit.compiler.frameworks.torch.forward import run_forward
from tosakit.compiler.frameworks.torch.models import Model
from tosakit.compiler.frameworks.torch.places import functional_graph
from tosakit.compiler.frameworks.torch.program import Argument, Program, tracing


def backpropagate(
    outputs: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor], variables: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The gradient for each variable. One that no output depends on gets zeros."""
    pairs = [(y, cotangent) for y, cotangent in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs or not variables:
        return [torch.zeros_like(x) for x in variables]
    ys, weights = zip(*pairs, strict=True)
    return list(torch.autograd.grad(ys, variables, weights, materialize_grads=True))


def with_gradients(model: Model) -> Program:
    """Takes the inputs and a cotangent per output. Returns the outputs, then the gradients of inputs and parameters."""
    program = model.program
    arguments, count = program.arguments, len(program.outputs)
    chosen = [
        position
        for kind in ("input", "parameter")
        for position, argument in enumerate(arguments)
        if argument.kind == kind and argument.value.is_floating_point()
    ]

    def joint(*values: Any) -> list[torch.Tensor]:
        primals = [x.detach().requires_grad_() if i in chosen else x for i, x in enumerate(values[: len(arguments)])]
        results = run_forward(model, primals)
        gradients = backpropagate(results[:count], values[len(arguments) :], [primals[i] for i in chosen])
        return [*results[:count], *gradients, *results[count:]]

    values = [argument.value for argument in arguments]
    with tracing("differentiate"), torch.inference_mode(False), torch.enable_grad():
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fakes = pytree.tree_map_only(torch.Tensor, mode.from_tensor, values)
            shapes = [(y.shape, y.dtype) for y in program.graph(*fakes)[:count]]
        cotangents = [torch.ones(shape, dtype=dtype) for shape, dtype in shapes]
        graph = functional_graph(joint, [*values, *cotangents])

    inputs = {x.name: x for x in arguments if x.kind == "input"}
    added = [
        Argument("input", trees.distinct(f"cotangent_{name}", inputs), cotangent)
        for name, cotangent in zip(program.outputs, cotangents, strict=True)
    ]
    outputs = dict.fromkeys(program.outputs)
    for position in chosen:
        outputs[trees.distinct(f"grad_{arguments[position].name}", outputs)] = None
    return Program(graph, [*arguments, *added], list(outputs), program.updated, program.root)
