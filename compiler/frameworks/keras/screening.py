"""Refusing a SavedModel whose ops could reach outside its tensors, before TensorFlow runs any of them.

Loading one runs its initializers, so the file is judged as a protocol buffer. Importing this loads TensorFlow.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl

from tosakit.runtime.base.errors import UnsupportedError

_STRING = 7  # in TensorFlow's enum of types
# An op needs state, text or a type of its own to name a file, an address or code. Of those, these stay in memory.
_HARMLESS = re.compile(
    r"""
    (Stateful)?PartitionedCall | BatchFunction | If | Case | While | (Ref)?Enter | DeviceIndex
    | (Assign(Add|Sub)?|Read)VariableOp | VarHandleOp | VarIsInitializedOp | Variable(V2|Shape)? | DisableCopyOnRead
    | DestroyResourceOp | (Destroy)?TemporaryVariable | Resource(Gather|Scatter|StridedSlice|(Sparse)?Apply|Count).*
    | TensorArray.* | Stack(Push|Pop|Close)?(V2)? | Empty | DeepCopy | GuaranteeConst | PreventGradient
    | (Anonymous)?(Mutable)?(Dense)?HashTable.* | LookupTable.* | InitializeTable(V2)?
    | Random.* | Stateful(Standard|Truncated|Uniform|Random).* | StatelessRandomGetAlg | Rng.* | Multinomial
    | (Parameterized)?TruncatedNormal | SampleDistortedBoundingBox.* | .*CandidateSampler | Cudnn.*
    | Assert | CheckNumerics(V2)? | Print | Timestamp | (Scalar|Histogram|Image|Audio|Tensor|Merge)Summary(V2)?
    | Einsum | GatherNd | (Tensor)?Scatter.* | DataFormat.* | Extract(Glimpse|JpegShape).* | ScaleAndTranslate.*
    | ImageProjectiveTransform.* | UniformQuantized.* | Ragged.* | SparseCross.* | .*SetOperation | CompositeTensor.*
    | String.* | (Static)?Regex.* | Unicode.* | Substr | AsString | ReduceJoin | UnsortedSegmentJoin | Fingerprint
    | Parse.* | Decode(?!Proto).* | Encode(?!Proto).* | XlaSharding | XlaCallModule
    """,
    re.VERBOSE,
)
_NAMED_FAMILIES = re.compile(r"Dataset|Iterator|Queue|Reader|Collective|TPU|^Xla|^_")
_TERMINALS = (b"stderr", b"stdout", b"log(info)", b"log(warning)", b"log(error)")


def screen(path: Path) -> None:
    """Only the ops that restore the model's own variables may read a file."""
    for meta_graph in loader_impl.parse_saved_model(str(path)).meta_graphs:
        functions = defaultdict(list)
        for function in meta_graph.graph_def.library.function:
            functions[function.signature.name].append(function)
        refused = sorted({node.op for node in _may_run(meta_graph, functions) if not _is_harmless(node, functions)})
        if refused:
            raise UnsupportedError(
                f"it has ops that are unknown, or can reach files or the network: {', '.join(refused)}"
            )


def _is_harmless(node: Any, functions: dict[str, list[Any]]) -> bool:
    if (definition := op_def_registry.get(node.op)) is None:
        return node.op in functions
    if node.op == "PrintV2":
        return "output_stream" not in node.attr or node.attr["output_stream"].s in _TERMINALS
    takes_text = any(argument.type == _STRING for argument in definition.input_arg) or any(
        "string" in attribute.type and not attribute.HasField("allowed_values") for attribute in definition.attr
    )
    is_suspect = definition.is_stateful or takes_text or _NAMED_FAMILIES.search(node.op)
    return not is_suspect or (bool(_HARMLESS.fullmatch(node.op)) and "Dataset" not in node.op)


def _may_run(meta_graph: Any, functions: dict[str, list[Any]]) -> list[Any]:
    """Every node but those of the saver that TensorFlow writes into each model."""

    def nodes_of(name: str) -> list[Any]:
        return [node for function in functions.get(name, ()) for node in function.node_def]

    # TensorFlow may swap a function for any other that claims to implement the same interface.
    roots = [name for name, twins in functions.items() if any("api_implements" in each.attr for each in twins)]
    nodes = []
    if meta_graph.HasField("object_graph_def"):  # only the objects' functions are loaded, and not the graph
        objects = meta_graph.object_graph_def
        roots += [*objects.concrete_functions, *(name for x in objects.nodes for name in x.function.concrete_functions)]
        roots += [x.bare_concrete_function.concrete_function_name for x in objects.nodes]
    else:
        nodes = _graph_nodes(meta_graph)
    reached = _closure([*roots, *_callees(nodes)], lambda name: _callees(nodes_of(name)))
    return nodes + [node for name in reached for node in nodes_of(name)]


def _graph_nodes(meta_graph: Any) -> list[Any]:
    """Of TensorFlow 1's form. Nothing runs the saver's writes unless they lead to, or are named by, something else."""
    nodes, saver = meta_graph.graph_def.node, meta_graph.saver_def
    inputs: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        inputs[node.name] += map(_node_name, node.input)
    saving, restoring = (
        _closure([_node_name(end)], inputs.__getitem__) for end in (saver.save_tensor_name, saver.restore_op_name)
    )
    collections = [entry for key, entry in meta_graph.collection_def.items() if key != "savers"]
    entries = [*meta_graph.signature_def.values(), *collections, *meta_graph.asset_file_def]
    mentions = b"\0".join(entry.SerializeToString() for entry in entries)
    of_saver = {name for name in saving | restoring if name.encode() not in mentions}
    live = _closure([node.name for node in nodes if node.name not in of_saver], inputs.__getitem__)
    given_path = [_node_name(saver.filename_tensor_name)]

    def restores_variables(node: Any) -> bool:
        return bool(node.op == "RestoreV2" and inputs[node.name][:1] == given_path)

    return [node for node in nodes if node.name in live or (node.name in restoring and not restores_variables(node))]


def _node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def _callees(nodes: Iterable[Any]) -> Iterator[str]:
    def named_in(attributes: Any) -> Iterator[str]:
        for value in attributes.values():
            for function in [value.func] if value.HasField("func") else value.list.func:
                yield function.name
                yield from named_in(function.attr)

    for node in nodes:
        yield node.op
        yield from named_in(node.attr)


def _closure(roots: Iterable[str], successors: Callable[[str], Iterable[str]]) -> set[str]:
    found, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += successors(name)
    return found
