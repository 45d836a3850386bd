"""TOSA's own flatbuffer, written by Arm's tosa-tools.

The format has no place for quantization or for notes, but it keeps a string of the producer's choice with each op.
Arm's tools put the op's location there, so ours travel as metadata of the first op's location.
A check becomes an `identity` of its condition, with the message in its location, so that any TOSA back end takes it.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from iree.compiler import ir

from tosakit.compiler.formats.saving import arm_tools, bytecode
from tosakit.compiler.tosa import Block, Op
from tosakit.compiler.tosa.core.emit import create
from tosakit.compiler.tosa.core.traits import TERMINATORS
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import UnsupportedError

MODULE_NOTES, FUNCTION_NOTES, CHECK_NOTE = "tosakit.module", "tosakit.function", "tosakit.check"


def serialize(module: ir.Module, signatures: Sequence[Signature]) -> bytes:
    """Changes `module`, which is the caller's own copy."""
    function, *others = [op for op in Block(module.body).ops if op.name == "func.func" and op.regions]
    if others:
        sized = len({signature.name for signature in signatures}) < len(signatures)
        names = ", ".join(repr(each.function if sized else each.name) for each in signatures)
        raise UnsupportedError(
            f"a .tosa file holds one function; choose one of {names} with --signature, or use .mlirbc"
        )
    (body,) = function.regions
    if any(x.dtype == np.float64 for op in body.walk() for x in (*op.operands, *op.results)):
        raise UnsupportedError("TOSA's flatbuffer has no f64; import the model in float32, or use .mlirbc")
    with module.context:
        _checks_as_identities(body)
        _separate_results(body)
        _attach_notes(module, function)
        _name_tensors(function, signatures[0].plain)
    with tempfile.TemporaryDirectory(prefix="tosakit-") as name:
        folder = Path(name)
        (folder / "model.mlirbc").write_bytes(bytecode.write_stable(module))
        passes = ["--tosa-attach-target=specification_version=1.0"]
        passes.append("--tosa-serialize=tosa-flatbuffer-filename=model.tosa retain-graph-input-output-names")
        quietly = ["--mlir-print-op-on-diagnostic=false", "--emit-bytecode", "-o", "unused.mlirbc"]
        arm_tools.run("tosa-opt", ["model.mlirbc", *passes, *quietly], folder)
        return (folder / "model.tosa").read_bytes()


def _checks_as_identities(body: Block) -> None:
    for op in list(filter(checks.is_check, body.walk())):
        condition, value = op.operands
        note = ir.DictAttr.get({CHECK_NOTE: ir.StringAttr.get(checks.message_of(op))})
        with ir.InsertionPoint(op.mlir), ir.Location.fused([op.mlir.location], note):
            create("identity", [condition], [(condition.shape, condition.dtype)])
        op.result.mlir.replace_all_uses_with(value.mlir)
        op.mlir.erase()


def _separate_results(body: Block) -> None:
    """The format names each tensor once, so every result of a block has to be a tensor of its own."""
    for terminator in [op for op in body.walk() if op.name in TERMINATORS]:
        seen = set()
        with ir.InsertionPoint(terminator.mlir), terminator.mlir.location:
            for position, result in enumerate(terminator.operands):
                if result.producer is None or result in seen:
                    copy = create("identity", [result], [(result.shape, result.dtype)])
                    terminator.mlir.operands[position] = copy.result.mlir
                seen.add(result)


def _attach_notes(module: ir.Module, function: Op) -> None:
    def notes(operation: ir.Operation) -> ir.Attribute:
        keys = [key for key in operation.attributes if key.startswith("tosakit.") or key in ("arg_attrs", "res_attrs")]
        return ir.DictAttr.get({key: operation.attributes[key] for key in keys})

    both = {MODULE_NOTES: notes(module.operation), FUNCTION_NOTES: notes(function.mlir)}
    first = function.regions[0].ops[0].mlir
    first.location = ir.Location.fused([first.location], ir.DictAttr.get(both))


def _name_tensors(function: Op, signature: Signature) -> None:
    """The names that other tools see. They share one space with the tools' own, such as `layer_1`."""
    taken = set[str]()
    for key, specs in (("arg_attrs", signature.inputs), ("res_attrs", signature.outputs)):
        entries = []
        for spec in specs:
            name = spec.name.replace(",", "_")  # the reference model takes lists of names
            while name in taken or re.fullmatch(r"(layer|Variable|Tosa(In|Out)put)_\d+", name):
                name += "_"
            taken.add(name)
            entries.append(ir.DictAttr.get({"tosa.tensor_name": ir.StringAttr.get(name)}))
        function.mlir.attributes[key] = ir.ArrayAttr.get(entries)
