"""Proving that what a call changes, and what cannot be state, never reaches a result.

A trace is a function of the model's Python values. So later calls are traced too, until one changes nothing, and each
must compute what the first does. Whatever goes on changing, such as a counter, is replaced by an `Unknown`, which
stands for all of its values at once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._export.utils import _compiling_state_context
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch.memory import Path, Snapshot, Unknown, assign, depends_on, name_of, preserved
from tosakit.compiler.frameworks.torch.places import functional_graph
from tosakit.runtime.base.errors import Error

_MOST_CALLS = 6


def require_no_effect(
    root: Any,
    call: Callable[..., Sequence[torch.Tensor]],
    examples: Sequence[torch.Tensor],
    state: Collection[Path],
    changed: Sequence[Path],
) -> None:
    """`call` takes the inputs and the state, which it puts at the places `state`. Its first run changed `changed`."""
    refusal = depends_on(", ".join(list(dict.fromkeys(map(name_of, _outermost(changed))))[:3]))
    counts = []

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = [y.clone() for y in call(*(x.clone() for x in tensors))]
        counts.append(len(results))
        return results

    def calls(*tensors: torch.Tensor) -> list[torch.Tensor]:
        earlier, current = tensors[: len(examples)], tensors[len(examples) :]
        with preserved(root):
            results = run(current)
        with preserved(root):
            run(earlier)
            unknown: list[Path] = []
            for _ in range(_MOST_CALLS):
                before = _with_unknown(root, unknown)
                results += run(current)
                touched = [*before.replaced_in(Snapshot(root)), *before.written()]
                if not (fresh := [x for x in _outermost([*unknown, *touched]) if x not in unknown and x not in state]):
                    return results
                unknown = _outermost([*unknown, *fresh])
        raise refusal

    try:
        with _compiling_state_context():
            numbers = _value_numbers(functional_graph(calls, [x.clone() for x in (*examples, *examples)]))
    except Error:
        raise
    except Exception as error:  # the first call was traced, so this comes of what it changed
        raise refusal from error
    if len(set(counts)) > 1 or numbers != numbers[: counts[0]] * (len(counts) - 1):
        raise refusal


def _outermost(paths: Sequence[Path]) -> list[Path]:
    known = dict.fromkeys(paths)
    return [path for path in known if not any(path[:length] in known for length in range(len(path)))]


def _with_unknown(root: Any, paths: list[Path]) -> Snapshot:
    """Hide what is at `paths`. A container is hidden in its other places too, which join `paths`."""
    now = Snapshot(root)
    containers = {id(x): path for path in paths if hasattr(type(x := now.objects.get(path)), "__setitem__")}
    containers |= {id(x): path for path in paths if isinstance(x := now.objects.get(path), set)}
    paths += [path for path, x in now.objects.items() if id(x) in containers and path not in paths]
    hidden = [path for path in paths if path in now.objects or path in now.tensors]
    for path in hidden:
        assign(root, path, Unknown(name_of(path)))
    now = Snapshot(root)
    if exposed := [path for path in hidden if not isinstance(now.objects.get(path), Unknown)]:
        raise depends_on(name_of(exposed[0]))
    return now


def _value_numbers(module: torch.fx.GraphModule) -> list[int]:
    """One for each result. Two are equal only if the same ops compute them from the same inputs and constants."""
    table: dict[Any, int] = {}
    numbers: dict[torch.fx.Node, int] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            key = _constant_key(getattr(module, node.target))
        else:
            leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
            operands = tuple(numbers[x] if isinstance(x, torch.fx.Node) else repr(x) for x in leaves)
            key = node.op, node.target, operands, structure
        numbers[node] = table.setdefault(key, len(table))
    return [numbers[node] for node in module.graph.output_node().args[0]]


def _constant_key(value: Any) -> Any:
    """A weight is the same object in each call. A table may be made anew, and so is the body of a branch."""
    if isinstance(value, torch.fx.GraphModule):
        return value.code, *(_constant_key(getattr(value, x.target)) for x in value.graph.find_nodes(op="get_attr"))
    if type(value) is not torch.Tensor:
        return id(value)
    return (
        value.shape,
        value.dtype,
        hashlib.sha256(value.detach().contiguous().view(-1).view(torch.uint8).numpy()).digest(),
    )
