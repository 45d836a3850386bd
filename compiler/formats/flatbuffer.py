"""TOSA's own flatbuffer, written and read by Arm's tosa-tools.

The format has no place for quantization or for notes, but it keeps a string of the producer's choice with each op.
Arm's tools put the op's location there, so ours travel as metadata of the first op's location.
"""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import numpy as np
from iree.compiler import ir

from tosakit.compiler.formats import arm_tools, bytecode, parsing, syntax
from tosakit.compiler.tosa import Block, Op
from tosakit.compiler.tosa.emit import create
from tosakit.compiler.tosa.module import Function, Module
from tosakit.runtime.base.errors import FileError, UnsupportedError

IDENTIFIER = b"TOSA"

_MODULE_NOTES, _FUNCTION_NOTES = "tosakit.module", "tosakit.function"
_STORED_LOCATION = re.compile(rb'loc\("(loc\([^"]*+)"(?:\(#loc\d*\))?\)')


def serialize(module: Module) -> bytes:
    """Changes `module`, which is the caller's own copy."""
    function, *others = module.functions
    if others:
        sized = len({signature.name for signature in module.signatures}) < len(module.signatures)
        names = ", ".join(repr(each.function if sized else each.name) for each in module.signatures)
        raise UnsupportedError(
            f"a .tosa file holds one function; choose one of {names} with --signature, or use .mlirbc"
        )
    if any(x.dtype == np.float64 for op in function.walk() for x in (*op.operands, *op.results)):
        raise UnsupportedError("TOSA's flatbuffer has no f64; import the model in float32, or use .mlirbc")
    with module.mlir.context:
        _separate_results(function)
        _attach_notes(module, function)
        _name_tensors(function)
    with tempfile.TemporaryDirectory(prefix="tosakit-") as name:
        folder = Path(name)
        (folder / "model.mlirbc").write_bytes(bytecode.write_stable(module.mlir))
        passes = ["--tosa-attach-target=specification_version=1.0"]
        passes.append("--tosa-serialize=tosa-flatbuffer-filename=model.tosa retain-graph-input-output-names")
        quietly = ["--mlir-print-op-on-diagnostic=false", "--emit-bytecode", "-o", "unused.mlirbc"]
        arm_tools.run("tosa-opt", ["model.mlirbc", *passes, *quietly], folder)
        return (folder / "model.tosa").read_bytes()


def parse(data: bytes) -> ir.Module:
    with tempfile.TemporaryDirectory(prefix="tosakit-") as name:
        Path(name, "model.tosa").write_bytes(data)
        flags = ["--deserialize", "model.tosa", "--mlir-print-op-generic", "--mlir-print-debuginfo", "-o", "model.mlir"]
        try:
            arm_tools.run("tosa-translate", flags, Path(name))
        except FileError as error:
            raise FileError(f"{error}. The file is damaged, or from a TOSA version that those tools lack") from None
        text = Path(name, "model.mlir").read_bytes()
    # Arm's reader hands each stored location back as a name.
    module = parsing.parse_text(_STORED_LOCATION.sub(lambda found: syntax.unescape(found[1]), text))
    for function in Block(module.body).ops:
        for op in (op for block in function.regions for op in block.ops):
            _restore_notes(module, function, op)
    return module


def _separate_results(function: Function) -> None:
    """The format names each tensor once, so every result of a block has to be a tensor of its own."""
    for terminator in [op for op in function.walk() if op.name in ("func.return", "tosa.yield")]:
        seen = set()
        with ir.InsertionPoint(terminator.mlir), terminator.mlir.location:
            for position, result in enumerate(terminator.operands):
                if result.producer is None or result in seen:
                    copy = create("identity", [result], [(result.shape, result.dtype)])
                    terminator.mlir.operands[position] = copy.result.mlir
                seen.add(result)


def _attach_notes(module: Module, function: Function) -> None:
    def notes(operation: ir.Operation) -> ir.Attribute:
        keys = [key for key in operation.attributes if key.startswith("tosakit.") or key in ("arg_attrs", "res_attrs")]
        return ir.DictAttr.get({key: operation.attributes[key] for key in keys})

    both = {_MODULE_NOTES: notes(module.mlir.operation), _FUNCTION_NOTES: notes(function.operation)}
    first = function.ops[0].mlir
    first.location = ir.Location.fused([first.location], ir.DictAttr.get(both))


def _name_tensors(function: Function) -> None:
    """The names that other tools see. They share one space with the tools' own, such as `layer_1`."""
    signature, taken = function.signature, set[str]()
    for key, specs in (("arg_attrs", signature.inputs), ("res_attrs", signature.outputs)):
        entries = []
        for spec in specs:
            name = spec.name.replace(",", "_")  # the reference model takes lists of names
            while name in taken or re.fullmatch(r"(layer|Variable|Tosa(In|Out)put)_\d+", name):
                name += "_"
            taken.add(name)
            entries.append(ir.DictAttr.get({"tosa.tensor_name": ir.StringAttr.get(name)}))
        function.operation.attributes[key] = ir.ArrayAttr.get(entries)


def _restore_notes(module: ir.Module, function: Op, op: Op) -> None:
    location = op.mlir.location
    metadata = location.metadata if isinstance(location, ir.FusedLoc) else None
    notes = None if metadata is None else metadata.maybe_downcast()
    if not isinstance(notes, ir.DictAttr) or _MODULE_NOTES not in notes:
        return
    for target, key in ((module.operation, _MODULE_NOTES), (function.mlir, _FUNCTION_NOTES)):
        if key not in notes or not isinstance(notes[key], ir.DictAttr):
            raise FileError("its record of names and quantization is damaged")
        for entry in notes[key]:
            target.attributes[entry.name] = entry.attr
