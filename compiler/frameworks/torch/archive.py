"""Reading a .pt2 without running code from it.

`torch.export.load` unpickles objects, loads native libraries and evaluates strings that it finds in an archive. Here
torch gets only raw tensors, and a graph in which `aliases` has left none of the file's text.
"""

from __future__ import annotations

import io
import json
import os
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree

from tosakit.compiler.frameworks.torch.aliases import SYMBOL, Aliases
from tosakit.compiler.frameworks.torch.exported import Export
from tosakit.compiler.frameworks.torch.program import first_line, quiet
from tosakit.runtime.base.errors import Error, FileError

_GRAPH, _EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")

Reader = Callable[[str], bytes]


def read_archive(path: str | os.PathLike[str]) -> Export:
    try:
        with zipfile.ZipFile(path) as archive, quiet():
            return _read(archive)
    except Error as error:
        raise FileError(f"cannot read {path}: {error}") from None
    except zipfile.BadZipFile as error:
        raise FileError(f"cannot read {path}: it is not a whole zip archive, as a .pt2 is ({error})") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # torch's reader raises many kinds
        raise FileError(
            f"cannot read {path}: it is damaged, or torch {torch.__version__} does not know its contents "
            f"({type(error).__name__}: {first_line(error)})"
        ) from error


def _read(archive: zipfile.ZipFile) -> Export:
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    if _GRAPH not in members:
        kind = "a torch.save or TorchScript file" if "data.pkl" in members else "not an exported program"
        raise FileError(f"it is {kind}; write one with torch.export.save(torch.export.export(model, inputs), path)")
    read = cache(lambda name: archive.read(members[name]))  # tied weights share a member
    if "byteorder" in members and read("byteorder") != sys.byteorder.encode():
        raise FileError("its tensors have the byte order of another kind of machine")
    document, aliases = json.loads(read(_GRAPH)), Aliases()
    _register_operators(read(_GRAPH))
    weights, constants = ({aliases(name): x for name, x in _tensors(read, table)} for table in _TABLES)
    graph = serialize._dict_to_dataclass(schema.ExportedProgram, _without_text(document, aliases))
    program = serialize.ExportedProgramDeserializer().deserialize(graph, weights, constants, None)
    module = document["graph_module"]
    call, fields = module["module_call_graph"][0]["signature"], module.get("treespec_namedtuple_fields", {})
    return Export(
        program,
        nest_inputs=partial(_nested, json.loads(call["in_spec"])[1], fields),
        nest_outputs=partial(_nested, json.loads(call["out_spec"])[1], fields),
        argument_names=call.get("forward_arg_names") or [],
        guards=document.get("guards_code", []),
        examples=_examples(read(_EXAMPLES)) if _EXAMPLES in members else None,
        text=aliases.text,
    )


def _register_operators(graph: bytes) -> None:
    """torch ships the ops of PT2E, but knows them only once their module is imported."""
    if b"quantized_decomposed" in graph:
        import torch.ao.quantization.fx._decomposed  # noqa: F401


def _without_text(document: dict[str, Any], aliases: Aliases) -> dict[str, Any]:
    """The program with flat inputs and outputs, and without guards."""
    module = document["graph_module"]
    graph, signature = (aliases.rewritten(module[key]) for key in ("graph", "signature"))
    inputs = [None for spec in signature["input_specs"] if spec.keys() & {"user_input", "constant_input"}]
    outputs = [None for spec in signature["output_specs"] if "user_output" in spec]
    trees: dict[str, Any] = {"in_spec": (tuple(inputs), {}), "out_spec": tuple(outputs)}
    call = {key: pytree.treespec_dumps(pytree.tree_structure(tree)) for key, tree in trees.items()}
    layers = [{"fqn": aliases(entry["fqn"]), "signature": None} for entry in module["module_call_graph"][1:]]
    calls = [{"fqn": "", "signature": {"inputs": [], "outputs": [], **call}}, *layers]
    ranges = {name: bounds for name, bounds in document["range_constraints"].items() if SYMBOL.fullmatch(name)}
    return {
        "graph_module": {"graph": graph, "signature": signature, "module_call_graph": calls},
        "opset_version": {"aten": int(document["opset_version"]["aten"])},
        "range_constraints": aliases.rewritten(ranges),
        "schema_version": aliases.rewritten(document["schema_version"]),
        "verifiers": ["TRAINING"],
    }


def _tensors(read: Reader, table: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each is a view of the bytes as they were read."""
    for name, entry in json.loads(read(table))["config"].items():
        if entry["use_pickle"]:
            raise FileError(f"{name!r} is a pickled object, which could run code; export plain tensors instead")
        meta, data = entry["tensor_meta"], read(f"{table.rpartition('/')[0]}/{entry['path_name']}")
        dtype = serialize._SERIALIZE_TO_TORCH_DTYPE[meta["dtype"]]
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensor = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        yield name, torch.nn.Parameter(tensor, bool(meta["requires_grad"])) if entry["is_param"] else tensor


def _examples(data: bytes) -> Any:
    """Examples are optional, so those that the safe unpickler rejects are left out."""
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        return None


def _nested(spec: dict[str, Any], fields: dict[str, Any], leaves: Sequence[Any]) -> Any:
    """Classes such as Hugging Face's outputs become dicts or tuples, so that no package has to be imported."""
    remaining = iter(leaves)

    def build(spec: dict[str, Any]) -> Any:
        if spec["type"] is None:
            return next(remaining)
        children = [build(child) for child in spec["children_spec"]]
        try:
            keys = json.loads(spec["context"])
        except (TypeError, ValueError):
            keys = fields.get(str(spec["context"]), {}).get("field_names")
        if isinstance(keys, list) and len(keys) == 2 and all(isinstance(part, list) for part in keys):
            keys = keys[0]  # a dataclass also lists its fields that are None
        if isinstance(keys, list) and len(keys) == len(children):
            return dict(zip(keys, children, strict=True))
        return tuple(children)

    try:
        return build(spec)
    except (StopIteration, LookupError, TypeError):
        raise FileError("the .pt2 is damaged: the structure of its inputs or outputs does not fit its graph") from None
