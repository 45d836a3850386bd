"""Tracing without `torch.export`, with the layer and the line of each op."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel


class Places(torch.overrides.TorchFunctionMode):
    """Reads the place of each call of torch off Python's stack, up to the function that makes this."""

    def __init__(self, paths: dict[int, str], report: Callable[[Any, dict[str, Any]], None] | None = None) -> None:
        super().__init__()
        self._paths, self._report = paths, report
        self._outermost = sys._getframe(1).f_code

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lines, layer = [], ""
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            if frame.f_code is self._outermost:
                break
            lines.append(f'File "{frame.f_code.co_filename}", line {line}')
            layer = layer or self._paths.get(id(frame.f_locals.get("self")), "")
        place = {"nn_module_stack": {layer: (layer, None)}, "stack_trace": "\n".join(reversed(lines))}
        fx_traceback.get_current_meta().update(place)
        result = function(*args, **(kwargs or {}))
        if self._report:
            self._report(result, place)
        return result


@contextmanager
def portable_kernels() -> Iterator[None]:
    """Keep torch from choosing fused CPU kernels, which cannot be taken apart again."""
    only_enabled = dict.fromkeys(("deterministic", "allow_tf32", "fp32_precision"))
    with torch.backends.mkldnn.flags(enabled=False, **only_enabled), sdpa_kernel(SDPBackend.MATH):
        yield


def writes_in_place(graph: torch.fx.GraphModule) -> bool:
    return any(isinstance(n.target, torch._ops.OpOverload) and n.target._schema.is_mutable for n in graph.graph.nodes)


def functional_graph(function: Callable[..., Any], values: Sequence[Any]) -> torch.fx.GraphModule:
    """The ATen ops that `function` runs, none of which writes in place."""

    def trace(function: Callable[..., Any]) -> torch.fx.GraphModule:
        return make_fx(lambda *xs: function(*xs), tracing_mode="fake", _allow_non_fake_inputs=True)(*values)

    with fx_traceback.preserve_node_meta(), portable_kernels():
        graph = trace(function)
        return trace(torch.func.functionalize(torch.fx.Interpreter(graph).run)) if writes_in_place(graph) else graph
