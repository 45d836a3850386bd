"""Reading a .pt2 without running code from it.

`torch.export.load` unpickles objects, loads native libraries and evaluates strings that it finds in an
archive. It is handed a copy that holds only the graph and raw tensors, and only after these checks.
"""

from __future__ import annotations

import ast
import io
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from tosakit.compiler.frameworks.torch.program import first_line, quiet
from tosakit.runtime.base.errors import Error, FileError

_GRAPH, _EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_HEADERS = ("archive_format", "archive_version", "byteorder", ".data/version")
_RAW_TENSOR = re.compile(r"(weight|tensor)_\d+")
_PLAIN_NAME = re.compile(r"[\w.:+\- ]*")
_NAME_FIELDS = {"name", "as_name", "target", "as_operator", "parameter_name", "buffer_name", "tensor_constant_name"}
_TARGET = re.compile(r"(torch\.ops\.\w+|_operator|math|torch)\.\w+(\.\w+)?")
_SIZE_FUNCTIONS = {
    *("Symbol", "Integer", "Rational", "Float", "true", "false", "Identity", "Add", "Mul", "Pow", "Max", "Min", "Abs"),
    *("Mod", "PythonMod", "FloorDiv", "CleanDiv", "CeilDiv", "IntTrueDiv", "FloatTrueDiv", "FloatPow", "PowByNatural"),
    *("Equality", "Unequality", "LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan", "And", "Or", "Not"),
    *("ToFloat", "TruncToInt", "CeilToInt", "FloorToInt", "RoundToInt"),
}


def read_archive(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryFile() as copy, quiet():
            with zipfile.ZipFile(copy, "w") as vetted:
                _copy_vetted(archive, vetted)
            copy.seek(0)
            return torch.export.load(copy)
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


def _copy_vetted(archive: zipfile.ZipFile, vetted: zipfile.ZipFile) -> None:
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    if _GRAPH not in members:
        kind = "a torch.save or TorchScript file" if "data.pkl" in members else "not an exported program"
        raise FileError(f"it is {kind}; write one with torch.export.save(torch.export.export(model, inputs), path)")
    written = {_GRAPH: json.dumps(_vetted_graph(json.loads(archive.read(members[_GRAPH])))).encode()}
    written[_EXAMPLES] = _vetted_examples(archive.read(members[_EXAMPLES])) if _EXAMPLES in members else b""
    raw = dict.fromkeys(name for name in _HEADERS if name in members)
    for table in _TABLES:
        entries = json.loads(archive.read(members[table]))["config"]
        for name, entry in entries.items():
            _require_plain(name)
            if entry["use_pickle"] or not _RAW_TENSOR.fullmatch(entry["path_name"]):
                raise FileError(f"{name!r} is a pickled object, which could run code; export plain tensors instead")
            raw[f"{table.rpartition('/')[0]}/{entry['path_name']}"] = None
        written[table] = json.dumps({"config": entries}).encode()
    for name, data in written.items():
        vetted.writestr(f"model/{name}", data)
    for name in raw:
        with archive.open(members[name]) as source, vetted.open(f"model/{name}", "w", force_zip64=True) as target:
            shutil.copyfileobj(source, target)


def _vetted_examples(data: bytes) -> bytes:
    """Examples are optional, so those that the safe unpickler rejects are left out."""
    try:
        torch.load(io.BytesIO(data), weights_only=True)
    except Exception:
        return b""
    return data


def _vetted_graph(program: dict[str, Any]) -> dict[str, Any]:
    program["guards_code"] = []
    for record in _records(program):
        for key, value in record.items():
            if not isinstance(value, str):
                continue
            if key == "expr_str":
                _require_size_formula(value)
            elif key in ("in_spec", "out_spec"):
                version, spec = json.loads(value)
                record[key] = json.dumps([version, _plain_structure(spec)])
            elif key in _NAME_FIELDS:
                _require_plain(value)
        if "inputs" in record and "target" in record and not _TARGET.fullmatch(record["target"]):
            raise FileError(f"it calls {record['target']!r}, which is not a torch operator")
    return program


def _records(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _records(child)


def _require_plain(name: str) -> None:
    """Names end up in the Python code that torch generates."""
    if not _PLAIN_NAME.fullmatch(name):
        raise FileError(f"the name {name!r} has characters that could be read as code")


def _require_size_formula(text: str) -> None:
    """torch hands these to `eval`."""
    for node in ast.walk(ast.parse(text, mode="eval")):
        match node:
            case ast.Name(id=name) if name in _SIZE_FUNCTIONS:
                pass
            case ast.Constant(value=value) if re.fullmatch(r"[a-z]+\d+|True|False|[\d.e+-]+", str(value)):
                pass
            case ast.Expression() | ast.Call() | ast.keyword() | ast.UnaryOp() | ast.USub() | ast.Load():
                pass
            case _:
                raise FileError(f"the size {text!r} is not plain arithmetic, and could run code")


def _plain_structure(spec: dict[str, Any]) -> dict[str, Any]:
    """Classes such as Hugging Face's outputs become dicts or tuples, so that no package has to be imported."""
    children = [_plain_structure(child) for child in spec["children_spec"]]
    if spec["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    try:
        keys = json.loads(spec["context"])
    except (TypeError, ValueError):
        keys = None
    if isinstance(keys, list) and len(keys) == 2 and all(isinstance(part, list) for part in keys):
        keys = keys[0]  # a dataclass also lists its fields that are None
    if isinstance(keys, list) and len(keys) == len(children):
        for key in keys:
            _require_plain(str(key))
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}
