"""The forward half of a gradient trace. Each backward op gets the layer and the line of its forward op."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._export.utils import _compiling_state_context
from torch.fx import traceback as fx_traceback
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch.exported import ExportedModel
from tosakit.compiler.frameworks.torch.memory import preserved
from tosakit.compiler.frameworks.torch.models import Model, PythonModel
from tosakit.compiler.frameworks.torch.places import Places
from tosakit.compiler.frameworks.torch.program import Program, source_line
from tosakit.runtime.base.errors import UnsupportedError

_FORWARD_FRAME = re.compile(r'(?<!_export\.py)", line \d+, in forward')


def run_forward(model: Model, values: Sequence[Any]) -> list[torch.Tensor]:
    """What the program's graph returns for `values`, ready for autograd.

    Python code is run again, because an export forgets `detach`, `no_grad` and every custom backward function.
    """
    program = model.program
    if not isinstance(model, PythonModel):
        if isinstance(model, ExportedModel) and model.stops_gradients:
            raise UnsupportedError(
                "the exported program uses detach or no_grad, which its gradients would ignore; give the Python module"
            )
        _refuse_custom_functions(program)
        return list(_Graph(program.graph).run(*values))
    pairs = list(zip(program.arguments, values, strict=True))
    inputs = [value.clone() for x, value in pairs if x.kind == "input"]  # a leaf cannot be written to
    state = {x.name: value for x, value in pairs if x.kind in ("parameter", "buffer")}
    state |= {name: state[name].clone() for name in program.updated}
    with (
        preserved(model.memory),
        _compiling_state_context(),
        Places(model.paths, partial(_mark_backward, marked=set())),
    ):
        outputs = model(inputs, state)
    return [*outputs, *(state[name].detach() for name in program.updated)]


def _refuse_custom_functions(program: Program) -> None:
    """All that an export keeps of an `autograd.Function` is a call of `apply`, or a `forward` that is no module's."""
    traced = [node for node in program.graph.graph.nodes if node.op == "call_function"]
    if traced and not any(node.meta["stack_trace"] for node in traced):
        raise UnsupportedError(
            "the exported program has no source lines, so nothing shows whether it had a backward of its own; "
            "give the Python module"
        )
    for node in traced:
        trace = node.meta["stack_trace"]
        forwards = len(_FORWARD_FRAME.findall(trace)) - trace.count(".forward(")
        if ".apply(" in trace or forwards > node.meta["module_depth"] > 0:
            file, line = source_line(node)
            raise UnsupportedError(
                f"the exported program has lost the backward of the autograd.Function at {file}:{line}; "
                "give the Python module"
            )


def _mark_backward(result: Any, place: dict[str, Any], marked: set[Any]) -> None:
    pending = [getattr(leaf, "grad_fn", None) for leaf in pytree.tree_leaves(result)]
    while pending:
        if (step := pending.pop()) is not None and step not in marked:
            marked.add(step)
            step.register_prehook(lambda _: fx_traceback.get_current_meta().update(place))
            pending += [following for following, _ in step.next_functions]


class _Graph(torch.fx.Interpreter):
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__(graph)
        self._marked: set[Any] = set()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.copy.default:  # autograd knows only the form that writes in place
            return args[0].clone().copy_(args[1])
        if target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            return args[0].reshape(args[1])  # attention has other strides here than it had in the export
        return super().call_function(target, args, kwargs)

    def run_node(self, node: torch.fx.Node) -> Any:
        result = super().run_node(node)
        place = {key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta}
        _mark_backward(result, place, self._marked)
        return result
