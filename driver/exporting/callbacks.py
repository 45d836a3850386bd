"""A model some of whose parts a C function of the user's runs, as one module in which each such part is one op."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from iree.compiler import ir

from tosakit.building.callbacks import parts_for
from tosakit.building.parts import HOST, Part
from tosakit.compiler import tosa
from tosakit.compiler.backend.c.interface import callback_symbol
from tosakit.compiler.tosa import Tensor
from tosakit.compiler.tosa.core import types
from tosakit.compiler.tosa.core.cut import paste
from tosakit.compiler.tosa.core.module import Module
from tosakit.compiler.tosa.core.rewriting import operator_of
from tosakit.compiler.tosa.ops import checks
from tosakit.runtime.abi.signature import Signature
from tosakit.runtime.base.errors import UnsupportedError, UsageError


def with_callbacks(module: Module, runners: Sequence[str], name: str) -> tuple[Module, list[Signature]]:
    """`runners` are devices or custom ops. Also returns the functions that the library `name` is to call."""
    if isinstance(runners, str) or not all(isinstance(runner, str) for runner in runners):
        raise UsageError(f"for a library, callbacks is a list of the names of devices and custom ops, not {runners!r}")
    if any(operator_of(op.mlir) == "tosakit.callback" for op in module.walk()):
        raise UnsupportedError("the model has a tosakit.callback of its own, which only an export may add")
    parts, wiring = parts_for(module, list(runners))
    whole, signature = Module(ir.Module.create(ir.Location.unknown(module.mlir.context))), wiring.signature
    if signature.varies:
        raise UnsupportedError("a model whose lengths vary cannot have callbacks; give it fixed shapes")
    variables = [(state, whole.variable(state.name, state.initial)) for state in wiring.state]
    functions: list[Signature] = []
    with whole.function(signature.name, signature.inputs) as function:
        tensors = dict(zip(wiring.inputs, function.arguments, strict=True))
        tensors |= {state.name: variable.read() for state, variable in variables}
        for part in parts:
            inputs = [tensors[spec.name] for spec in part.inputs]
            if part.target == HOST:
                outputs = paste(part.module, whole, inputs)
            else:
                outputs = _called(part, inputs, callback_symbol(name, len(functions)))
                functions.append(
                    replace(part.module.signatures[0], function=_c_name(part, functions), name=part.target)
                )
            tensors |= zip((spec.name for spec in part.outputs), outputs, strict=True)
        for state, variable in variables:
            variable.write(tensors[state.next])
        function.returns([tensors[output] for output in wiring.outputs], signature.outputs)
    return whole, functions


def _c_name(part: Part, others: Sequence[Signature]) -> str:
    """A device's parts are npu0, npu1 and so on, but a file may call them anything."""
    stem = "_".join(re.findall("[a-z0-9]+", part.name.lower()))
    return stem if stem and stem not in (other.function for other in others) else f"{stem}__{len(others)}"


def _called(part: Part, inputs: list[Tensor], symbol: str) -> list[Tensor]:
    results = [(spec.shape, types.signless(spec.dtype)) for spec in part.outputs]
    *outputs, status = tosa.custom("callback", inputs, [*results, ((1,), np.int32)], symbol=symbol)
    succeeded = tosa.equal(status, 0)
    return [
        checks.require(succeeded, y, f"the function that runs {part.name} on {part.target} failed") for y in outputs
    ]
