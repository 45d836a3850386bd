"""Tracing by running a function and noting its ATen ops, in a tenth of the time that `make_fx` takes.

A language model has thousands of ops and is traced twice, and most of `make_fx`'s time goes to inferring shapes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from tosakit.compiler.frameworks.torch.nested import leaves_of, mapped
from tosakit.compiler.frameworks.torch.places import functional_graph, portable_kernels, writes_in_place

aten = torch.ops.aten
_READ_VALUES = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__}
_VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def recorded(function: Callable[..., Sequence[torch.Tensor]], values: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """As `functional_graph`. The function runs on `values` themselves, so it must not write to them."""
    recorder = _Recorder(values)
    with fx_traceback.preserve_node_meta(), portable_kernels(), recorder, _ValuesUnread(recorder):
        results = function(*values)
    recorder.graph.output([recorder.node_of(y) for y in results])
    graph = torch.fx.GraphModule(recorder.constants, recorder.graph)
    return functional_graph(torch.fx.Interpreter(graph).run, values) if writes_in_place(graph) else graph


class _Recorder(TorchDispatchMode):
    def __init__(self, values: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.constants = torch.fx.Graph(), dict[str, torch.Tensor]()
        self._nodes = WeakIdKeyDictionary({x: self.graph.placeholder(f"x{i}") for i, x in enumerate(values)})
        self._varying = set(self.graph.nodes)

    def node_of(self, x: torch.Tensor) -> torch.fx.Node:
        if x not in self._nodes:
            self.constants[name := f"constant{len(self.constants)}"] = x
            self._nodes[x] = self.graph.get_attr(name)
        return self._nodes[x]

    def require_constant(self, operands: Any) -> None:
        """Python would see this call's values, and the graph would hold for no others."""
        tensors = (x for x in leaves_of(operands) if isinstance(x, torch.Tensor))
        if any(self._nodes.get(x) in self._varying for x in tensors):
            raise RuntimeError("data-dependent")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in leaves_of((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(map(is_traceable_wrapper_subclass, tensors)):
            return NotImplemented  # it comes back as ops on its parts
        op = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        if op is aten.index.Tensor:
            self.require_constant([x for x in args[1] if x is not None and x.dtype == torch.bool])
        elif _VALUE_TAGS.intersection(op.tags):
            self.require_constant(tensors)
        operands = mapped(torch.Tensor, self.node_of, (args, kwargs))
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self._nodes[result] = self._add(op, *operands)
        elif isinstance(result, tuple | list):
            whole = self._add(op, *operands)
            parts = ((position, y) for position, y in enumerate(result) if isinstance(y, torch.Tensor))
            self._nodes.update((y, self._add(operator.getitem, (whole, position), {})) for position, y in parts)
        return result

    def _add(self, target: Any, args: Any, kwargs: Any) -> torch.fx.Node:
        node, place = self.graph.call_function(target, args, kwargs), fx_traceback.get_current_meta()
        node.meta.update({key: place[key] for key in ("nn_module_stack", "stack_trace") if key in place})
        if not self._varying.isdisjoint(node.all_input_nodes):
            self._varying.add(node)
            if getattr(target, "_schema", None) and target._schema.is_mutable:  # any constant may be a view of it
                self._varying.update(self.graph.nodes)
        return node


class _ValuesUnread(torch.overrides.TorchFunctionMode):
    """For the ways of reading a tensor that are no ATen op."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READ_VALUES:
            self._recorder.require_constant(args)
        return function(*args, **(kwargs or {}))
