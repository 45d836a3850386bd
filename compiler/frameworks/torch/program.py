"""A graph of ATen ops without side effects, with what its arguments and results mean."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any, Literal

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tosakit.compiler.frameworks.torch.dimensions import functional
from tosakit.compiler.frameworks.torch.operators import recurrent_layers_whole
from tosakit.runtime.base.errors import Error, UnsupportedError

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OUR_FILES, _TORCH_FILES = f"{Path(__file__).parents[2]}/", f"{Path(torch.__file__).parent}/"
_KINDS: dict[Any, Kind] = {InputKind.PARAMETER: "parameter", InputKind.BUFFER: "buffer"}

Kind = Literal["input", "parameter", "buffer", "constant"]


@dataclass(frozen=True)
class Argument:
    """`value` is an example for an input, and the real thing otherwise."""

    kind: Kind
    name: str
    value: Any


@dataclass(frozen=True)
class Program:
    """`graph` takes `arguments`. It returns `outputs`, then a new value for each argument named in `updated`."""

    graph: torch.fx.GraphModule
    arguments: list[Argument]
    outputs: list[str]
    updated: list[str]
    root: str = ""  # what our own wrapper put in front of every module path

    @classmethod
    def of(
        cls,
        exported: ExportedProgram,
        inputs: dict[str, Any],
        outputs: Sequence[str],
        root: str = "",
        *,
        carried: Sequence[str] = (),
        text: Mapping[str, str] | None = None,
    ) -> Program:
        """`inputs` and `outputs` cover the tensors among those of the user. Each tied weight becomes one argument.

        The inputs named in `carried` are state, and their new values follow the outputs. `text` is for a program
        whose names are aliases.
        """
        text = text or {}
        layers = {text.get(entry.fqn, entry.fqn) for entry in exported.module_call_graph}
        with tracing("functionalize"), recurrent_layers_whole():
            exported = functional(exported)
        graph, signature = exported.graph, exported.graph_signature
        stored, examples = exported.state_dict | exported.constants, iter(inputs.items())
        arguments: dict[torch.fx.Node, Argument] = {}
        owners: dict[Any, torch.fx.Node] = {}
        names: dict[str, str] = {}  # by what the signature calls them
        for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT and isinstance(node.meta.get("val"), torch.Tensor):
                names[node.name], value = next(examples)
                arguments[node] = Argument(
                    "buffer" if names[node.name] in carried else "input", names[node.name], value
                )
            elif spec.kind == InputKind.USER_INPUT:
                arguments[node] = Argument("constant", node.name, fixed_value(node))
            elif not isinstance(value := stored.get(spec.target), torch.Tensor):
                raise UnsupportedError(f"the model uses {spec.target or 'side effects'}, which TOSA cannot express")
            elif (name := text.get(spec.target, spec.target).removeprefix(f"{root}.")) in carried and not node.users:
                graph.erase_node(node)
            elif (owner := owners.setdefault(_identity(value, spec.kind), node)) is node:
                names[f"self.{spec.target}"] = name
                arguments[node] = Argument(_KINDS.get(spec.kind, "constant"), name, value.detach())
            else:
                names[f"self.{spec.target}"] = arguments[owner].name
                node.replace_all_uses_with(owner)
                graph.erase_node(node)

        results, updates, written = [], {}, {}
        for node, spec in zip(graph.output_node().args[0], signature.output_specs, strict=True):
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                updates[names[f"self.{spec.target}"]] = node
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                written[names[spec.target]] = node
            elif spec.kind == OutputKind.USER_OUTPUT and isinstance(getattr(node, "meta", {}).get("val"), torch.Tensor):
                results.append(node)
        results, new_state = results[: len(outputs)], dict(zip(carried, results[len(outputs) :], strict=True))
        if not results:
            raise UnsupportedError("the model returns no tensor, so there is nothing to compile")
        placeholders = {x.name: node for node, x in arguments.items() if x.kind != "input"}
        updates |= _read_state(new_state, placeholders, [*results, *updates.values()])
        graph.output_node().args = ((*results, *updates.values()),)
        for node in graph.nodes:
            _resolve_place(node, layers, text)
        module = torch.fx.GraphModule(exported.graph_module, graph)
        refuse_changed_inputs([name for name, node in written.items() if node not in results and name not in carried])
        return cls(module, list(arguments.values()), list(outputs), list(updates), root)

    def bind(self, inputs: Sequence[Any], state: dict[str, Any]) -> list[Any]:
        """The graph's arguments, with `state` in place of the stored tensors of those names."""
        given = iter(inputs)
        return [next(given) if x.kind == "input" else state.get(x.name, x.value) for x in self.arguments]

    def layer(self, node: torch.fx.Node) -> str:
        """The path of the innermost module that ran the node."""
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return str(paths[-1]).removeprefix(self.root).removeprefix(".") if paths else ""


def refuse_changed_inputs(names: Sequence[str]) -> None:
    if names:
        raise UnsupportedError(
            f"the model changes its input {', '.join(names)}, which a compiled model cannot do to the caller's array; "
            "return the new value or keep it in a buffer, or, if nobody needs it, let the model work on a clone()"
        )


def _read_state(
    new_values: dict[str, torch.fx.Node], placeholders: dict[str, torch.fx.Node], results: Sequence[torch.fx.Node]
) -> dict[str, torch.fx.Node]:
    """Without the tensors that are assigned but never read, such as the weight that `weight_norm` computes."""
    following = {placeholders[name]: node for name, node in new_values.items()}
    live, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in live:
            live.add(node)
            pending += [*node.all_input_nodes, following.get(node, node)]
    return {name: node for name, node in new_values.items() if placeholders[name] in live - {node}}


def _resolve_place(node: torch.fx.Node, layers: set[str], text: Mapping[str, str]) -> None:
    """torch starts a path afresh inside a module whose `forward` was replaced on the instance."""
    layer = recorded = ""
    node.meta["module_depth"] = len(node.meta.get("nn_module_stack", {}))
    for alias, _ in node.meta.get("nn_module_stack", {}).values():
        path = text.get(alias, alias)
        inner = f"{layer}.{path.removeprefix(f'{recorded}.')}"
        is_relative = inner in layers and (path.startswith(f"{recorded}.") or path not in layers)
        layer, recorded = inner if is_relative else path, path
    node.meta["nn_module_stack"] = {layer: (layer, None)}
    node.meta["stack_trace"] = text.get(trace := node.meta.get("stack_trace") or "", trace)


def source_line(node: torch.fx.Node) -> tuple[str, int]:
    """The innermost line that made the node, outside torch itself if there is one."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    frames = [frame for frame in frames if not frame[0].startswith(_OUR_FILES)]
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH_FILES)]
    return (outside or frames or [("", 0)])[-1]


def tap_keys(node: torch.fx.Node, value: Any) -> list[tuple[str, Any]]:
    """Each of a node's results, under the key that the frontend and the reference both know it by."""
    return [(f"{node.name}.{i}", leaf) for i, leaf in enumerate(value if isinstance(value, tuple | list) else [value])]


@contextmanager
def quiet() -> Iterator[None]:
    """torch logs stack traces and prints whole graphs before it raises. We report the cause ourselves."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def tracing(verb: str) -> Iterator[None]:
    """Turn whatever torch or the model's code raises into our own error."""
    try:
        with quiet(), _masks_unread():
            yield
    except Error:
        raise
    except Exception as error:
        if "data-dependent" in str(error):
            cause = "its control flow or a shape depends on a tensor's values; use torch.where or torch.cond"
        elif "is mutated in the forward" in str(error):
            cause = "it writes to a tensor that is not a buffer of its own, as a batch norm does in training mode"
        else:
            cause = f"{type(error).__name__}: {first_line(error)}"
        raise UnsupportedError(f"torch.export cannot {verb} the model{_raised_at(error)}: {cause}") from error


@contextmanager
def _masks_unread() -> Iterator[None]:
    """nn.Transformer reads a mask's values to see if it is causal, which cannot be traced and only picks a kernel."""
    transformer = torch.nn.modules.transformer
    original = transformer._detect_is_causal_mask
    transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    try:
        yield
    finally:
        transformer._detect_is_causal_mask = original


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _raised_at(error: BaseException) -> str:
    entry, place = error.__traceback__, ""
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if not file.startswith((_OUR_FILES, _TORCH_FILES, "<")) and not file.endswith("contextlib.py"):
            place = f" at {file}:{entry.tb_lineno}"
        entry = entry.tb_next
    return place


def require_dense_on_cpu(tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError("a lazy layer of the model has no weights yet; call the model once first")
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise UnsupportedError(
            f"the model holds a {tensor.layout} tensor on {tensor.device}; "
            "give it dense weights on the CPU, as `model.cpu()` does"
        )


def _identity(tensor: torch.Tensor, kind: Any) -> Any:
    require_dense_on_cpu(tensor)
    if torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):
        raise UnsupportedError(f"the model uses a {type(tensor).__name__} that is no parameter of it; give the module")
    return (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype, kind)


def fixed_value(node: torch.fx.Node) -> Any:
    """An argument that is not a tensor keeps the value that it was exported with."""
    value = node.meta.get("val")
    return value.node.hint if isinstance(value, torch.SymInt) else getattr(value, "value", value)
