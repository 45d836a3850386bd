"""Taking one op apart with torch's own decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch.operators import as_one_op, is_recurrent
from tosakit.compiler.frameworks.torch.places import portable_kernels, writes_in_place

OPERANDS = (
    torch.Tensor,
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
)  # a graph holds any other itself


def replacement_for(op: Any) -> Callable[..., Any] | None:
    """What stands in, even for its shapes, for an op whose own code takes every step or reads its operands."""
    if op is torch.ops.aten.istft.default:
        return torch._refs.istft
    return partial(as_one_op, op) if is_recurrent(op) else None


def decompositions_of(op: torch._ops.OpOverload) -> list[Callable[..., Any]]:
    """In the order to try them. An op that torch itself defines by other ops comes apart as torch runs it."""
    if replacement := replacement_for(op):
        return [replacement]
    found = [op.decompose if op._can_decompose() else None, decomposition_table.get(op), getattr(op, "impl_aten", None)]
    return [function for function in found if function is not None]


def trace_decomposition(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> torch.fx.GraphModule | None:
    """A graph from the `OPERANDS` among the arguments, which are fake, to the results. None if it declines."""
    leaves, structure = pytree.tree_flatten((_mutable(args), {name: _mutable(x) for name, x in kwargs.items()}))
    declined = False

    def call(*operands: Any) -> Any:
        nonlocal declined
        given = iter(operands)
        filled = [next(given) if isinstance(leaf, OPERANDS) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        result = function(*args, **kwargs)
        declined = result is NotImplemented
        return [] if declined else pytree.tree_leaves(result)

    # Two arguments that are the same tensor would be traced as one.
    tensors = [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves if isinstance(x, OPERANDS)]
    with portable_kernels():
        graph = _functional_graph(call, tensors)
        # Writes in place escape the first trace where torch defines the op in C++, as it does stft.
        if writes_in_place(graph):
            graph = _functional_graph(torch.fx.Interpreter(graph).run, tensors)
    return None if declined else graph


def _functional_graph(function: Callable[..., Any], tensors: Sequence[Any]) -> torch.fx.GraphModule:
    functional = torch.func.functionalize(lambda *operands: function(*operands))
    return make_fx(functional, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)


def _mutable(value: Any) -> Any:
    """A graph's lists refuse changes, and decompositions change the lists that they are given."""
    return [_mutable(item) for item in value] if isinstance(value, list | tuple) else value
